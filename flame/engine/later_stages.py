"""The checks of later stages that need the model or the data, made before any training."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from flame.checkpoint.start import Start
from flame.config.layout import resolve_layout
from flame.config.schema import JobConfig
from flame.config.stages import naming
from flame.data.sources.held_out import held_out_sources, naming_validation_keys
from flame.engine.build import build_task
from flame.engine.spans import stage_of
from flame.engine.state import Resumed
from flame.engine.task import Task
from flame.engine.world import World
from flame.errors import UserError

logger = logging.getLogger(__name__)

Position = dict[str, Any] | None


def check_later_stages(
    recipe: JobConfig, jobs: list[JobConfig], first: Task, start: Start | None, world: World
) -> None:
    """Collective. `jobs` begin with the stage that is about to train, whose task is `first`."""
    logger.info("Checking the later stages.")
    position = Resumed.of(start, recipe.checkpoint).data
    for job in jobs:
        with naming(stage_of(job, recipe)):
            with _quietly():
                task = first if job is jobs[0] else world.together(partial(build_task, job))
            task.prepare(world)
            with _quietly():
                position = world.patiently(partial(_open_data, job, task, position, world.rank))
                if task is not first:
                    _check_model(job, first, task, world)


def _open_data(job: JobConfig, task: Task, position: Position, rank: int) -> Position:
    """Each stage opens at the last one's position, so that it meets what a resume would refuse."""
    if rank:
        return None
    for source in held_out_sources(job.training, job.validation):
        with naming_validation_keys():
            task.held_out(source.config, 1)
    rows = job.span.global_rows
    with closing(task.open_stream(rows, 0, rows, position)) as stream:
        return stream.state()


def _check_model(job: JobConfig, first: Task, later: Task, world: World) -> None:
    before, after = (t.shape() | {"parameters": t.parameter_count()} for t in (first, later))
    if changed := [f"{n} from {before[n]} to {after[n]}" for n in before if before[n] != after[n]]:
        raise UserError(
            f"It changes the model's {', '.join(changed)}, and the weights cannot change during a "
            "run. Set that outside the stages."
        )
    mesh = world.mesh(resolve_layout(job.parallelism, world.size))
    later.prove(world, mesh)
    world.together(partial(later.assemble, mesh))


@contextmanager
def _quietly() -> Iterator[None]:
    """Each stage says the same again when it begins."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
