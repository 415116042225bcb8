"""Turning each stage's length into steps, whether it is given in steps, tokens, epochs or FLOPs."""

import math
import shlex
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import pairwise
from typing import Any

import xxhash

from flame.checkpoint.start import Start, key_for_new_run
from flame.config.data import SOURCE_KEYS
from flame.config.layout import resolve_layout
from flame.config.schema import JobConfig, PlannedStage, Stage
from flame.config.stages import has_own_schedule, naming, stage_configs
from flame.config.writing import split_secrets
from flame.engine.flops import Cost, stage_flops
from flame.errors import UserError

_BATCH_KEYS = {"training.batch_size", "training.gradient_accumulation_steps"}
_EPOCH_KEYS = (*SOURCE_KEYS, "seq_len", "varlen", "context_len", "chat_template")
_PREPACKED = "prepacked "

# Gives the tokens in one pass over a job's sources.
Count = Callable[[JobConfig], int]


def saved_stages(state: dict[str, Any]) -> dict[str, PlannedStage]:
    """The stages as they were planned when a checkpoint was saved, by name and in order."""
    return {stage["name"]: PlannedStage(**stage) for stage in state.get("spans", ())}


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
