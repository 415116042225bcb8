"""Reading `--vary` and `--ablate` into the settings that a sweep trains."""

import math
import re
from collections.abc import Sequence
from itertools import product

from flame.errors import UserError
from flame.redaction import redact

# One setting: the values of the keys that it sets, as they were typed.
Values = dict[str, str]

MOST_RUNS = 1000
# Between two entries, this word makes their values go in step.
TOGETHER = "with"
# A comma within brackets or braces belongs to a value.
_VALUE = re.compile(r",((?:\[[^\]]*\]|\{[^}]*\}|[^,])*)")
_SET_BY_SWEEP = {"training.seed": "Use --seeds", "job.dump_folder": "Each run gets its own"}


def combinations(varied: Sequence[str], ablated: Sequence[str], seeds: int) -> list[Values]:
    """Return each combination of the `varied` values: first alone, then with each `ablated` one."""
    axes = _axes("--vary", varied)
    changes = [change for axis in _axes("--ablate", ablated) for change in axis]
    _require_distinct("--ablate", changes)
    keys = [key for axis in axes for key in axis[0]]
    for key in keys:
        if keys.count(key) > 1 or any(key in change for change in changes):
            raise UserError(f"--vary repeats a key: {key} is given twice. Give each once.")
    axes.append([{}, *changes])
    if (count := math.prod(map(len, axes)) * seeds) > MOST_RUNS:
        raise UserError(f"The sweep has {count:,} runs, and the limit is {MOST_RUNS:,}. Split it.")
    return [{key: v for part in parts for key, v in part.items()} for parts in product(*axes)]


def _axes(flag: str, words: Sequence[str]) -> list[list[Values]]:
    """Return the steps along each axis. An axis is an entry, with those that are joined to it."""
    groups: list[dict[str, list[str]]] = []
    for before, word, after in zip([None, *words], words, [*words[1:], None], strict=False):
        if word == TOGETHER and before and after not in (None, TOGETHER):
            continue
        key, values = _entry(flag, word)
        if before != TOGETHER:
            groups.append({})
        elif key in groups[-1]:
            raise UserError(f"{flag} repeats a key: {key} is given twice. Give each once.")
        groups[-1][key] = values
    for group in groups:
        if len({len(values) for values in group.values()}) > 1:
            counts = ", and ".join(f"{key} has {len(values)}" for key, values in group.items())
            raise UserError(
                f"{flag}: keys that are joined by `{TOGETHER}` need as many values each, but "
                f"{counts}. Repeat a value that stays the same."
            )
    axes = [
        [dict(zip(group, step, strict=True)) for step in zip(*group.values(), strict=True)]
        for group in groups
    ]
    for axis in axes:
        _require_distinct(flag, axis)
    return axes


def _entry(flag: str, word: str) -> tuple[str, list[str]]:
    key, _, listed = word.partition("=")
    if "." not in key or not listed:
        raise UserError(
            f"{flag} {word}: write it as KEY=A,B, such as optimizer.lr=1e-3,3e-3. For keys that "
            f"go together, write KEY=A,B {TOGETHER} KEY=C,D."
        )
    if key in _SET_BY_SWEEP:
        raise UserError(f"{flag} cannot take {key}. {_SET_BY_SWEEP[key]}.")
    return key, [value.strip() for value in _VALUE.findall(f",{listed}")]


def _require_distinct(flag: str, settings: Sequence[Values]) -> None:
    seen = set()
    for values in settings:
        if (items := frozenset(values.items())) in seen:
            raise UserError(f"{flag} repeats a value: {spelt(values)}. Give each once.")
        seen.add(items)


def spelt(values: Values) -> str:
    """Return a setting's name, without secrets."""
    return redact(" ".join(f"{key}={value}" for key, value in values.items())) or "base"
