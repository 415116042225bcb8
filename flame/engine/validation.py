"""The loss on held-out rows, which are read once and stay in host memory."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from flame.config.validation import EVERY_ROW
from flame.data.sources.held_out import HeldOutSource, held_out_sources, naming_validation_keys
from flame.data.stream.held_out import HeldOut
from flame.data.stream.resolving import Known
from flame.engine.trainer import Trainer
from flame.errors import UserError
from flame.metrics.report import Score, ValidationReport

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Dealt:
    # This replica's arrays, with the weight and the bytes of all replicas'.
    rows: HeldOut
    total_rows: int


class Validator:
    """Every method but `is_due` is collective."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._task = trainer, trainer.task
        self._config = trainer.config.validation
        sources = held_out_sources(trainer.config.training, self._config)
        self._sets = {source.spec.name: self._deal(source) for source in sources}

    def is_due(self, step: int) -> bool:
        interval, is_last = self._config.interval, step == self._trainer.config.span.end
        return is_last or (interval > 0 and step % interval == 0)

    def run(self) -> ValidationReport:
        world, progress = self._trainer.world, self._trainer.progress
        if world.device.type == "cuda":
            torch.cuda.synchronize()  # What the step has queued is the step's time.
        began = time.perf_counter()
        # Compiled blocks compile again without gradients, and samples take their time.
        world.lengthen_timeouts()
        report = self.score()
        run = Path(self._trainer.config.job.dump_folder)
        self._task.write_samples(self._trainer.model, world, progress.step, run)
        world.shorten_timeouts()
        return replace(report, seconds=time.perf_counter() - began)

    def score(self) -> ValidationReport:
        scores = {name: self._score(dealt) for name, dealt in self._sets.items()}
        return ValidationReport(
            self._trainer.progress.step, self._trainer.progress.tokens, scores, 0
        )

    def _score(self, dealt: _Dealt) -> Score:
        microsteps = self._trainer.dataloader.dealt_microsteps(dealt.rows.arrays, dealt.total_rows)
        loss = self._trainer.model.summed_loss(microsteps)
        return Score(loss.item(), dealt.rows.weight, dealt.rows.text_bytes)

    def _deal(self, source: HeldOutSource) -> _Dealt:
        """One rank reads, so the rows cannot depend on the layout or on a node's files."""
        world = self._trainer.world
        known = Known(commits=self._trainer.progress.validation_commits)
        whole = world.patiently(lambda: self._read(source, known) if world.rank == 0 else None)
        known.commits |= world.share(known.commits)[0]
        arrays = self._trainer.dataloader.deal(whole.arrays if whole else None)
        totals = _Dealt(replace(whole, arrays={}), _count(whole)) if whole else None
        totals = world.share(totals)[0]
        assert totals is not None
        logger.info("Validation: %s rows of %s.", f"{totals.total_rows:,}", source.spec.name)
        return replace(totals, rows=replace(totals.rows, arrays=arrays))

    def _read(self, source: HeldOutSource, known: Known) -> HeldOut:
        most_rows = None
        if self._config.steps != EVERY_ROW:
            budget = self._config.steps * self._trainer.global_rows
            most_rows = max(1, round(budget * source.spec.share))
        with naming_validation_keys():
            rows = self._task.held_out(source.config, most_rows, known)
        if not rows.weight:
            raise UserError(
                f"validation.dataset: {source.spec.name} is too short to predict anything of. "
                "Give a larger source."
            )
        return rows


def _count(rows: HeldOut) -> int:
    return len(next(iter(rows.arrays.values())))
