"""A checkpoint's state.json: writing the trainer's state and history, and reading them back.

To change what it holds, raise `STATE_VERSION` and convert the old form in `checkpoint/upgrade.py`.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from flame.checkpoint.history import History, Stretch, mix_fingerprints
from flame.checkpoint.start import Start
from flame.checkpoint.upgrade import STATE_VERSION
from flame.config.schema import JobConfig
from flame.config.skips import Skips
from flame.config.writing import shareable_recipe
from flame.data.sources.spec import source_specs
from flame.engine.plan import settings_of
from flame.engine.rates import Rates
from flame.engine.trainer import Progress, Trainer
from flame.metrics.report import ValidationReport


def capture_state(trainer: Trainer) -> dict[str, Any]:
    """All of state.json but the run's id and its history. All ranks call this together."""
    task = trainer.task
    return {
        "version": STATE_VERSION,
        **asdict(trainer.progress),
        "global_rows": trainer.global_rows,
        "spans": list(map(asdict, trainer.config.planned_stages)),
        "guard": trainer.guard.state(),
        "detector": trainer.detector.state(),
        "data": trainer.dataloader.state(),
        "config": shareable_recipe(trainer.config),
        "task": task.model.state(),
        "shape": task.model.shape(),
        "model": task.model.model_fields(),
    }


@dataclass(frozen=True)
class Resumed:
    """What a trainer takes over from a checkpoint. The defaults are those of a first start."""

    progress: Progress = field(default_factory=Progress)
    global_rows: int | None = None
    guard: dict[str, Any] | None = None
    data: dict[str, Any] | None = None
    task: dict[str, Any] | None = None
    has_optimizer: bool = False

    @classmethod
    def of(cls, start: Start | None) -> "Resumed":
        if start is None or start.state is None:
            return cls(data=start.parents_data if start and start.continues_data else None)
        state, excluded = start.state, start.excluded
        restarts_count = "train_state" in excluded
        progress = Progress(**{each.name: deepcopy(state[each.name]) for each in fields(Progress)})
        if "lr_scheduler" in excluded:
            progress.schedule_start = progress.step
        return cls(
            progress=Progress() if restarts_count else progress,
            global_rows=state["global_rows"],
            guard=None if restarts_count else state["guard"],
            data=None if "dataloader" in excluded else state["data"],
            task=state["task"],
            has_optimizer="optimizer" not in excluded,
        )


class HistoryWriter:
    """Appends to the run's history as one stage trains, and knows which checkpoints to keep.

    Only that of rank 0 is whole, and is saved.
    """

    def __init__(
        self,
        history: History,
        job: JobConfig,
        jobs: Sequence[JobConfig],
        afresh: Sequence[str],
        teacher: str,
    ) -> None:
        """Continue `history` with the stage `job`, which is one of the run's `jobs`.

        `afresh` are the parts, such as the optimizer, that this start did not load. `teacher` is
        the fingerprint of the stage's teacher.
        """
        self.history, self._job, self._afresh = history, job, list(afresh)
        self._teacher = teacher
        self._keeping_all = [each.stage for each in jobs if not each.checkpoint.keep_latest_k]
        self._unsaved_best = (0, "")

    def note_validation(self, report: ValidationReport) -> None:
        """Record a new lowest validation loss, so that pruning spares the step.

        If that step is not saved, the checkpoint before it is spared.
        """
        if not report.scores:
            return
        history, values = self.history, report.values()
        held_out = report.data_hash
        scored, loss = f"{self._job.stage.name} {held_out}".strip(), values["val_loss"]
        if scored not in history.best or loss < history.best[scored][1]:
            best = {scored: (history.step, loss)}
            self._unsaved_best = (report.step, scored)
            self.history = replace(history, best=history.best | best)

    def append(self, state: dict[str, Any]) -> History:
        """Add the steps up to this state, which is about to be saved."""
        job, step, history = self._job, state["step"], self.history
        rates = Rates.of(job, state["schedule_start"])
        names = [spec.name for spec in source_specs(job.training)]
        sources = mix_fingerprints(state["data"], names) if state["data"] else []
        trained = (settings_of(job), sources, self._afresh, self._teacher)
        stretch = Stretch(job.stage.name, history.step, step, rates.start, rates.end, *trained)
        history, every = history.extended(stretch), job.checkpoint.keep_every
        skipped = Skips.of(job.training.skip_batches).within(0, step)
        history = replace(history, skipped=skipped.texts)
        if (every and step % every == 0) or (job.stage.name and step == job.stage.end):
            history = replace(history, milestones=(*history.milestones, step))
        validated, scored = self._unsaved_best
        if validated == step or (scored and history.best[scored][0] <= history.origin.step):
            history = replace(
                history, best=history.best | {scored: (step, history.best[scored][1])}
            )
        self.history, self._afresh = history, []
        return history

    def is_kept(self, state: dict[str, Any]) -> Callable[[int], bool]:
        """Return a function that says whether pruning must spare a step, once `state` is saved."""
        kept = {0, *self.history.kept_steps}
        # While steps are being skipped, nothing says that the newest weights are sound.
        is_in_doubt = bool(state["guard"]["in_a_row"])
        return lambda step: (
            is_in_doubt
            or step in kept
            or any(stage.start < step <= stage.end for stage in self._keeping_all)
        )
