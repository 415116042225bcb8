"""Brace ranges such as shard-{000..127}.tar, and choices such as {en,de}."""

import math
import re
from itertools import product

from flame.errors import UserError

MOST_NAMES = 10_000_000
# Narrower than a shell's, so that a command keeps its ${VARIABLE}, its JSON and its awk program.
_BRACES = re.compile(r"(?<![$\\])\{(\d+\.\.\d+|[\w./=-]*(?:,[\w./=-]*)+)\}")


def expand_braces(pattern: str) -> list[str]:
    if "{" not in pattern:
        return [pattern]
    parts = _BRACES.split(pattern)
    if math.prod(map(_count, parts[1::2])) > MOST_NAMES:
        listed = " and ".join(f"{{{inside}}}" for inside in parts[1::2])
        raise UserError(f"{listed} would make over {MOST_NAMES:,} names. Correct the range.")
    choices = [_choices(part) if index % 2 else [part] for index, part in enumerate(parts)]
    return ["".join(chosen) for chosen in product(*choices)]


def _count(inside: str) -> int:
    if "," in inside:
        return inside.count(",") + 1
    first, last = map(int, inside.split(".."))
    return abs(last - first) + 1


def _choices(inside: str) -> list[str]:
    if "," in inside:
        return inside.split(",")
    ends = inside.split("..")
    width = max(map(len, ends)) if any(len(end) > 1 and end[0] == "0" for end in ends) else 0
    first, last = map(int, ends)
    step = 1 if first <= last else -1
    return [str(number).zfill(width) for number in range(first, last + step, step)]
