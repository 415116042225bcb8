"""What a trainer saves, and when."""

import dataclasses
import logging
import shutil
from pathlib import Path

from flame.checkpoint.checkpointer import Checkpointer
from flame.checkpoint.folder import complete_steps
from flame.checkpoint.frozen import FROZEN
from flame.config.checkpoint import CheckpointConfig
from flame.data.stream.packed import describe_progress
from flame.engine.state import capture_state
from flame.engine.task import Task
from flame.engine.trainer import Trainer
from flame.engine.weights import Tensors, split_frozen
from flame.engine.world import World
from flame.errors import FlameError
from flame.export.run import export_run
from flame.run_folder import run_id

logger = logging.getLogger(__name__)

# With checkpoints off, the shards pass through here on their way into the export.
EXPORT_STAGING = ".export-weights"


class Saver:
    """Every method but `failed` is collective."""

    def __init__(self, config: CheckpointConfig, run: Path, world: World, task: Task) -> None:
        self.checkpointer = Checkpointer(config, run, world.host, world.host_timeout)
        self._config = config
        self._run = run
        self._world = world
        self._task = task
        self._has_frozen = False

    def failed(self) -> bool:
        """Whether a background save has failed. The next save, or closing, raises its error."""
        try:
            self.checkpointer.check()
        except FlameError:
            return True
        return False

    def is_due(self, step: int) -> bool:
        is_due = self.checkpointer.is_due(step)
        if self._config.interval_type == "seconds":
            return bool(self._world.largest([is_due])[0])
        return is_due

    def save(self, trainer: Trainer) -> None:
        # A step that ends the run with an error must not be saved.
        trainer.guard.review()
        # A rank that hangs is caught here, and not by the long timeout of a save.
        self._world.meet()
        state = capture_state(trainer, self._task)
        state["run_id"] = run_id(self._run)
        for line in describe_progress(state["data"]):
            logger.info("%s", line)
        if not self._config.enable_checkpoint:
            return
        step = trainer.progress.step
        tensors = {"model": trainer.model.tensors()}
        if self._task.saves_frozen_once:
            frozen, tensors["model"] = split_frozen(trainer.model)
            self._save_once(frozen)
        if step < trainer.config.training.steps or not self._config.last_save_model_weights_only:
            tensors["optimizer"] = trainer.optimizer.tensors()
        self.checkpointer.save(step, tensors, state)

    def _save_once(self, frozen: Tensors) -> None:
        """Before a run's first step is saved. Without a step, any found are another start's."""
        if self._has_frozen:
            return
        folder = self.checkpointer.folder
        if not self._world.share(any(complete_steps(folder)) and complete_steps(folder / FROZEN))[
            0
        ]:
            self._one_off(folder / FROZEN).save(0, {"model": frozen}, None)
        self._has_frozen = True

    def _one_off(self, folder: Path) -> Checkpointer:
        config = dataclasses.replace(self._config, folder=folder.name, async_mode="disabled")
        return Checkpointer(config, folder.parent, self._world.host, self._world.host_timeout)

    def save_seed(self, trainer: Trainer) -> None:
        self.checkpointer.save(0, {"model": trainer.model.tensors()}, None)
        self.checkpointer.close()

    def export(self, trainer: Trainer) -> None:
        step = trainer.progress.step
        if self._config.enable_checkpoint:
            self.export_saved(step)
            return
        staging = self._one_off(self._run / EXPORT_STAGING)
        staging.save(step, {"model": trainer.model.tensors()}, None)
        self.export_saved(step, staging.folder / f"step-{step}")
        self._world.on_first(lambda: shutil.rmtree(staging.folder))

    def export_saved(self, step: int, checkpoint: Path | None = None) -> None:
        run = self._run
        self._world.on_first(lambda: export_run(run, step=step, output=run, checkpoint=checkpoint))
