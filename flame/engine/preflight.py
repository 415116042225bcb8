"""Every check that needs no torch, so that a mistake is caught before any rank starts."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

from flame.config.consistency import check_consistency, check_float8_tokens
from flame.config.layout import plan_batch, resolve_layout
from flame.config.lora import check_lora
from flame.config.notices import batch_notices, config_notices
from flame.config.schema import JobConfig
from flame.config.stages import naming, stage_configs
from flame.engine.inputs import check_inputs
from flame.engine.rates import Rates, warn_of_jump
from flame.engine.spans import describe_stages, jobs_after, plan_run, stage_of, steps_done
from flame.errors import UserError
from flame.task_definition import definition_of

logger = logging.getLogger(__name__)


def preflight(config: JobConfig, world_size: int) -> None:
    state = _resumed_state(config)
    if not config.stages:
        return _check(config, world_size, state.get("global_rows"))
    for stage, job in zip(config.stages, stage_configs(config), strict=True):
        with naming(stage):
            check_consistency(job)
    # No check depends on an epoch's size, and counting it reads the data.
    jobs = plan_run(config, world_size, state, count=lambda job: 1)
    for job in jobs_after(steps_done(state, config), jobs):
        with naming(stage_of(job, config)):
            _check(job, world_size, _earlier_rows(job, state))


def _check(config: JobConfig, world_size: int, resumed_rows: int | None) -> None:
    check_consistency(config)
    _check_torch_release(config)
    layout = resolve_layout(config.parallelism, world_size)
    if resumed_rows or not _may_resume_elsewhere(config):
        plan = plan_batch(config.training, config.parallelism, layout, resumed_rows)
        check_float8_tokens(config, layout, plan)
    check_lora(config.lora)
    definition_of(config.job.task).check(config)
    check_inputs(config)


def _earlier_rows(job: JobConfig, state: dict[str, Any]) -> int | None:
    return job.spans[job.span_index - 1].global_rows if job.span_index else state.get("global_rows")


def log_notices(config: JobConfig, world_size: int, jobs: list[JobConfig] | None = None) -> None:
    """`jobs` are those of `plan_run`."""
    state, said = _resumed_state(config), set[str]()
    jobs = jobs or plan_run(config, world_size, state)
    for line in describe_stages(jobs) if config.stages else ():
        logger.info("%s", line)
    for job in jobs_after(steps_done(state, config), jobs):
        layout, resumed_rows = (
            resolve_layout(job.parallelism, world_size),
            _earlier_rows(job, state),
        )
        notices = config_notices(job, layout)
        if resumed_rows or not _may_resume_elsewhere(job):
            plan = plan_batch(job.training, job.parallelism, layout, resumed_rows)
            notices += batch_notices(job, layout, plan)
        for notice in notices + definition_of(job.job.task).notices(job):
            if notice not in said:
                logger.info("%s%s", f"In stage {job.span.name}: " * bool(job.span_index), notice)
            said.add(notice)
    for earlier, job in pairwise(jobs):
        if earlier.span.end >= steps_done(state, config):
            warn_of_jump(Rates.of(earlier), earlier.span.end, Rates.of(job), job.span.start)


def _check_torch_release(config: JobConfig) -> None:
    if not config.parallelism.splits_backward:
        return
    release = version("torch")
    if tuple(map(int, release.split(".")[:2])) < (2, 13):
        raise UserError(
            f"The InterleavedZeroBubble schedule needs torch 2.13 or later: in {release}, "
            "its split backward pass crashes. Upgrade torch, or use Interleaved1F1B."
        )


def _may_resume_elsewhere(config: JobConfig) -> bool:
    checkpoint = config.checkpoint
    return bool(checkpoint.initial_load_path) and not checkpoint.initial_load_model_weights_only


def with_first_tokenizer(config: JobConfig) -> JobConfig:
    """A resumed run reads a ranks file as it did at its first start."""
    name = config.model.tokenizer_path or ""
    if not name.startswith("tiktoken:"):
        return config
    from flame.data.stream.older_orders.ranks_files import as_first_read

    position = _resumed_state(config).get("data")
    name = as_first_read(name, position, config.training.data_order)
    model = replace(config.model, tokenizer_path=name)
    return replace(config, model=model)


def _resumed_state(config: JobConfig) -> dict[str, Any]:
    """Of the checkpoint that the run will most likely resume from. Empty if there is none."""
    from flame.checkpoint.folder import named_steps, own_entries
    from flame.checkpoint.manifest import DamagedCheckpoint, read_state
    from flame.checkpoint.store import Location, locate

    checkpoint = config.checkpoint
    folder = locate(checkpoint.folder, Path(config.job.dump_folder))

    def candidates() -> Iterator[Location]:
        for step in reversed(named_steps(folder) if checkpoint.enable_checkpoint else []):
            if checkpoint.load_step in (-1, step):
                yield from (entry.path for entry in own_entries(folder, step)[-1:])
        if _may_resume_elsewhere(config):
            yield locate(checkpoint.initial_load_path or "")

    for path in candidates():
        with suppress(DamagedCheckpoint):  # The checkpointer reports it, and decides what follows.
            return read_state(path) or {}
    return {}
