"""What a start says about the checkpoint that it goes on from."""

import logging
from typing import Any

from flame.checkpoint.start import Start
from flame.config.schema import JobConfig
from flame.engine.rates import Rates, warn_of_jump
from flame.engine.state import changed_settings, shareable_recipe
from flame.engine.trainer import Trainer
from flame.export.source import find_source

logger = logging.getLogger(__name__)


def announce(trainer: Trainer, start: Start | None) -> dict[str, Any]:
    """Log it, and return what starts.jsonl is to keep of it."""
    config, progress = trainer.config, trainer.progress
    about: dict[str, Any] = {"parameters": trainer.task.parameter_count()}
    if start is None:
        return about
    state = start.state or {}
    if not state:
        logger.info("Starting from the weights in %s.", start.path)
    else:
        _log_resume(trainer, start, state)
    if not start.own and trainer.world.rank == 0:
        parent = find_source(start.path, None)
        if state := parent.state:
            about |= {"parent": str(parent.run.resolve()), "parent_step": state["step"]}
            _log_data(config, start, state)
    # `log_notices` has spoken of a stage's first step.
    if state and not (start.own and progress.step == config.span.start):
        rates = Rates.of(config, progress.schedule_start)
        warn_of_jump(Rates.stored_in(state), state["step"], rates, progress.step)
    return about


def _log_resume(trainer: Trainer, start: Start, state: dict[str, Any]) -> None:
    logger.info("Resuming from %s.", start.path)
    if excluded := trainer.config.checkpoint.exclude_from_loading:
        logger.warning(
            "Starting afresh: %s. Leave out checkpoint.exclude_from_loading at the next start, or "
            "that starts afresh too.",
            ", ".join(excluded),
        )
    for change in changed_settings(state, trainer.config, trainer.task):
        logger.info("Changed: %s.", change)


def _log_data(config: JobConfig, start: Start, parent: dict[str, Any]) -> None:
    if start.state and "dataloader" not in config.checkpoint.exclude_from_loading:
        logger.info("The data goes on from where step %d left it.", parent["step"])
        return
    then, now = parent["config"]["training"], shareable_recipe(config)["training"]
    shared = [name for name in now["dataset"] if name in then["dataset"]]
    if not shared:
        logger.info("The data starts at its beginning.")
        return
    logger.warning(
        "The data starts again, %s what these weights were trained on: %s. For it to go on, set "
        "checkpoint.initial_load_model_weights_only to false, and exclude no dataloader.",
        "so it replays" if then["seed"] == now["seed"] else "in another order, with",
        ", ".join(shared),
    )
