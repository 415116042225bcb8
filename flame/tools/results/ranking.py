"""Ranking settings by held-out loss, and testing whether the best one wins by more than chance."""

import math
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from flame.config.data import EVERY_ROW, PER_SOURCE_KEYS
from flame.errors import UserError
from flame.metrics.progress import short_count
from flame.tools.results.run_log import RunLog, differences, labels
from flame.tools.tables import table_lines

_SAME_SETTING = ("training.seed", "job.", "slurm.", "comm.", "metrics.", "profiling.")
# Costs that differ by less count as equal, since a length is rounded to whole steps.
_SAME_COST = 1.1


@dataclass(frozen=True)
class Setting:
    """The runs that differ only in their seeds: one row of a ranking."""

    name: str
    # Those that have a result, and the number that diverged or have none yet.
    runs: Sequence[RunLog]
    diverged: int = 0
    unfinished: int = 0
    # The key of metrics.jsonl that it is ranked by.
    measure: str = "val_loss"
    # In a sweep, the values of the varied keys.
    values: dict[str, str] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return "held-out loss" if self.measure == "val_loss" else "held-out bits/byte"

    @cached_property
    def by_seed(self) -> dict[object, float]:
        """Each run's last held-out loss, where that is finite, by the run's seed."""
        # A loss at step 0 is the base model's, and says nothing of a setting.
        validated = (run for run in self.runs if run.validation["step"].any())
        losses = {
            run.recipe.get("training.seed", run.run): float(run.validation[self.measure][-1])
            for run in validated
        }
        return {seed: loss for seed, loss in losses.items() if math.isfinite(loss)}

    @property
    def losses(self) -> list[float]:
        return list(self.by_seed.values())

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.losses) if self.losses else None

    @property
    def error(self) -> float | None:
        return standard_error(self.losses)

    @property
    def parameters(self) -> int | None:
        return self.runs[0].parameters if self.runs else None

    def per_run(self, key: str) -> float | None:
        """Return the mean over the runs of a metric that adds up in a run, such as tokens."""
        totals = [run.training[key][-1] for run in self.runs]
        return float(np.mean(totals)) if totals and np.isfinite(totals).all() else None


def standard_error(samples: Sequence[float]) -> float | None:
    """Return the standard error of the mean, or None for fewer than two samples."""
    return statistics.stdev(samples) / math.sqrt(len(samples)) if samples[1:] else None


def spell_loss(setting: Setting) -> str:
    loss = "-" if setting.mean is None else f"{setting.mean:.4f}"
    return loss if setting.error is None else f"{loss} +/- {setting.error:.4f}"


def costs_more(setting: Setting, other: Setting) -> float | None:
    """Return how many times the other's FLOPs a setting's runs take, if that is clearly more.

    Where FLOPs are not known, parameters times tokens stand in.
    """
    costs = [each.per_run("flops") or 0 for each in (setting, other)]
    if not all(costs):
        costs = [
            (each.parameters or 1) * (each.per_run("tokens") or 0) for each in (setting, other)
        ]
    return costs[0] / costs[1] if costs[0] > _SAME_COST * costs[1] > 0 else None


def by_setting(logs: Sequence[RunLog]) -> list[Setting]:
    """Group runs that have the same recipe and last step, but for their seeds."""
    changed = [v for key, v in differences(logs).items() if not key.startswith(_SAME_SETTING)]
    groups: dict[tuple[object, ...], dict[object, int]] = {}
    for index, log in enumerate(logs):
        setting = (log.training["step"][-1], *(values[index] for values in changed))
        # The same seed again is no further sample.
        seed = log.recipe.get("training.seed", index)
        groups.setdefault(setting if log.recipe else (index,), {}).setdefault(seed, index)
    names, settings = labels(logs), []
    for first, *others in (list(group.values()) for group in groups.values()):
        runs = [logs[index] for index in (first, *others)]
        name = names[first] + f" and {len(others)} more" * bool(others)
        sound = [run for run in runs if not run.has_diverged]
        settings.append(Setting(name, sound, diverged=len(runs) - len(sound)))
    return settings


def shared_measure(runs: Sequence[RunLog]) -> str:
    """Return what to compare: the loss, or bits per byte if the tokenizers differ."""
    has_bits = any(np.isfinite(run.validation["val_bits_per_byte"]).any() for run in runs)
    return "bits_per_byte" if has_bits and "model.tokenizer_path" in differences(runs) else "loss"


def why_unranked(runs: Sequence[RunLog]) -> str:
    """Return why the runs' held-out losses cannot be compared, or "" if they can."""
    validated = [run for run in runs if len(run.validation)]
    for run in validated[1:]:
        if not _is_scored_alike(validated[0], run):
            return (
                f"{validated[0].run} and {run.run} did not validate on the same rows, so they "
                "cannot be ranked. Give them the same validation keys: validation.tokens, or for "
                "different tokenizers validation.steps -1. `flame validate RUN` scores a run again."
            )
    return ""


def _is_scored_alike(*pair: RunLog) -> bool:
    if all(run.val_data_hash for run in pair):
        return pair[0].val_data_hash == pair[1].val_data_hash
    # Earlier releases logged no hash.
    sources = {f"validation.{key}" for key in PER_SOURCE_KEYS}
    is_whole = all(run.recipe.get("validation.steps") == EVERY_ROW for run in pair)
    is_from_start = len({"validation.steps" in run.recipe for run in pair}) == 1
    sizes = {str(run.validation["val_tokens"][-1]) for run in pair} - {"nan"}
    is_same_amount = is_whole or (is_from_start and len(sizes) < 2)
    return is_same_amount and not sources & differences(pair).keys()


def rank(settings: Sequence[Setting]) -> list[Setting]:
    """Sort settings by mean loss. One with a run that diverged comes after all without."""
    measure = f"val_{shared_measure([run for setting in settings for run in setting.runs])}"
    settings = [replace(setting, measure=measure) for setting in settings]
    return sorted(settings, key=lambda s: (s.mean is None, s.diverged > 0, s.mean or 0))


def describe_ranking(ranked: Sequence[Setting], with_verdict: bool = True) -> str:
    """Return the ranking as a table, and the verdict on the best two."""
    rows = [("", "setting", ranked[0].title, "seeds", "parameters", "tokens", "FLOPs", "")]
    for place, each in enumerate(ranked, 1):
        tokens, flops = each.per_run("tokens"), each.per_run("flops")
        events = {"diverged": each.diverged, "unfinished": each.unfinished}
        rows.append(
            (
                str(place),
                each.name,
                spell_loss(each),
                str(len(each.losses)),
                f"{each.parameters:,}" if each.parameters else "-",
                short_count(tokens).replace("G", "B") if tokens else "-",
                f"{flops:.2e}" if flops else "-",
                ", ".join(f"{count} {event}" for event, count in events.items() if count),
            )
        )
    return "\n".join(filter(None, [*table_lines(rows), verdict(ranked) * with_verdict]))


def verdict(ranked: Sequence[Setting]) -> str:
    """Return whether the best beats the second, and whether it owes its place to its cost."""
    ratios = [ratio for each in ranked[1:] if (ratio := costs_more(ranked[0], each))]
    most = float(f"{max(ratios, default=1):.2g}")
    cost = f"The best takes up to {most:,g} times the FLOPs of others, so this ranks cost as well."
    return "\n".join(filter(None, [_test_of_gap(ranked), cost * bool(ratios)]))


def _test_of_gap(ranked: Sequence[Setting]) -> str:
    """Return a sentence on whether the best beats the second, by Student's t-test at 95%."""
    if len(ranked) < 2 or ranked[1].mean is None or ranked[1].diverged:
        return ""
    samples = [each.losses for each in ranked[:2]]
    gap = statistics.fmean(samples[1]) - statistics.fmean(samples[0])
    if min(map(len, samples)) < 2:
        return (
            f"The best two differ by {gap:.4f}. One seed gives no estimate of the noise: "
            "train each with more to test the gap."
        )
    from scipy import stats

    # With no spread at all, the test has nothing to divide by, and any gap is beyond chance.
    margin = 0.0
    if any(map(statistics.variance, samples)):
        # It would warn of lost precision if one setting's seeds all gave the same loss.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            interval = stats.ttest_ind(*samples).confidence_interval(0.95)
        margin = (interval.high - interval.low) / 2
    measured = f"they differ by {gap:.4f}, with a 95% margin of {margin:.4f}"
    if gap > margin:
        return f"The best beats the second: {measured}."
    return f"The best two cannot be told apart: {measured}."


def require_same_documents(logs: Sequence[RunLog]) -> None:
    """Refuse runs whose held-out losses cannot be compared."""
    if reason := why_unranked(logs):
        raise UserError(reason)
