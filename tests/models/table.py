"""The tables in docs/models.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs/models.md"
_OF_TRANSFORMERS = re.compile(r"^\| Types of transformers.*?\n\n", re.S | re.M)
_OTHERS = re.compile(r"^\| Architecture.*?\n\n", re.S | re.M)


def _read(pattern):
    head, _, *rows = pattern.search(DOCS.read_text())[0].strip().split("\n")
    columns, found = head.strip("| ").split(" | ")[1:], {}
    for row in rows:
        names, *cells = row.strip("| ").split(" | ")
        answers = {c: {"yes": True, "no": False}[a] for c, a in zip(columns, cells, strict=True)}
        found |= dict.fromkeys(re.findall("`(.*?)`", names), answers)
    return found


def transformers_table():
    return _read(_OF_TRANSFORMERS)


def fla_table():
    return _read(_OTHERS)


def write_transformers_table(answers):
    """Types with the same answers share a row."""
    columns, rows = list(next(iter(answers.values()))), {}
    for name, cells in sorted(answers.items()):
        rows.setdefault(tuple(cells[column] for column in columns), []).append(f"`{name}`")
    lines = [
        f"| Types of transformers | {' | '.join(columns)} |",
        "|---" * (len(columns) + 1) + "|",
    ]
    for cells, names in sorted(rows.items(), reverse=True):
        words = ["yes" if cell else "no" for cell in cells]
        lines.append(f"| {', '.join(names)} | {' | '.join(words)} |")
    DOCS.write_text(_OF_TRANSFORMERS.sub("\n".join(lines) + "\n\n", DOCS.read_text()))
