"""Opening the data and the model of a run's other stages, before any of them trains.

A mistake in the last stage then shows at once, and not after days of training.
"""

import logging
from contextlib import closing
from functools import partial
from typing import Any

from flame.checkpoint.start import Start
from flame.config.layout import resolve_layout
from flame.config.schema import JobConfig
from flame.config.stages import naming
from flame.data.sources.held_out import held_out_sources, naming_validation_keys
from flame.data.stream.held_out import Portion
from flame.data.task_data import BatchStream
from flame.engine.build import build_task, check_capacity
from flame.engine.harness.suite import Suites
from flame.engine.passes import Sizes, log_passes, planned_sizes
from flame.engine.plan import RunPlan
from flame.engine.state import Resumed
from flame.engine.task import Task, changed_sizes
from flame.engine.world import World
from flame.errors import UserError
from flame.log import quietly

logger = logging.getLogger(__name__)

# A position in the data, as a checkpoint stores it.
Position = dict[str, Any]


def check_later_stages(
    plan: RunPlan, first: Task, start: Start | None, world: World, suites: Suites
) -> None:
    """Open the data and plan the model of each remaining stage, to raise its errors before step 1.

    All ranks call this together. `first` is the task of the stage that is about to train.
    """
    logger.info("Checking the later stages.")
    resumed = Resumed.of(start)
    position, sizes = resumed.data, list[Sizes]()
    for job in plan.left:
        with naming(plan.stage_of(job)):
            task = _prepared(plan, job, first, world)
            with quietly():
                scored = resumed.progress.validation_commits
                opening = partial(_open_data, job, task, position, scored, world.rank)
                position, own_sizes = world.together(opening)
                sizes.append(own_sizes)
                if job.validation.tasks:
                    world.on_first(partial(suites.windows, job, task.data))
                if task is not first:
                    if resumed.task is not None:
                        task.model.restore(resumed.task)
                    _check_model(job, first, task, world)
    log_passes(plan, sizes)


def stage_position(
    plan: RunPlan, job: JobConfig, first: Task, world: World, saved: Position | None
) -> Position:
    """Open a stage's data at `saved`, and return its position, with each source's identity."""
    task = _prepared(plan, job, first, world)
    with quietly():
        return world.from_first(partial(_position, job, task, saved))


def _prepared(plan: RunPlan, job: JobConfig, first: Task, world: World) -> Task:
    with quietly():
        task = first if job is plan.left[0] else world.together(partial(build_task, job))
    task.prepare(world)
    return task


def _open_data(
    job: JobConfig, task: Task, position: Position | None, scored: dict[str, Any], rank: int
) -> tuple[Position | None, Sizes]:
    """On rank 0, open a stage's data at `position`, and return its own, and its sources' sizes.

    `position` comes from the stage before, so that a change which a resume would refuse shows.
    """
    if rank:
        return None, {}
    for source in held_out_sources(job.training, job.validation):
        with naming_validation_keys():
            task.data.held_out(source.config, Portion(1, from_start=True), scored)
    with _stream(job, task, position) as stream:
        return stream.state(), planned_sizes(job, task.data)


def _position(job: JobConfig, task: Task, position: Position | None) -> Position:
    with _stream(job, task, position) as stream:
        return stream.state()


def _stream(job: JobConfig, task: Task, position: Position | None) -> closing[BatchStream]:
    rows = job.stage.global_rows
    return closing(task.data.open_stream(task.data.plan(rows, position), 0, rows))


def _check_model(job: JobConfig, first: Task, later: Task, world: World) -> None:
    before, after = (
        m.shape() | {"parameters": m.parameter_count()} for m in (first.model, later.model)
    )
    if changed := [f"{n} from {before[n]} to {after[n]}" for n in changed_sizes(before, after)]:
        raise UserError(
            f"It changes the model's {', '.join(changed)}, and the weights cannot change during a "
            "run. Set that outside the stages."
        )
    layout = resolve_layout(job.parallelism, world.size)
    world.together(partial(check_capacity, later, job, layout, world.device))
    mesh = world.mesh(layout)
    model_plan = later.model.plan(world, mesh, None)
    world.together(partial(later.model.build_parts, model_plan, mesh))
