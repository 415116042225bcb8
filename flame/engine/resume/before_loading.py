"""The rules for resumes that need the task's model or data. They run before weights are loaded."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial

from flame.checkpoint.history import mix_fingerprints
from flame.checkpoint.manifest import read_state
from flame.checkpoint.start import Start, key_for_new_run
from flame.config.schema import JobConfig
from flame.config.stages import naming
from flame.data.sources.spec import source_specs
from flame.engine.later_stages import stage_position
from flame.engine.plan import RunPlan, last_step
from flame.engine.resume.before_launch import edit_error, moved_sources
from flame.engine.resume.branching import (
    require_parents_model,
    require_same_tokens,
    shares_a_source,
)
from flame.engine.resume.changes import changed_model, differences
from flame.engine.task import Task, changed_sizes
from flame.engine.world import World
from flame.errors import FlameError, UserError

logger = logging.getLogger(__name__)

HOW_TO_GO_ON = "To go on, raise training.stop_at_step, or unset it with --training.stop_at_step="


def check_before_loading(plan: RunPlan, task: Task, world: World) -> None:
    """Refuse a checkpoint that the next stage, whose task this is, cannot go on from.

    All ranks call this together.
    """
    start, job = plan.start, plan.left[0]
    if start is None:
        return
    require_same_shape(start, task)
    world.on_first(partial(_require_same_mtp, start, job))
    _require_same_sources(plan, task, world)
    _require_room_for_seed(start, job)
    if plan.has_nothing_to_train:
        _require_own_end(plan, start, task)
        return
    require_optimizer_state(start, job)
    _require_own_step_count(start)
    if not start.is_resume:
        world.on_first(partial(require_parents_model, start, job, task))


def require_same_shape(start: Start, task: Task) -> None:
    """Refuse another architecture. Tensor sizes alone would let 4 heads of 16 pass for 2 of 32."""
    if not start.state:
        return
    require_same_tokens(start, start.state, task)
    before, now = start.state["shape"], task.model.shape()
    if changes := differences(before, {name: now[name] for name in changed_sizes(before, now)}):
        raise UserError(
            f"{start.path} holds a model of another shape ({'; '.join(changes)}). Use the model "
            "config and tokenizer that it was trained with, or another job.dump_folder."
        )


def _require_same_mtp(start: Start, job: JobConfig) -> None:
    """Refuse to drop or add layers for multi-token prediction within a run. A branch may."""
    state = start.state
    with suppress(FlameError):  # Weights alone can be taken even if their state is unreadable.
        state = state or read_state(start.path)
    before = state["config"].get("mtp", {}).get("layers", 0) if state else None
    if start.is_resume and before not in (None, job.mtp.layers):
        raise UserError(
            f"{start.path} was trained with mtp.layers {before}, and it is {job.mtp.layers} now. "
            "Change it back, or branch: use a new job.dump_folder, with "
            f"checkpoint.initial_load_path {start.path}."
        )
    if before and before > job.mtp.layers:
        message = "%s was trained with mtp.layers %d. This run has %d, and drops the others."
        logger.warning(message, start.path, before, job.mtp.layers)


def require_optimizer_state(start: Start, config: JobConfig) -> None:
    """Refuse a checkpoint without this optimizer's state. Adam and AdamW share theirs."""
    if start.state is None or "optimizer" in start.excluded:
        return
    before, now = start.state["config"]["optimizer"]["name"], config.optimizer.name
    if before != now and {before, now} != {"Adam", "AdamW"}:
        raise UserError(
            f"{start.path} holds the state of {before}, but optimizer.name is {now}. Change it "
            f"back with --optimizer.name {before}, or add --checkpoint.exclude_from_loading "
            "optimizer to start a fresh one."
        )
    if not start.has_optimizer:
        raise UserError(
            f"{start.path} holds no optimizer state, so the run cannot go on exactly. Add "
            "--checkpoint.exclude_from_loading optimizer to go on with a fresh optimizer, or "
            "choose an earlier step with checkpoint.load_step."
        )


def _require_own_step_count(start: Start) -> None:
    if start.is_resume and "train_state" in start.excluded:
        raise UserError(
            "checkpoint.exclude_from_loading train_state counts steps from 0 again, over "
            f"this run's own. Use a new job.dump_folder, with checkpoint.initial_load_path "
            f"{start.path} and checkpoint.initial_load_model_weights_only false."
        )


def _require_room_for_seed(start: Start, job: JobConfig) -> None:
    if job.checkpoint.create_seed_checkpoint and start.own:
        raise UserError(
            f"checkpoint.create_seed_checkpoint is on, but {start.path} exists already. "
            f"Switch it off to train, or use another {key_for_new_run(start.path)}."
        )


def _require_own_end(plan: RunPlan, start: Start, task: Task) -> None:
    """Refuse a start with no step left, unless this run has ended here with the same model."""
    job = plan.left[0]
    if start.step > job.training.steps or not start.own:
        raise UserError(
            f"{start.path} is at step {start.step}, which leaves nothing to train up to step "
            f"{last_step(job)}. {_how_to_lengthen(job, start)}"
        )
    if start.step == job.training.steps and (changes := changed_model(plan.state, task)):
        raise edit_error(plan, job, changes)


def _how_to_lengthen(job: JobConfig, start: Start) -> str:
    if start.step < job.training.steps:
        return HOW_TO_GO_ON
    if not job.stage.name:
        return "Raise training.steps, or start from an earlier checkpoint."
    return (
        "The stages' lengths include the steps that are done. Put a stage for those before the "
        f'others:\n[[stages]]\nname = "to-{start.step}"\nsteps = {start.step}'
    )


def _require_same_sources(plan: RunPlan, first: Task, world: World) -> None:
    """Refuse a trained stage whose data has a new path, unless the content is the same."""
    for job in moved_sources(plan):
        with naming(plan.stage_of(job)):
            opened = stage_position(plan, job, first, world, plan.state["data"])
            then = plan.history.at(min(job.stage.end, plan.done))
            names = [spec.name for spec in source_specs(job.training)]
            if not set(mix_fingerprints(opened, names)) <= set(then.sources):
                was = ", ".join(then.settings["training.dataset"])
                change = f"training.dataset was {was}, and {', '.join(names)} has other content"
                raise edit_error(plan, job, [change])


def with_parents_data(plan: RunPlan, start: Start, first: Task, world: World) -> Start:
    """Return a branch's `start`, set to continue its parent's data if they share a source.

    All ranks call this together. `first` is the task of the stage that is about to train.
    """
    for job in plan.left:
        with naming(plan.stage_of(job)):
            own = stage_position(plan, job, first, world, None)
        if shares_a_source(start, own):
            return replace(start, continues_data=True)
    return start
