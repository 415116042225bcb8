"""One start of a run, on one rank: resume, train, save, export."""

import gc
import logging
import shlex
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from flame.checkpoint.start import Start, key_for_new_run
from flame.config.loading import is_quickstart
from flame.config.schema import JobConfig
from flame.config.writing import public_toml
from flame.engine.announcing import announce
from flame.engine.build import build_task, build_trainer, share_tokenizer
from flame.engine.inputs import reads_model
from flame.engine.later_stages import check_later_stages
from flame.engine.preflight import log_notices, preflight, with_first_tokenizer
from flame.engine.saving import Saver
from flame.engine.spans import count_epoch, in_steps, jobs_after, plan_run, steps_done
from flame.engine.state import (
    changed_settings,
    require_same_optimizer,
    require_same_shape,
    shareable_recipe,
)
from flame.engine.task import StoppedEarly, Task
from flame.engine.trainer import Trainer
from flame.engine.validation import Validator
from flame.engine.world import World
from flame.errors import EXIT_STOPPED, Diverged, FlameError, UserError
from flame.export.assets import store_assets
from flame.export.lineage import inherit_base, keep_special_stops, record_base
from flame.export.restore import restore_run_files
from flame.export.run import latest_step
from flame.export.sample import sample_text
from flame.files import write_text_atomically
from flame.metrics.peers import Peers
from flame.metrics.recorder import Recorder
from flame.profiling.steps import Profiler
from flame.run_folder import DIVERGED_FILE, JOB_FILE, hand_over, move_foreign_aside
from flame.task_definition import definition_of

logger = logging.getLogger(__name__)

SAMPLE_PROMPT = "def read("
# In place of an exit status.
NEXT_STAGE = -1


def run_job(
    config: JobConfig, stop: Callable[[], bool], is_stopping: Callable[[], bool] = lambda: False
) -> int:
    """Returns the exit status. A FlameError is raised on all ranks alike.

    `stop` is asked once a step, and `is_stopping` while the task prepares.
    """
    world = World(config.comm, is_stopping)
    config = _with_first_ranks_start(config, world)
    world.together(lambda: preflight(config, world.size))
    config = world.together(lambda: with_first_tokenizer(config))
    if config.job.description:
        logger.info("Job: %s", config.job.description)
    share_tokenizer(config, world)
    saver = Saver(config.checkpoint, Path(config.job.dump_folder), world)
    with saver.holding_the_store():
        start = saver.checkpointer.find_start()
        state = start.state if start else None
        jobs = plan_run(config, world.size, state, partial(_count_epoch, world))
        log_notices(config, world.size, jobs)
        run = _Run(in_steps(config, jobs), world, saver, stop)
        job, *later = jobs_after(steps_done(state, config), jobs)
        status = run.stage(job, start, later)
        # These described the checkpoint that the user resumed from.
        once: Any = {"load_step": -1, "exclude_from_loading": ()}
        jobs = [job.with_section(replace(job.checkpoint, **once)) for job in jobs]
        while status == NEXT_STAGE:
            _release_memory()
            saver.begin_stage(jobs[-1])
            start = saver.checkpointer.find_start()  # An earlier one, if the last is damaged.
            status = run.stage(jobs_after(start.step if start else 0, jobs)[0], start, None)
        return status


def _count_epoch(world: World, job: JobConfig) -> int:
    return world.from_first(lambda: count_epoch(job))


def _release_memory() -> None:
    """The last stage's model is full of cycles, and its graphs were compiled for its shapes."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


@dataclass(frozen=True)
class _Run:
    # With all its stages.
    recipe: JobConfig
    world: World
    saver: Saver
    stop: Callable[[], bool]

    def stage(self, config: JobConfig, start: Start | None, later: list[JobConfig] | None) -> int:
        """Resume and train. `later` are the stages to check: None if an earlier stage has."""
        world, saver = self.world, self.saver
        task = world.together(lambda: build_task(config))
        saver.begin_stage(config)
        if start is not None:
            require_same_shape(start, task)
            if _is_over(config, start, task, saver, world):
                return 0
            require_same_optimizer(start, config)
        if config.span.name:
            logger.info(
                "Stage %d of %d: %s.", config.span_index + 1, len(config.spans), config.span.name
            )
        try:
            if later:
                check_later_stages(self.recipe, [config, *later], task, start, world)
            source = (saver.checkpointer, start) if start else None
            trainer = build_trainer(config, world, task, source)
        except StoppedEarly as kept:
            logger.info("Stopped before training. %s Run the same command to go on.", kept)
            return EXIT_STOPPED
        with closing(trainer.dataloader):
            validator = Validator(trainer)
            is_start = later is not None
            about = world.together(lambda: announce(trainer, start) if is_start else None)
            # Only now, so that a start that is refused leaves the folder as it was.
            world.on_first(lambda: _take_folder(self.recipe, start, task))
            if config.checkpoint.create_seed_checkpoint:
                saver.save_seed(trainer)
                return 0
            try:
                _train(trainer, validator, saver, self.stop, about)
            except FlameError as error:
                if isinstance(error, Diverged) and world.rank == 0:
                    Path(config.job.dump_folder, DIVERGED_FILE).write_text(f"{error}\n", "utf-8")
                saver.checkpointer.close()  # Lets a background save land.
                raise
        step = trainer.progress.step
        has_next = config.span.end == step < min(config.training.steps, _stop_at(config))
        if has_next and not any(world.share(self.stop())):
            return NEXT_STAGE
        return _finish(trainer, saver)


def _with_first_ranks_start(config: JobConfig, world: World) -> JobConfig:
    """Only rank 0 knows whether this is a restart, to which these keys no longer apply."""
    first = world.from_first(lambda: config.checkpoint)
    step, excluded = first.load_step, first.exclude_from_loading
    return config.with_section(
        replace(config.checkpoint, load_step=step, exclude_from_loading=excluded)
    )


def _stop_at(config: JobConfig) -> int:
    return config.training.stop_at_step or config.training.steps


def _last_step(config: JobConfig) -> int:
    return min(config.span.end, _stop_at(config))


def _is_over(config: JobConfig, start: Start, task: Task, saver: Saver, world: World) -> bool:
    """Whether the checkpoint leaves this start nothing to train."""
    run, steps = Path(config.job.dump_folder), config.training.steps
    if config.checkpoint.create_seed_checkpoint and start.own:
        raise UserError(
            f"checkpoint.create_seed_checkpoint is on, but {start.path} exists already. "
            f"Switch it off to train, or use another {key_for_new_run(start.path)}."
        )
    restarts_count = "train_state" in config.checkpoint.exclude_from_loading
    if start.state is None or restarts_count or start.step < _last_step(config):
        return False
    if start.step > steps or not start.own:
        raise UserError(
            f"{start.path} is at step {start.step}, which leaves nothing to train up to step "
            f"{_last_step(config)}. Raise training.steps, or start from an earlier checkpoint."
        )
    if start.step < steps:
        logger.info("The run is at step %d already, so training.stop_at_step ends it.", start.step)
        return True
    world.on_first(lambda: _hand_over(config, start))
    if (reached := world.from_first(lambda: latest_step(run, saver.checkpointer.folder))) > steps:
        logger.warning(
            "The run in %s has gone on to step %d, so there is nothing to train, and nothing is "
            "changed. For the model of step %d: flame export --path %s --step %d",
            *(run, reached, steps, shlex.quote(str(run)), steps),
        )
        return True
    world.on_first(lambda: _restore(run, start))
    saver.complete_export(steps)
    logger.info(
        "The run in %s is finished, at step %d. To start another, add --%s and a new folder. To "
        "train this one further, %s.",
        *(run, steps, key_for_new_run(start.path)),
        "add a stage" if config.span.name else "raise --training.steps",
    )
    for change in changed_settings(start.state, config, task):
        logger.warning("No effect on a finished run: %s.", change)
    return True


def _take_folder(config: JobConfig, start: Start | None, task: Task) -> None:
    run, model = Path(config.job.dump_folder), config.model

    def write_assets(folder: Path) -> None:
        task.store_assets(folder)
        if not (start and inherit_base(folder, start.path)):
            record_base(folder, definition_of(config.job.task).base_models(config))
        if model.tokenizer_path != model.pretrained:
            keep_special_stops(folder)

    with _writing(run):
        move_foreign_aside(run)
        (run / DIVERGED_FILE).unlink(missing_ok=True)
        _hand_over(config, start)
        if start and start.own:
            _restore(run, start)
        # The run folder is also the model that people upload.
        write_text_atomically(run / JOB_FILE, public_toml(config))
        store_assets(run, write_assets)


def _hand_over(config: JobConfig, start: Start | None) -> None:
    run = Path(config.job.dump_folder)
    resumed = start.state.get("run_id", "") if start and start.own and start.state else None
    with _writing(run):
        run.mkdir(parents=True, exist_ok=True)
        hand_over(run, resumed, config.metrics.save_tb_folder, partial(reads_model, config))


def _restore(run: Path, start: Start) -> None:
    with _writing(run):
        restore_run_files(start.path, run)


@contextmanager
def _writing(run: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FlameError(f"Could not write to {run}: {error}") from error


def _train(
    trainer: Trainer,
    validator: Validator,
    saver: Saver,
    stop: Callable[[], bool],
    about_start: dict[str, Any] | None,
) -> None:
    config, world, last = trainer.config, trainer.world, _last_step(trainer.config)
    recorder = Recorder(
        config.metrics,
        Path(config.job.dump_folder),
        first_step=trainer.progress.step + 1,
        last_step=config.training.steps,
        device=world.device,
        peers=Peers(world.rank, world.share(socket.gethostname()), world.gather),
        recipe=shareable_recipe(config),
        spans=config.spans,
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
            for report in reports:
                recorder.record(report, final=report.step == last)
                if validator.is_due(report.step):
                    recorder.record_validation(validator.run())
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
    saver.checkpointer.close()


def _finish(trainer: Trainer, saver: Saver) -> int:
    config, step = trainer.config, trainer.progress.step
    run = Path(config.job.dump_folder)
    if step < _last_step(config) and not config.checkpoint.enable_checkpoint:
        raise FlameError(f"Stopped at step {step}. Checkpoints are off, so nothing was saved.")
    if step < config.training.steps:
        is_planned = step == config.training.stop_at_step
        once = {
            "training.stop_at_step": is_planned,
            "checkpoint.load_step": config.checkpoint.load_step >= 0,
            "checkpoint.exclude_from_loading": config.checkpoint.exclude_from_loading,
        }
        keys = " and ".join(key for key, is_set in once.items() if is_set)
        advice = f"without {keys} " if keys else ""
        logger.info("Stopped at step %d. Run the same command %sto go on.", step, advice)
        return 0 if is_planned else EXIT_STOPPED
    saver.export(trainer)
    is_text = "language_model" in definition_of(config.job.task).features
    if is_quickstart(config) and is_text and not config.span.name and trainer.world.rank == 0:
        disable_progress_bar()
        prompt = SAMPLE_PROMPT if config.training.dataset == ("builtin",) else ""
        logger.info("A sample from the exported model:\n%s", sample_text(run, prompt))
    logger.info("Done. The Hugging Face export is in %s.", run)
    return 0
