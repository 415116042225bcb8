"""A run's length in steps, and each stage's. Nothing here needs torch."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import xxhash

from flame.config.aliases import LENGTH_KEYS
from flame.config.layout import resolve_layout
from flame.config.schema import JobConfig
from flame.config.span import Span, Stage
from flame.config.stages import has_own_schedule, naming, stage_configs
from flame.config.validation import SOURCE_KEYS
from flame.config.writing import split_secrets
from flame.errors import UserError
from flame.task_definition import definition_of

_BATCH_KEYS = {"training.batch_size", "training.gradient_accumulation_steps"}
_EPOCH_KEYS = (*SOURCE_KEYS, "seq_len", "varlen", "context_len", "chat_template")


def count_epoch(config: JobConfig) -> int:
    return definition_of(config.job.task).epoch_tokens(config)


def plan_run(
    config: JobConfig,
    world_size: int,
    state: dict[str, Any] | None,
    count: Callable[[JobConfig], int] = count_epoch,
) -> list[JobConfig]:
    """The job of each stage, whose training.steps is the whole run's.

    `state` is that of the checkpoint that the run goes on from. What has been trained stays as it
    was, so any later start arrives at the same steps.
    """
    state = state or {}
    done = steps_done(state, config)
    used = padded_tokens(state) if done else 0
    saved = {span["name"]: Span(**span) for span in state.get("spans", ())}
    jobs, spans = stage_configs(config), list[Span]()
    start, before, rows = 0, 0, state.get("global_rows", 0)
    for stage, job in zip(config.stages or [None], jobs, strict=True):
        with naming(stage):
            name, training = stage.name if stage else "", job.training
            was = saved.get(name)
            rows = _global_rows(job, world_size, stage, was, rows)
            size = rows * training.seq_len
            epoch = _epoch_tokens(job, was, count) if training.epochs else {}
            wanted = training.tokens or (training.epochs or 0) * sum(epoch.values())
            begun = was if stage and was and was.start < done else None
            before = begun.tokens_before if begun else before
            if not wanted:
                end = start + training.steps
            elif begun and begun.end < done:
                end = begun.end
            elif begun or not stage:  # The batch may have had another size so far.
                end = done + max(math.ceil((wanted - (used - before)) / size), 0)
            else:
                end = start + math.ceil(wanted / size)
            if begun:
                _require_same_past(begun, start, end, done)
        spans.append(Span(name, start, end, start, end, rows, size, before, epoch))
        is_current = start < done <= end
        before = used + (end - done) * size if is_current else before + (end - start) * size
        start = end
    planned = tuple(_with_schedules(spans, config.stages))
    return [_for_span(job, planned, index) for index, job in enumerate(jobs)]


def steps_done(state: dict[str, Any] | None, config: JobConfig) -> int:
    goes_on = "train_state" not in config.checkpoint.exclude_from_loading
    return state["step"] if state and goes_on else 0


def padded_tokens(state: dict[str, Any]) -> int:
    return state.get("padded_tokens", state["tokens"])


def _global_rows(
    job: JobConfig, world_size: int, stage: Stage | None, was: Span | None, earlier: int
) -> int:
    training, replicas = job.training, resolve_layout(job.parallelism, world_size).replicas
    if training.global_batch_size:
        return training.global_batch_size
    if stage and was:
        return was.global_rows
    if earlier and not (stage and _BATCH_KEYS & stage.changes.keys()):
        return earlier
    return training.batch_size * training.gradient_accumulation_steps * replicas


def _epoch_tokens(
    job: JobConfig, was: Span | None, count: Callable[[JobConfig], int]
) -> dict[str, int]:
    values = asdict(split_secrets(job)[0].training)
    digest = xxhash.xxh3_64_hexdigest(repr([values[key] for key in _EPOCH_KEYS]).encode())
    return {digest: (was and was.epoch_tokens.get(digest)) or count(job)}


def _require_same_past(was: Span, start: int, end: int, done: int) -> None:
    if (start, min(end, done)) != (was.start, min(was.end, done)):
        raise UserError(
            f"It would now have steps {start + 1} to {end}, but the run has trained it from step "
            f"{was.start + 1} to {min(was.end, done)}, and is at step {done}. Restore the stages' "
            "lengths, or go back with checkpoint.load_step."
        )


def _with_schedules(spans: list[Span], stages: tuple[Stage, ...]) -> list[Span]:
    """A schedule lasts until a stage has one of its own."""
    pairs = zip(spans, stages, strict=False)
    edges = [0, *(span.start for span, stage in pairs if has_own_schedule(stage)), spans[-1].end]
    return [
        replace(
            span,
            schedule_start=max(edge for edge in edges if edge <= span.start),
            schedule_end=min(edge for edge in edges if edge >= span.end),
        )
        for span in spans
    ]


def _for_span(job: JobConfig, spans: tuple[Span, ...], index: int) -> JobConfig:
    training = replace(job.training, steps=spans[-1].end, tokens=None, epochs=None)
    if spans[index].name:
        training = replace(training, global_batch_size=spans[index].global_rows)
    return replace(job, training=training, spans=spans, span_index=index)


def jobs_after(step: int, jobs: list[JobConfig]) -> list[JobConfig]:
    """Those that have steps left, or else the last."""
    return [job for job in jobs if job.span.end > step] or jobs[-1:]


def stage_of(job: JobConfig, recipe: JobConfig) -> Stage | None:
    return recipe.stages[job.span_index] if recipe.stages else None


def in_steps(recipe: JobConfig, jobs: list[JobConfig]) -> JobConfig:
    """The recipe as the run's job.toml has it: with every length in steps."""
    if not recipe.stages:
        return jobs[0]
    stages = []
    for stage, span in zip(recipe.stages, jobs[0].spans, strict=True):
        changes = {name: v for name, v in stage.changes.items() if name not in LENGTH_KEYS}
        changes |= {"training.global_batch_size": span.global_rows}
        stages.append(replace(stage, changes={"training.steps": span.end - span.start} | changes))
    return replace(recipe, stages=tuple(stages))


def describe_stages(jobs: list[JobConfig]) -> list[str]:
    lines, last = [], jobs[-1].span
    for job in jobs:
        span, has_tokens = job.span, "row_length" in definition_of(job.job.task).features
        lines.append(
            f"Stage {span.name}: steps {span.start + 1:,} to {span.end:,}, of "
            f"{span.global_rows} rows" + f" x {job.training.seq_len} tokens" * has_tokens + "."
        )
    tokens = last.tokens_before + (last.end - last.start) * last.step_tokens
    return [*lines, f"In all: {last.end:,} steps" + f", {tokens:,} tokens" * has_tokens + "."]
