"""One start of a run, as each rank goes through it. The file reads from top to bottom.

run_job       plan the run, check the recipe, and train one stage after another
first_stage   hold the checkpoint to the rules for resumes, and check the later stages
train_stage   build the trainer, and take over the run folder
_train        after each step: record, validate, save
_finish       export, or say how to go on
"""

import gc
import logging
import shlex
import socket
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from transformers.utils.logging import disable_progress_bar

from flame.checkpoint.history import History
from flame.checkpoint.start import Start, key_for_new_run
from flame.config.loading import is_quickstart
from flame.config.schema import JobConfig
from flame.config.writing import shareable_recipe
from flame.engine.build import build_task, build_trainer, share_tokenizer
from flame.engine.divergence import require_finite_scores
from flame.engine.hardware import check_ranks
from flame.engine.harness.suite import Suites
from flame.engine.held_out import check_no_overlap
from flame.engine.later_stages import check_later_stages
from flame.engine.own_folder import claim_folder, restore_folder, take_folder, write_recipe
from flame.engine.passes import log_passes, planned_sizes
from flame.engine.plan import RunPlan, count_epoch, last_step, plan_run
from flame.engine.preflight import check_plan, log_notices
from flame.engine.resume.before_launch import check_before_launch, continued_history
from flame.engine.resume.before_loading import (
    HOW_TO_GO_ON,
    check_before_loading,
    require_optimizer_state,
    with_parents_data,
)
from flame.engine.resume.changes import announce, changed_settings
from flame.engine.resume.teacher import checked_teacher
from flame.engine.rollback import roll_back
from flame.engine.saving import Saver
from flame.engine.state import HistoryWriter
from flame.engine.task import StoppedEarly, Task
from flame.engine.task_definition import definition_of
from flame.engine.trainer import Trainer
from flame.engine.validation import Validator
from flame.engine.world import World
from flame.errors import EXIT_STOPPED, Diverged, FlameError
from flame.export.loading import sample_text
from flame.export.run import latest_step
from flame.metrics.events import read_events, record_event, recording_events
from flame.metrics.recorder import Recorder
from flame.metrics.slow_ranks import Peers
from flame.profiling.steps import Profiler

logger = logging.getLogger(__name__)

SAMPLE_PROMPT = "def read("
# What a stage returns in place of an exit status, if the next or an earlier one is to follow.
NEXT_STAGE, ROLLED_BACK = -1, -2


def run_job(
    config: JobConfig, stop: Callable[[], bool], is_stopping: Callable[[], bool] = lambda: False
) -> int:
    """Train a job from wherever its run has got to, and return the exit status.

    `stop` is asked once a step whether to save and end, and `is_stopping` while the task prepares.
    A FlameError is raised on all ranks alike.
    """
    world = World(config.comm, is_stopping)
    saver = Saver(config.checkpoint, Path(config.job.dump_folder), world)

    def count_once(job: JobConfig) -> int:
        return world.from_first(lambda: count_epoch(job))

    def make_plan() -> RunPlan:
        find = saver.checkpointer.find_start
        plan = plan_run(config, world.size, find, count_once, world.from_first)
        world.on_first(lambda: check_before_launch(plan))
        return plan

    with recording_events(config.job, world.rank == 0), saver.holding_the_store():
        plan = make_plan()
        world.together(lambda: check_plan(plan))
        world.on_first(lambda: check_no_overlap(plan))
        if config.job.description:
            logger.info("Job: %s", config.job.description)
        share_tokenizer(plan.config, world)
        log_notices(plan)
        check_ranks(world, plan.start.step if plan.start else 0)
        run = _Run(plan, world, saver, stop)
        try:
            status = run.first_stage()
            while status in (NEXT_STAGE, ROLLED_BACK):
                # The last model is full of cycles, and its graphs were compiled for its shapes.
                torch.compiler.reset()
                gc.collect()
                torch.cuda.empty_cache()
                if status == NEXT_STAGE:
                    status = run.next_stage()
                else:
                    saver.begin_stage(plan.jobs[0])
                    run = replace(run, plan=make_plan())
                    status = run.first_stage()
        except StoppedEarly as kept:
            text = f"Stopped before training. {kept} Run the same command to go on."
            _end("stop", plan.done, text)
            return EXIT_STOPPED
        return status


@dataclass(frozen=True)
class _Run:
    """What the stages of one start share. Each stage has a task and a trainer of its own."""

    plan: RunPlan
    world: World
    saver: Saver
    stop: Callable[[], bool]
    # Only rank 0 fills it.
    suites: Suites = field(default_factory=Suites)

    def first_stage(self) -> int:
        """Make the checks that need the task, and train what is left of the current stage."""
        plan, world, start, job = self.plan, self.world, self.plan.start, self.plan.left[0]
        history = world.from_first(lambda: continued_history(plan))
        task = world.together(lambda: build_task(job))
        self.saver.begin_stage(job)
        check_before_loading(plan, task, world)
        if plan.has_nothing_to_train:
            return _finish_without_training(plan, task, self.saver, world)
        if start and start.parents_data:
            start = with_parents_data(plan, start, task, world)
            origin = replace(history.origin, continues_data=start.continues_data)
            history = replace(history, origin=origin)
        world.on_first(lambda: self.suites.load(plan))
        if plan.left[1:]:
            check_later_stages(plan, task, start, world, self.suites)
        return self.train_stage(job, task, start, history, is_first=True)

    def next_stage(self) -> int:
        """Resume from the last stage's checkpoint, or from an earlier one if that is damaged."""
        last = self.plan.jobs[-1]
        latest = replace(last.checkpoint, load_step=-1, exclude_from_loading=())
        self.saver.begin_stage(last.with_section(latest))
        start = self.saver.checkpointer.find_start()
        assert start is not None
        job = self.plan.after(start.step)[0]
        require_optimizer_state(start, job)
        task = self.world.together(lambda: build_task(job))
        self.saver.begin_stage(job)
        return self.train_stage(job, task, start, History.of(start.state), is_first=False)

    def train_stage(
        self, job: JobConfig, task: Task, start: Start | None, history: History, is_first: bool
    ) -> int:
        """Train one stage from `start`, and return an exit status, NEXT_STAGE or ROLLED_BACK."""
        world, saver, recipe = self.world, self.saver, self.plan.recipe
        if name := job.stage.name:
            logger.info("Stage %d of %d: %s.", job.stage_index + 1, len(self.plan.jobs), name)
        trainer = build_trainer(job, world, task, (saver.checkpointer, start) if start else None)
        with closing(trainer.dataloader):
            if is_first and not self.plan.left[1:]:  # Otherwise check_later_stages has said it.
                world.on_first(lambda: log_passes(self.plan, [planned_sizes(job, task.data)]))
            validator = Validator(
                trainer, self.suites, has_base=bool(start or history.origin.names)
            )
            teacher = world.from_first(lambda: checked_teacher(job, history))
            about = world.together(lambda: announce(trainer, start) if is_first else None)
            # Only now, so that a start that is refused leaves the folder as it was.
            world.on_first(lambda: take_folder(self.plan, history.origin, start, task))
            if job.checkpoint.create_seed_checkpoint:
                saver.save_seed(trainer)
                return 0
            if about is not None and world.rank == 0:
                saver.announce(trainer, self.plan.jobs)
            afresh = start.excluded if start and start.state else ()
            saver.history = HistoryWriter(history, job, self.plan.jobs, afresh, teacher)
            if job.training.max_rollbacks:
                trainer.detector.be_strict(history.rollbacks[-1].step if history.rollbacks else 0)
            first = trainer.progress.step
            try:
                _train(trainer, validator, saver, self.stop, about)
            except FlameError as error:
                saver.checkpointer.close()  # Lets a background save land.
                if not isinstance(error, Diverged):
                    raise
                world.on_first(partial(roll_back, self.plan, job, error, trainer.detector, saver))
                return ROLLED_BACK
        step, stop_at = trainer.progress.step, job.training.stop_at_step
        if step == stop_at:  # job.toml is to go on from here.
            recipe = recipe.with_section(replace(recipe.training, stop_at_step=None))
        if step == stop_at or (afresh and step > first):
            world.on_first(lambda: write_recipe(recipe, history.origin))
        has_next = job.stage.end == step < job.training.steps and step != stop_at
        if has_next and not any(world.share(self.stop())):
            return NEXT_STAGE
        return _finish(trainer, saver)


def _train(
    trainer: Trainer,
    validator: Validator,
    saver: Saver,
    stop: Callable[[], bool],
    about_start: dict[str, Any] | None,
) -> None:
    """Take the stage's steps. The last is saved, also after a stop or a fault in the data."""
    config, world, last = trainer.config, trainer.world, last_step(trainer.config)
    recorder = Recorder(
        config.metrics,
        Path(config.job.dump_folder),
        first_step=trainer.progress.step + 1,
        last_step=config.training.steps,
        device=world.device,
        peers=Peers(world.rank, world.share(socket.gethostname()), world.gather),
        recipe=shareable_recipe(config),
        stages=config.planned_stages,
        about_start=about_start,
    )

    def save() -> None:
        recorder.flush()
        saver.save(trainer)

    unsaved = False
    steps = trainer.steps(last, lambda: stop() or saver.failed())
    profiler = Profiler(config.profiling, Path(config.job.dump_folder), world.device, world.rank)
    reports = profiler.watch(steps, trainer.progress.step + 1, last)
    with closing(recorder), closing(steps), closing(reports):
        try:
            if validator.is_due_at_start:
                # No checkpoint has these weights, so they cannot be the best step.
                recorder.record_validation(validator.run_at_step_0())
            for report in reports:
                if report.step == last or any(x.is_due(report.step) for x in (recorder, validator)):
                    report = trainer.settled(report)
                recorder.record(report, final=report.step == last)
                if validator.is_due(report.step):
                    recorder.record_validation(scores := validator.run())
                    require_finite_scores(scores)
                    saver.history.note_validation(scores)
                unsaved = not saver.is_due(report.step)
                if not unsaved:
                    save()
        except FlameError as error:
            if not (
                trainer.dataloader.has_failed and unsaved and config.checkpoint.enable_checkpoint
            ):
                raise
            save()
            saver.checkpointer.close()
            raise type(error)(f"{error} Step {trainer.progress.step} has been saved.") from error
        if unsaved:
            save()
    saver.end_stage()


def _finish(trainer: Trainer, saver: Saver) -> int:
    """Export a run that has reached its end, or say how to go on. Returns the exit status."""
    config, step = trainer.config, trainer.progress.step
    run = Path(config.job.dump_folder)
    if step < last_step(config) and not config.checkpoint.enable_checkpoint:
        raise FlameError(f"Stopped at step {step}. Checkpoints are off, so nothing was saved.")
    if step < config.training.steps:
        is_planned = step == config.training.stop_at_step
        advice = "without training.stop_at_step " if is_planned else ""
        _end("stop", step, f"Stopped at step {step}. Run the same command {advice}to go on.")
        return 0 if is_planned else EXIT_STOPPED
    saver.export(trainer)
    is_text = "language_model" in definition_of(config.job.task).features
    if is_quickstart(config) and is_text and not config.stage.name and trainer.world.rank == 0:
        disable_progress_bar()
        prompt = SAMPLE_PROMPT if config.training.dataset == ("builtin",) else ""
        logger.info("A sample from the exported model:\n%s", sample_text(run, prompt))
    _end("finish", step, f"Done. The Hugging Face export is in {run}.")
    return 0


def _end(event: Literal["stop", "finish"], step: int, text: str) -> None:
    logger.info("%s", text)
    record_event(event, step, text)


def _finish_without_training(plan: RunPlan, task: Task, saver: Saver, world: World) -> int:
    """Say why no step is left, and complete a finished run's folder and export."""
    start, config = plan.start, plan.left[0]
    run, steps = Path(config.job.dump_folder), config.training.steps
    assert start is not None
    if start.step < steps:
        message = "The run is at step %d already, so training.stop_at_step ends it. %s"
        logger.info(message, start.step, HOW_TO_GO_ON)
        return 0
    world.on_first(lambda: claim_folder(config, start))
    if (reached := world.from_first(lambda: latest_step(run, saver.checkpointer.folder))) > steps:
        logger.warning(
            "The run in %s has gone on to step %d, so there is nothing to train, and nothing is "
            "changed. For the model of step %d: flame export --path %s --step %d",
            *(run, reached, steps, shlex.quote(str(run)), steps),
        )
        return 0
    world.on_first(lambda: restore_folder(run, start))
    saver.complete_export(steps)
    if [event.event for event in read_events(run)[-1:]] != ["finish"]:  # It was killed before.
        record_event("finish", steps, f"Done. The Hugging Face export is in {run}.")
    logger.info(
        "The run in %s is finished, at step %d. To start another, add --%s and a new folder. To "
        "train this one further, %s.",
        *(run, steps, key_for_new_run(start.path)),
        "add a stage" if config.stage.name else "raise --training.steps",
    )
    for change in changed_settings(plan.state, config, task):
        logger.warning("No effect on a finished run: %s.", change)
    return 0
