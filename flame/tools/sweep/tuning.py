"""The loss along a sweep's numeric keys: each line's best value, and whether to look further."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flame.config.keys import KEYS
from flame.config.option import Rules
from flame.metrics.progress import short_count
from flame.redaction import redact
from flame.tools.results.ranking import Setting, costs_more, spell_loss
from flame.tools.sweep.axes import Values, spelt
from flame.tools.sweep.folder import as_number
from flame.tools.tables import table_lines

MOST_LINES = 10


@dataclass(frozen=True)
class Line:
    """The settings that differ in one key alone, or in it and the keys that go with it."""

    # The other keys' values.
    others: Values
    # By the key's value, in rising order.
    points: dict[float, Setting]

    @property
    def best(self) -> float | None:
        """The value with the lowest loss, among those at which no run diverged."""
        sound = {x: s.mean for x, s in self.points.items() if s.mean is not None and not s.diverged}
        return min(sound, key=sound.__getitem__, default=None)

    @property
    def inner(self) -> float | None:
        """If the best value is at the edge of the grid, and beats the one beside it: that one."""
        values, best = list(self.points), self.best
        if best is None or len(values) < 2 or best not in (values[0], values[-1]):
            return None
        inner = values[1] if best == values[0] else values[-2]
        beside = self.points[inner]
        is_worse = beside.mean is not None and beside.mean != self.points[best].mean
        return inner if is_worse or beside.diverged else None

    @property
    def wins_by_cost(self) -> bool:
        """Whether the best value is at the edge, and its runs are the larger or the longer."""
        best, inner = self.best, self.inner
        if best is None or inner is None:
            return False
        return costs_more(self.points[best], self.points[inner]) is not None


@dataclass(frozen=True)
class Axis:
    """A numeric key, with a line for each setting of the others."""

    key: str
    # The place of each value as it was typed: its number, or that of the model's parameters.
    places: dict[str, float]
    lines: list[Line]

    @property
    def counts_parameters(self) -> bool:
        return any(as_number(value) is None for value in self.places)

    @property
    def follows_cost(self) -> bool:
        """Whether, on each line that compares anything, the best runs cost more than the others."""
        pairs = [
            (line.points[line.best], each)
            for line in self.lines
            if line.best is not None
            for x, each in line.points.items()
            if x != line.best and each.losses and not each.diverged
        ]
        return bool(pairs) and all(costs_more(best, other) for best, other in pairs)

    @property
    def is_log(self) -> bool:
        """Whether the values above 0 are spaced more evenly by their ratios than by their gaps."""
        values = np.unique([x for x in self.places.values() if x > 0])
        if min(self.places.values()) < 0 or len(values) < 2:
            return False
        if len(values) == 2:
            return bool(values[1] / values[0] >= (2 if 0 not in self.places.values() else 5))
        gaps, ratios = np.diff(values), np.diff(np.log(values))
        return bool(ratios.max() / ratios.min() < gaps.max() / gaps.min())

    def to_try(self, line: Line) -> str:
        """Return the next value beyond a best one at the edge, or "" if there is none to try."""
        best, inner = line.best, line.inner
        if best is None or inner is None or line.wins_by_cost:
            return ""
        key = KEYS.get(re.sub(r"^stages\.[^.]+\.", "", self.key))
        rules = key.rules if key else Rules("", at_least=0 if min(best, inner) >= 0 else None)
        if 0.8 <= inner < best < 1:  # A moving average's memory is 1 / (1 - value).
            value = 1 - float(f"{(1 - best) ** 2 / (1 - inner):.1g}")
        elif self.is_log and best and inner:
            # Steps such as 1, 3, 10 take turns, so the one before the last comes next.
            values = sorted(line.points, reverse=best > inner)
            step, before = best / inner, inner / values[2] if values[2:] and values[2] else 1
            value = best * (before if 0.6 < math.log(before) / math.log(step) < 1.6 else step)
        else:
            value = 2 * best - inner
        is_whole = all(x.is_integer() for x in self.places.values())
        is_whole &= key is None or "int" in str(key.annotation) or self.counts_parameters
        value = _within(rules, value, best)
        if is_whole and value < 1e5:
            value = round(value)
        elif not 0.8 <= value < 1:
            value = float(f"{value:.3g}" if is_whole else f"{value:.2g}")
        if (value - best) * (best - inner) <= 0 or _within(rules, value, best) != value:
            return ""
        if self.counts_parameters:
            return f"a model of {short_count(value).replace('G', 'B')} parameters"
        return _number(value, like=line.points[best].values[self.key])

    def edge(self, line: Line) -> str:
        """Return a few words on a best value at the edge of the grid, or "" if it needs none."""
        if line.wins_by_cost:
            return "at the edge, where runs cost the most"
        return f"at the edge: try {value}" if (value := self.to_try(line)) else ""


def _within(rules: Rules, value: float, best: float) -> float:
    """Return `value`, or else the key's limit, or halfway to a limit that it may not reach."""
    for limit in (rules.above, rules.below):
        if limit is not None and (value - limit) * (best - limit) <= 0:
            value = (best + limit) / 2
    lowest = -math.inf if rules.at_least is None else rules.at_least
    return max(lowest, min(value, math.inf if rules.at_most is None else rules.at_most))


def _number(value: float, like: str) -> str:
    """Spell a number with an exponent if its neighbour was typed with one."""
    if value and "e" in like.lower():
        return np.format_float_scientific(value, 5, trim="-", exp_digits=1).replace("+", "")
    return np.format_float_positional(value, 8, trim="-")


def numeric_axes(settings: Sequence[Setting]) -> list[Axis]:
    """Return the keys that are worth a plot, with those of the most values first.

    More tokens or a larger model nearly always win, so such a key gives way to any other.
    """
    axes, covered = [], set[str]()
    for key in settings[0].values:
        if key in covered or not all(key in each.values for each in settings):
            continue
        if len(set((places := _places(key, settings)).values())) == len(places) > 1:
            companions = _companions(key, settings)
            lines = _lines(key, places, companions, settings)
            if any(len(line.points) > 1 for line in lines):
                axes.append(Axis(key, places, lines))
                covered |= companions
    telling = [axis for axis in axes if not axis.follows_cost]
    is_ablation = len({frozenset(each.values) for each in settings}) > 1
    return sorted(telling if telling or is_ablation else axes, key=lambda axis: -len(axis.places))


def _places(key: str, settings: Sequence[Setting]) -> dict[str, float]:
    """Return a number for each of a key's values, or nothing if some value has none."""
    numbers = {each.values[key]: as_number(each.values[key]) for each in settings}
    if None in numbers.values():
        sizes = {(s.values[key], s.parameters) for s in settings if s.parameters}
        is_a_size = sorted(value for value, _ in sizes) == sorted(numbers)
        return {value: float(size) for value, size in sizes} if is_a_size else {}
    return {value: number for value, number in numbers.items() if number is not None}


def _companions(key: str, settings: Sequence[Setting]) -> set[str]:
    """Return the keys that have one value wherever `key` has one, itself among them."""
    count = len({each.values[key] for each in settings})
    keys = {other for each in settings for other in each.values}
    return {k for k in keys if len({(s.values[key], s.values.get(k)) for s in settings}) == count}


def _lines(
    key: str, places: dict[str, float], companions: set[str], settings: Sequence[Setting]
) -> list[Line]:
    lines: dict[frozenset[tuple[str, str]], Line] = {}
    for each in sorted(settings, key=lambda each: places[each.values[key]]):
        others = {name: value for name, value in each.values.items() if name not in companions}
        line = lines.setdefault(frozenset(others.items()), Line(others, {}))
        line.points[places[each.values[key]]] = each
    return sorted(lines.values(), key=lambda line: natural_order(line.others))


def natural_order(values: Values) -> list[tuple[str, float, str]]:
    """Return a key that sorts settings by their values, with 64 before 128."""
    return [(key, as_number(value) or 0, value) for key, value in values.items()]


def best_lines(axis: Axis) -> list[Line]:
    """Return the lines that there is room for, in their order: those with the lowest losses."""
    losses = [math.inf if x.best is None else x.points[x.best].mean or 0 for x in axis.lines]
    return [axis.lines[index] for index in sorted(np.argsort(losses)[:MOST_LINES])]


def describe_axis(axis: Axis) -> str:
    """Return the best value of each line, as a sentence or a table. Empty if none has one yet."""
    rows = []
    for line in best_lines(axis):
        if line.best is not None:
            best, waiting = line.points[line.best], any(s.unfinished for s in line.points.values())
            remarks = ", ".join(filter(None, [axis.edge(line), "so far" * waiting]))
            rows.append(
                (spelt(line.others), redact(best.values[axis.key]), spell_loss(best), remarks)
            )
    if not rows:
        return ""
    if len(axis.lines) == 1:
        return f"The best {axis.key} is {', '.join(filter(None, rows[0][1::2]))}."
    more = len(axis.lines) - MOST_LINES
    lines = [*table_lines(rows), *[f"and {more} more, with higher losses"] * (more > 0)]
    return "\n  ".join([f"The best {axis.key} for each of the other settings:", *lines])
