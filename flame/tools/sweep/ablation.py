"""An ablation: how far each single change moves the loss from its base's, seed by seed."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from flame.tools.results.ranking import Setting, costs_more, spell_loss, standard_error
from flame.tools.sweep.axes import Values, spelt
from flame.tools.sweep.tuning import natural_order
from flame.tools.tables import table_lines


@dataclass(frozen=True)
class Effect:
    """A setting that is another, its base, with a change."""

    base: Setting
    changed: Setting
    change: Values

    @property
    def differences(self) -> list[float]:
        """The change in loss for each seed that both have. A seed's luck largely cancels out."""
        before, after = self.base.by_seed, self.changed.by_seed
        return [after[seed] - before[seed] for seed in after if seed in before]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.differences) if self.differences else None

    @property
    def error(self) -> float | None:
        return standard_error(self.differences)

    @property
    def margin(self) -> float | None:
        """Half the width of the mean's 95% interval, by Student's t."""
        from scipy.special import stdtrit

        error = self.error
        return None if error is None else error * float(stdtrit(len(self.differences) - 1, 0.975))

    @property
    def verdict(self) -> str:
        if self.changed.diverged:
            return f"{self.changed.diverged} diverged"
        if self.mean is None or self.margin is None:
            return "unfinished" if self.changed.unfinished or self.base.unfinished else ""
        if abs(self.mean) <= self.margin:
            return "within chance"
        return "better" if self.mean < 0 else "worse"


def effects(settings: Sequence[Setting]) -> list[Effect]:
    """Return each setting that sets more keys than its base, the most helpful changes first."""
    common = set.intersection(*(set(each.values) for each in settings))
    bases = {frozenset(each.values.items()): each for each in settings}
    found = []
    for each in settings:
        change = {key: value for key, value in each.values.items() if key not in common}
        if change and (base := bases.get(frozenset(each.values.items() - change.items()))):
            found.append(Effect(base, each, change))

    def helpfulness(change: Values) -> tuple[bool, float, str]:
        alike = [each for each in found if each.change == change]
        means = [each.mean for each in alike if each.mean is not None] or [math.inf]
        return any(each.changed.diverged for each in alike), statistics.fmean(means), spelt(change)

    return sorted(
        found, key=lambda each: (natural_order(each.base.values), helpfulness(each.change))
    )


def describe_effects(found: Sequence[Effect]) -> str:
    """Return a table with a row for each base, and below it one for each change."""
    rows = [("change", found[0].base.title, "from the base", "95% margin", "seeds", "")]
    for index, each in enumerate(found):
        if not index or each.base is not found[index - 1].base:
            name = f"base, with {each.base.name}" if each.base.values else "base"
            remark = f"{each.base.diverged} diverged" * bool(each.base.diverged)
            rows.append((name, spell_loss(each.base), "", "", str(len(each.base.losses)), remark))
        moved = "-" if each.mean is None else f"{each.mean:+.4f}"
        moved += "" if each.error is None else f" +/- {each.error:.4f}"
        margin = "-" if each.margin is None else f"{each.margin:.4f}"
        dearer, cheaper = costs_more(each.changed, each.base), costs_more(each.base, each.changed)
        cost = f"at {dearer or 1 / (cheaper or 1):.2f} times the cost" * bool(dearer or cheaper)
        remarks = ", ".join(filter(None, [each.verdict, cost]))
        cells = (spell_loss(each.changed), moved, margin, str(len(each.differences)), remarks)
        rows.append((f"  {spelt(each.change)}", *cells))
    lacks_seeds = all(each.error is None for each in found)
    advice = "One seed gives no estimate of the noise: train each with more to test the changes."
    return "\n".join([*table_lines(rows), *[advice] * lacks_seeds])
