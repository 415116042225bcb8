"""A ladder's runs, in phases that each need the one before: rates, trunks and cooldowns."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from flame.checkpoint.folder import step_path
from flame.checkpoint.history import INITIAL_PATH
from flame.checkpoint.store import locate
from flame.config.flags import job_flags
from flame.config.schema import ParallelismConfig
from flame.config.settings import merge_tables
from flame.config.writing import or_empty
from flame.errors import FlameError, UserError
from flame.metrics.lines import last_line_with
from flame.run_folder import METRICS_FILE
from flame.tools.ladder.plan import Ladder, Rung
from flame.tools.ladder.shrinking import width_and_depth
from flame.tools.sweep.grid import SweepRun, make_run
from flame.tools.sweep.inputs import InputDigests

RUNGS_FOLDER = "rungs"
# The factor between the rates that are tried, and how many are at most.
RATE_STEP, MOST_TRIALS = 3, 7
# Few narrow models do best above this rate.
_HIGHEST_GUESS = 1e-2
# What the job may set, and a rung has to do without.
_RESET = {
    "training.stop_at_step": None,
    "training.skip_batches": None,
    "training.gradient_accumulation_steps": 1,
    "validation.tasks": None,
    "validation.interval": 0,
    "checkpoint.enable_checkpoint": True,
    "checkpoint.load_step": -1,
    "checkpoint.exclude_from_loading": None,
    "checkpoint.keep_latest_k": 1,
    "checkpoint.keep_every": 0,
    "checkpoint.last_save_model_weights_only": False,
    "checkpoint.create_seed_checkpoint": False,
} | {f"parallelism.{key}": value for key, value in asdict(ParallelismConfig()).items()}

# Trains or submits those of the runs that are left, and returns whether all have ended.
Finish = Callable[[str, list[SweepRun]], bool]


def final_loss(run: SweepRun) -> float:
    """A run's held-out loss. Infinite if it has diverged."""
    last = last_line_with("val_loss", run.folder / METRICS_FILE) if run.status() == "done" else {}
    return last.get("val_loss") or math.inf


@dataclass(frozen=True)
class Point:
    """One cooldown of a rung, as a row of ladder.csv."""

    rung: Rung
    steps: int
    run: SweepRun


@dataclass(frozen=True)
class Outcome:
    """What a ladder's runs have shown."""

    # The smallest size's held-out loss at each rate that was tried, and the best rate between them.
    trials: dict[float, float]
    rate: float
    # The cooldowns that ended with a finite loss.
    points: list[Point]


@dataclass(frozen=True)
class Phases:
    """Makes each phase's runs from the results of the phase before."""

    ladder: Ladder
    argv: Sequence[str]
    # The data-parallel ranks of each run, and any settings that give it those.
    ranks: int
    placement: dict[str, Any]
    digests: InputDigests = field(default_factory=InputDigests)

    def __post_init__(self) -> None:
        target = self.ladder.target
        if (target.config.validation.steps or 0) > 0 and self.ladder.rows != target.rows:
            raise UserError(
                "validation.steps counts batches, and the rungs have another batch than the job, "
                "so they would be scored on other text. Set validation.tokens in its place."
            )

    def run(self, finish: Finish) -> Outcome | None:
        """Go through the phases. None if one of them has not ended."""
        if (trials := self._tune(finish)) is None:
            return None
        rate, rungs = _best_rate(trials), self.ladder.rungs
        trunks = [self._trunk(rung, rate) for rung in rungs]
        if not finish("training each size at a constant rate", trunks):
            return None
        points = [
            Point(rung, end, self._cooldown(rung, trunk, start, end))
            for rung, trunk in zip(rungs, trunks, strict=True)
            if trunk.status() == "done"
            for start, end in rung.cooldowns
        ]
        if not finish("cooling branches down", [point.run for point in points]):
            return None
        return Outcome(trials, rate, [each for each in points if final_loss(each.run) < math.inf])

    def _tune(self, finish: Finish) -> dict[float, float] | None:
        """Try rates until the best lies between two others, and return each one's loss."""
        runs = [self._trial(place) for place in (-1, 0, 1)]
        low, title = -1, "tuning the rate on the smallest size"
        while finish(title, runs):
            losses = list(map(final_loss, runs))
            best = losses.index(min(losses))
            if 0 < best < len(runs) - 1 or len(runs) == MOST_TRIALS:
                if losses[best] == math.inf:
                    raise FlameError(f"The runs diverged at every rate. See {runs[0].folder}.")
                return dict(zip((run.config.optimizer.lr for run in runs), losses, strict=True))
            title = "another rate, since the best is at the edge"
            if best:
                runs = [*runs, self._trial(low + len(runs))]
            else:
                runs = [self._trial(low := low - 1), *runs]
        return None

    def _trial(self, place: int) -> SweepRun:
        target, rung = self.ladder.target, self.ladder.rungs[0]
        rate = target.config.optimizer.lr or _HIGHEST_GUESS
        if not target.config.scaling.base_width:  # The job's rate was meant for its own width.
            wider = width_and_depth(target.fields)[0] / rung.size.model.width
            rate = max(rate, min(rate * wider, _HIGHEST_GUESS))
        rate = float(f"{rate * RATE_STEP**place:.3g}")
        return self._run(rung, f"rate{place:+d}", rate, *rung.middle, {})

    def _trunk(self, rung: Rung, rate: float) -> SweepRun:
        rate = self.ladder.carried(rate, rung.middle[1], self.ladder.rows)
        first, last = rung.cooldowns[0][0], rung.cooldowns[-1][0]
        return self._run(rung, "trunk", rate, last, last, {"checkpoint.keep_every": first})

    def _cooldown(self, rung: Rung, trunk: SweepRun, start: int, end: int) -> SweepRun:
        step = step_path(locate(trunk.config.checkpoint.folder, trunk.folder), start)
        branch = {INITIAL_PATH: str(step), "checkpoint.initial_load_model_weights_only": False}
        run = self._run(rung, f"cooldown-{end}", trunk.config.optimizer.lr, start, end, branch)
        # The trunk's checkpoints may be deleted once they have served.
        return replace(run, inputs={k: v for k, v in run.inputs.items() if k != INITIAL_PATH})

    def _run(
        self, rung: Rung, name: str, rate: float, decays_after: int, steps: int, own: dict[str, Any]
    ) -> SweepRun:
        ladder, job = self.ladder, self.ladder.target.config
        settings = _RESET | self.placement | own
        settings |= {f"scaling.{key}": value for key, value in asdict(ladder.scaling).items()}
        settings |= {
            "model.overrides": merge_tables(job.model.overrides, rung.size.model.overrides),
            "training.global_batch_size": ladder.rows,
            "training.steps": steps,
            "optimizer.lr": rate,
            "lr_scheduler.warmup_steps": rung.warmup,
            "lr_scheduler.decay_type": job.lr_scheduler.decay_type,
            "lr_scheduler.decay_steps": steps - decays_after,
        }
        flags = [f"--{key}={_word(value)}" for key, value in settings.items()]
        name = f"size-{ladder.rungs.index(rung) + 1}-{name}"
        folder = Path(job.job.dump_folder, RUNGS_FOLDER, name)
        argv = [*job_flags(self.argv, without=settings), *flags]
        values = {"job.dump_folder": str(folder)}
        return make_run(values, argv, folder, lambda config: self.ranks, self.digests)


def _word(value: Any) -> str:
    return value if isinstance(value := or_empty(value), str) else json.dumps(value)


def _best_rate(trials: dict[float, float]) -> float:
    """The lowest point of a parabola through the best rate and its neighbours, or that rate."""
    rates, losses = list(trials), list(trials.values())
    best = losses.index(min(losses))
    near = np.array(losses[max(best - 1, 0) : best + 2])
    if len(near) < 3 or np.isinf(near).any():
        return rates[best]
    curve, slope, _ = np.polyfit([-1, 0, 1], near, 2)
    return float(f"{rates[best] * RATE_STEP ** (-slope / (2 * curve)):.3g}")
