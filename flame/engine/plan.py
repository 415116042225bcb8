"""The plan of a run: its starting checkpoint, and each stage's steps and settings.

Training, dry runs, `flame plan`, `submit`, `sweep` and `data show` all read this one plan. Making
it needs no torch, and writes nothing.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from flame.checkpoint.history import History, Rollback, Settings, edited_keys, recorded
from flame.checkpoint.rollbacks import UnsavedRollbacks
from flame.checkpoint.start import IsEdited, Start, choose_start
from flame.checkpoint.store import locate
from flame.config.aliases import LENGTH_KEYS
from flame.config.consistency import check_consistency
from flame.config.schema import JobConfig, Stage
from flame.config.skips import Skips
from flame.config.stages import naming, stage_configs
from flame.config.writing import by_dotted_key, shareable_recipe
from flame.engine.flops import Cost, token_flops
from flame.engine.lengths import Count, plan_stages
from flame.engine.task_definition import definition_of
from flame.errors import UserError

# Gives the checkpoint to start from, or None.
Find = Callable[[IsEdited], Start | None]


@dataclass(frozen=True)
class RunPlan:
    """A recipe, resolved against its run's checkpoint and the number of ranks."""

    # The recipe as the user gave it, with the batches that the run has skipped.
    config: JobConfig
    world_size: int
    # None for a run that begins with new or pretrained weights.
    start: Start | None
    # A whole job config for each stage, trained or not. A run without stages has one.
    jobs: tuple[JobConfig, ...]
    # Set if the run has just gone back by itself, so that `start` does not tell what it skips.
    unsaved: UnsavedRollbacks | None = None

    @property
    def state(self) -> dict[str, Any]:
        """The checkpoint's state.json. Empty if the run starts from bare weights, or from none."""
        return (self.start.state if self.start else None) or {}

    @property
    def done(self) -> int:
        """The number of steps that have been trained already."""
        return self.start.steps_done if self.start else 0

    @property
    def schedule_start(self) -> int:
        """The step after which the schedule was last begun again, by exclude_from_loading."""
        if not (self.start and self.done):
            return 0
        return self.done if "lr_scheduler" in self.start.excluded else self.state["schedule_start"]

    @property
    def history(self) -> History:
        """The history of the steps that are done."""
        return History.of(self.state if self.done else None)

    @property
    def rollbacks(self) -> tuple[Rollback, ...]:
        """The times that this run has gone back by itself. A branch begins with none."""
        if self.unsaved:
            return self.unsaved.rollbacks
        return self.history.rollbacks if self.start and self.start.own else ()

    @property
    def digest(self) -> str:
        """A hash of each stage's steps, and of the settings that decide what they learn."""
        stages = [(job.stage.end, settings_of(job)) for job in self.jobs]
        return xxhash.xxh3_64_hexdigest(json.dumps(stages, sort_keys=True).encode())

    @property
    def left(self) -> tuple[JobConfig, ...]:
        """The stages that have steps to train, or the last one if none has."""
        return self.after(self.done)

    @property
    def has_nothing_to_train(self) -> bool:
        """Whether the checkpoint has reached the run's end, or training.stop_at_step."""
        return bool(self.state) and self.done >= last_step(self.left[0])

    @property
    def recipe(self) -> JobConfig:
        """The recipe with every length in steps, as it is written to the run's job.toml."""
        return in_steps(self.config, self.jobs)

    def after(self, step: int) -> tuple[JobConfig, ...]:
        """The stages that have steps after `step`, or the last one if none has."""
        return tuple(job for job in self.jobs if job.stage.end > step) or self.jobs[-1:]

    def stage_of(self, job: JobConfig) -> Stage | None:
        """The `[[stages]]` table that one of `jobs` comes from, for error messages."""
        return self.config.stages[job.stage_index] if self.config.stages else None


def count_epoch(config: JobConfig) -> int:
    """The tokens in one pass over a job's data. This may have to read all of it."""
    definition = definition_of(config.job.task)
    definition.check(config)
    return definition.build_data(config).epoch_tokens()


def plan_run(
    config: JobConfig,
    world_size: int,
    find: Find | None = None,
    count: Count | None = count_epoch,
    once: Callable[[Callable[[], Any]], Any] = lambda work: work(),
    cost: Cost | None = token_flops,
) -> RunPlan:
    """Resolve a recipe against its run's latest checkpoint. Nothing is written.

    By default `find` reads no checksums. Without `count`, which reads the data, a length in epochs
    that no checkpoint has counted stands as one step, and so does one in FLOPs without `cost`.
    Among ranks, `once` has one of them read for all.
    """
    if config.idle:
        raise UserError("\n".join(config.idle))
    for stage, job in zip(config.stages or [None], stage_configs(config), strict=True):
        with naming(stage):
            check_consistency(job)
    folder = locate(config.checkpoint.folder, Path(config.job.dump_folder))
    find = find or partial(choose_start, config.checkpoint, folder)
    start = find(partial(_is_edited, config, world_size))
    config = _with_first_tokenizer(config, start)
    cost_once = (lambda job: once(partial(cost, job))) if cost else None
    jobs = plan_stages(config, world_size, start, count, cost_once)
    plan = RunPlan(config, world_size, start, jobs)
    unsaved = once(partial(UnsavedRollbacks.read, folder)) if find is not from_scratch else None
    if unsaved and unsaved.recipe == plan.digest and plan.done <= unsaved.rollbacks[-1].back_to:
        plan = replace(plan, unsaved=unsaved)
    return _with_skips(plan, [*plan.history.skipped, *(each.batches for each in plan.rollbacks)])


def _with_skips(plan: RunPlan, ranges: Sequence[str]) -> RunPlan:
    """Return `plan` with more ranges in training.skip_batches."""
    if not ranges:
        return plan
    skips = Skips.of([*plan.config.training.skip_batches, *ranges]).texts
    config, *jobs = (
        job.with_section(replace(job.training, skip_batches=skips))
        for job in (plan.config, *plan.jobs)
    )
    return replace(plan, config=config, jobs=tuple(jobs))


def from_scratch(is_edited: IsEdited) -> None:
    """Find no checkpoint. Pass this as `plan_run`'s `find` to plan a run as if it were new."""


def last_step(job: JobConfig) -> int:
    """The step at which a planned stage stops: its end, or an earlier training.stop_at_step."""
    return min(job.stage.end, job.training.stop_at_step or job.stage.end)


def settings_of(job: JobConfig) -> Settings:
    """A planned stage's settings, as the history keeps them."""
    return recorded(by_dotted_key(shareable_recipe(job)), job.stage.global_rows)


def _is_edited(config: JobConfig, world_size: int, latest: Start) -> bool:
    """Whether the recipe differs from the settings that trained the steps up to `latest`."""
    try:
        jobs = plan_stages(config, world_size, latest, count=None)
    except UserError:
        return True
    history = History.of(latest.state)
    since, passed = max(history.load_step, history.origin.step), Skips.of(history.skipped)
    carried = [*passed.within(0, since).texts, *(each.batches for each in history.rollbacks)]
    asked = Skips.of([*config.training.skip_batches, *carried])
    if asked.within(0, latest.step) != passed:
        return True
    for job in (job for job in jobs if job.stage.start < latest.step):
        then = history.at(min(job.stage.end, latest.step))
        if then.end > since and (
            then.stage != job.stage.name or edited_keys(then.settings, settings_of(job))
        ):
            return True
    return False


def _with_first_tokenizer(config: JobConfig, start: Start | None) -> JobConfig:
    """The job with a `tiktoken:` file named so that it tokenizes as at the run's first start."""
    name = config.model.tokenizer_path or ""
    if not name.startswith("tiktoken:"):
        return config
    from flame.data.plan.older_orders import as_first_read

    position = start.state["data"] if start and start.state else None
    name = as_first_read(name, position)
    return replace(config, model=replace(config.model, tokenizer_path=name))


def in_steps(recipe: JobConfig, jobs: Sequence[JobConfig]) -> JobConfig:
    """The recipe with the lengths in steps, and the batch sizes, of its planned `jobs`."""
    if not recipe.stages:
        return jobs[0]
    stages = []
    for stage, job in zip(recipe.stages, jobs, strict=True):
        changes = {name: v for name, v in stage.changes.items() if name not in LENGTH_KEYS}
        changes |= {"training.global_batch_size": job.stage.global_rows}
        if any(each.training.prepack for each in jobs):
            changes |= {"training.prepack": job.training.prepack}
        length = {"training.steps": job.stage.end - job.stage.start}
        stages.append(replace(stage, changes=length | changes))
    return replace(recipe, stages=tuple(stages))
