"""The plan of a run: its starting checkpoint, and each stage's steps and settings.

Training, dry runs, `flame plan`, `submit`, `sweep` and `data show` all read this one plan. Making
it needs no torch, and writes nothing.
"""

import json
import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import xxhash

from flame.checkpoint.history import History, Rollback, Settings, edited_keys, recorded
from flame.checkpoint.rollbacks import UnsavedRollbacks
from flame.checkpoint.start import IsEdited, Start, choose_start, key_for_new_run
from flame.checkpoint.store import locate
from flame.config.aliases import LENGTH_KEYS
from flame.config.consistency import check_consistency
from flame.config.data import SOURCE_KEYS
from flame.config.layout import resolve_layout
from flame.config.schema import JobConfig, PlannedStage, Stage
from flame.config.skips import Skips
from flame.config.stages import has_own_schedule, naming, stage_configs
from flame.config.writing import by_dotted_key, shareable_recipe, split_secrets
from flame.engine.flops import Cost, stage_flops, token_flops
from flame.engine.task_definition import definition_of
from flame.errors import UserError

_BATCH_KEYS = {"training.batch_size", "training.gradient_accumulation_steps"}
_EPOCH_KEYS = (*SOURCE_KEYS, "seq_len", "varlen", "context_len", "chat_template")
_PREPACKED = "prepacked "

# Gives the tokens in one pass over a job's sources.
Count = Callable[[JobConfig], int]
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


def saved_stages(state: dict[str, Any]) -> dict[str, PlannedStage]:
    """The stages as they were planned when a checkpoint was saved, by name and in order."""
    return {stage["name"]: PlannedStage(**stage) for stage in state.get("spans", ())}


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


def plan_stages(
    config: JobConfig,
    world_size: int,
    source: Start | None,
    count: Count | None,
    cost: Cost | None = None,
) -> tuple[JobConfig, ...]:
    """Turn each stage's length into steps, and return a job config for each stage.

    In each of them, training.steps is the whole run's. The steps up to the checkpoint `source`
    stay as they were trained, so every later start arrives at the same plan.
    """
    state = (source.state if source else None) or {}
    done = source.steps_done if source else 0
    used = state["padded_tokens"] if done else 0
    saved = saved_stages(state)
    tokens_at_end = {a.name: b.tokens_before for a, b in pairwise(saved.values()) if a.end < done}
    jobs, stages = list(stage_configs(config)), list[PlannedStage]()
    # The steps and the tokens before the stage at hand, and the batch size of the one before it.
    start, before, rows = 0, 0, state.get("global_rows", 0)
    for index, stage in enumerate(config.stages or [None]):
        with naming(stage):
            was = saved.get(name := stage.name if stage else "")
            jobs[index] = job = _with_whole_epochs(jobs[index], was, done)
            training = job.training
            rows = _global_rows(job, world_size, stage, was, rows)
            size = rows * training.seq_len
            epoch = _epoch_tokens(job, was, count) if training.epochs else {}
            if source and was and was.start < done and (not stage or done < was.end):
                _require_same_epoch(was, epoch, source)
            begun = was if stage and was and was.start < done else None
            before = begun.tokens_before if begun else before
            # The batch may have had another size so far.
            trained = tokens_at_end.get(name, used) - before
            is_over = was and was.token_flops and was.end <= done and job is not jobs[-1]
            flops, excess = stage_flops(job, was, done, trained, None if is_over else cost)
            wanted = training.tokens or (training.epochs or 0) * sum(epoch.values())
            if training.flops and flops:
                wanted = max(round((training.flops - excess) / flops), 1)
            left = wanted - trained
            if (training.epochs and not epoch) or (training.flops and not flops):  # Not counted.
                end = begun.end if begun else max(start, done) + 1
            elif not wanted:  # A length in steps.
                end = start + training.steps
            elif begun:  # In tokens, from here on. This stage has trained steps.
                end = min(begun.end, done)
                end += math.ceil(left / (size if left > 0 else begun.step_tokens))
            elif not stage or (start < done and left > 0):  # It goes on from another plan.
                end = done + max(math.ceil(left / size), 0)
            else:
                end = start + math.ceil(wanted / size)
            if source and begun:
                _require_same_steps(begun, start, end, source)
        counted = epoch or (was.epoch_tokens if was else {})
        bounds = (start, end, start, end)
        stages.append(PlannedStage(name, *bounds, rows, size, before, counted, flops, excess))
        is_current = start < done <= end
        before = used + (end - done) * size if is_current else before + (end - start) * size
        start = end
    planned = tuple(_with_schedules(stages, config.stages))
    return tuple(_for_stage(job, planned, index) for index, job in enumerate(jobs))


def how_to_redo(source: Start, step: int) -> str:
    """Return advice on retraining from `step` with other settings: a branch, or at 0 a new run.

    `source` is the run's latest checkpoint.
    """
    new_folder = f"--{key_for_new_run(source.path)} NEW"
    if not step:
        return f"To train it otherwise, begin a new run with {new_folder}."
    path = shlex.quote(str(source.path.parent / f"step-{step}"))
    return (
        f"To train it otherwise, branch: {new_folder} --checkpoint.initial_load_path {path} "
        "--checkpoint.initial_load_model_weights_only false"
    )


def _global_rows(
    job: JobConfig, world_size: int, stage: Stage | None, was: PlannedStage | None, earlier: int
) -> int:
    """Return a stage's global batch size: the recipe's, or else the one that the run has had.

    `was` is the stage as a checkpoint planned it, and `earlier` the size so far. Only a new size is
    worked out from the number of ranks.
    """
    training = job.training
    if training.global_batch_size:
        return training.global_batch_size
    if stage and was:
        return was.global_rows
    if earlier and not (stage and _BATCH_KEYS & stage.changes.keys()):
        return earlier
    replicas = resolve_layout(job.parallelism, world_size).replicas
    return training.batch_size * training.gradient_accumulation_steps * replicas


def _with_whole_epochs(job: JobConfig, was: PlannedStage | None, done: int) -> JobConfig:
    """Return `job` with training.prepack on, if its length is in epochs and it sets no shares.

    A stage that a checkpoint has already planned or begun without prepacking stays as it was.
    """
    if not job.training.epochs or job.training.sets_shares:
        return job
    is_fixed = was and (was.start < done or _epoch_digest(job) in was.epoch_tokens)
    if was and is_fixed and not _is_prepacked(was.epoch_tokens):
        return job
    return job.with_section(replace(job.training, prepack=True))


def _is_prepacked(epoch: dict[str, int]) -> bool:
    return any(digest.startswith(_PREPACKED) for digest in epoch)


def _epoch_digest(job: JobConfig) -> str:
    """A hash of the keys that decide an epoch's size, so that it is counted only once."""
    values = asdict(split_secrets(job)[0].training)
    deciding = [values[key] for key in _EPOCH_KEYS]
    deciding += ["skip"] * (job.training.long_conversations == "skip")
    digest = xxhash.xxh3_64_hexdigest(repr(deciding).encode())
    return _PREPACKED * job.training.prepack + digest


def _require_same_epoch(was: PlannedStage, epoch: dict[str, int], source: Start) -> None:
    is_other = epoch and [*epoch.values()] != [*was.epoch_tokens.values()]
    if is_other and _is_prepacked(was.epoch_tokens) and "dataloader" not in source.excluded:
        raise UserError(
            "The run is within its training.epochs, and the data now gives other rows, so records "
            "would be missed or repeated. Restore the sources, seq_len, varlen, context_len, "
            "chat_template and long_conversations, or change them in a later stage."
        )


def _epoch_tokens(job: JobConfig, was: PlannedStage | None, count: Count | None) -> dict[str, int]:
    digest = _epoch_digest(job)
    if was and digest in was.epoch_tokens:
        return {digest: was.epoch_tokens[digest]}
    return {digest: count(job)} if count else {}


def _require_same_steps(was: PlannedStage, start: int, end: int, source: Start) -> None:
    done = source.step
    if (start, min(end, done)) != (was.start, min(was.end, done)):
        raise UserError(
            f"It would now have steps {start + 1} to {end}, but the run has trained it from step "
            f"{was.start + 1} to {min(was.end, done)}, and is at step {done}. Restore the stages' "
            f"order and lengths. {how_to_redo(source, min(start, was.start))}"
        )


def _with_schedules(planned: list[PlannedStage], stages: tuple[Stage, ...]) -> list[PlannedStage]:
    """Fill in each schedule's bounds. A schedule lasts until a stage has one of its own."""
    pairs = zip(planned, stages, strict=False)
    edges = [0, *(each.start for each, stage in pairs if has_own_schedule(stage)), planned[-1].end]
    return [
        replace(
            each,
            schedule_start=max(edge for edge in edges if edge <= each.start),
            schedule_end=min(edge for edge in edges if edge >= each.end),
        )
        for each in planned
    ]


def _for_stage(job: JobConfig, planned: tuple[PlannedStage, ...], index: int) -> JobConfig:
    training = replace(job.training, steps=planned[-1].end, tokens=None, epochs=None, flops=None)
    if planned[index].name:
        training = replace(training, global_batch_size=planned[index].global_rows)
    return replace(job, training=training, planned_stages=planned, stage_index=index)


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
