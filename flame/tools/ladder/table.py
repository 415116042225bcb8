"""The runs that a law is fitted to: ladder.csv, or any CSV with its first three columns."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from flame.config.files import read_text
from flame.data.formats.tables import DELIMITERS
from flame.errors import UserError
from flame.tools.ladder.law import Runs

COLUMNS = ("parameters", "tokens", "val_loss")
WEIGHT = "weight"
MOST_RUNS = 10_000
_UNITS = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
# A count's digits in threes. A single point, as in 1.500, may be a decimal one.
_GROUPED = re.compile(r"[1-9]\d?\d?(?:([,\s'_\u2019])\d{3}(?:\1\d{3})*(?:[.,]0*)?|(?:\.\d{3}){2,})")


def as_number(text: str, is_count: bool = True) -> float:
    """A cell's number, such as 7e9, 7B, 7,000,000,000 or 2,5. NaN unless it is one above 0."""
    text = text.strip().lower()
    unit = _UNITS.get(text[-1:], 1) if is_count else 1
    if is_count and _GROUPED.fullmatch(text):
        text = re.sub(r"[.,]0{0,2}$|\D", "", text)
    try:
        number = unit * float((text[:-1] if unit > 1 else text).replace(",", "."))
    except ValueError:
        return math.nan
    return number if 0 < number < 1e30 else math.nan


def read_runs(path: Path) -> Runs:
    """Read the runs of a CSV or TSV file. Any title, and columns without a use, are ignored."""
    text = read_text(path, "--fit")
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}.") from None
        for place, (_, row) in enumerate(rows):
            if set(COLUMNS) <= set(_names(row)):
                return _runs(path, row, rows[place + 1 :])
    raise UserError(
        f"{path} has no header with the columns {', '.join(COLUMNS)}. It begins with "
        f"{text.strip()[:200].partition(chr(10))[0]!r}. Name those three, and give a run a line."
    )


def _names(header: Sequence[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in header]


def _runs(path: Path, header: list[str], rows: list[tuple[int, list[str]]]) -> Runs:
    if len(rows) > MOST_RUNS:
        raise UserError(f"{path} has {len(rows):,} runs, and the limit is {MOST_RUNS:,}.")
    names, values = _names(header), []
    columns = (*COLUMNS, WEIGHT) if WEIGHT in names else COLUMNS
    for name in (name for name in columns if names.count(name) > 1):
        raise UserError(f"{path} has two columns named {name}. Keep one.")
    for line, row in rows:
        if row == header or row[0].startswith("#"):
            continue
        if "".join(row[len(header) :]).strip():
            raise UserError(
                f"{path}, line {line} has more cells than the header. Write its numbers without "
                "commas, or put them in quotes."
            )
        cells = dict(zip(names, row, strict=False))
        decimal_mark = "," if "," in cells.get("val_loss", "") else "."
        for name in columns:
            cell = cells.get(name, "")
            is_count = name in COLUMNS[:2] or (name == WEIGHT and decimal_mark not in cell)
            if is_count and re.fullmatch(r"\s*[1-9]\d?\d?\.\d{3}\s*", cell):
                if decimal_mark == ".":
                    raise UserError(
                        f"{path}, line {line}: {name} is {cell}, whose point may mark thousands. "
                        "Write the whole number, or add a unit as in 1.250M."
                    )
                cell = cell.replace(".", "")
            values.append(as_number(cell, is_count))
            if math.isnan(values[-1]):
                raise UserError(
                    f"{path}, line {line}: {name} is {cell[:40]!r}, and must be a number above 0. "
                    "Correct it, or remove the line."
                )
    return Runs(*np.reshape(values, (-1, len(columns))).T)


def table_text(others: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A CSV file with the columns that `read_runs` reads, and then the `others`."""
    header = [*COLUMNS, WEIGHT, *others]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([header, *rows])
    return text.getvalue()
