"""Every check that needs no torch, so that a mistake is caught before any rank starts."""

import logging
from importlib.metadata import version
from itertools import pairwise

from flame.config.consistency import check_consistency, check_float8_tokens
from flame.config.layout import BatchPlan, Layout, plan_batch, resolve_layout
from flame.config.model import check_lora
from flame.config.notices import batch_notices, config_notices
from flame.config.schema import JobConfig
from flame.config.skips import Skips
from flame.config.stages import naming
from flame.engine.flops import token_flops
from flame.engine.inputs import check_inputs
from flame.engine.plan import Find, RunPlan, count_epoch, plan_run
from flame.engine.rates import Rates, warn_of_jump
from flame.engine.resume.before_launch import check_before_launch
from flame.engine.task_definition import definition_of
from flame.errors import UserError
from flame.log import ONCE_A_RUN

logger = logging.getLogger(__name__)


def preflight(
    config: JobConfig, world_size: int, find: Find | None = None, *, with_flops: bool = True
) -> RunPlan:
    """Plan a run, and refuse it as its ranks would. Only a dry run reads data, to count epochs.

    A length in FLOPs needs torch. Turn `with_flops` off if ranks are about to count it.
    """
    count = count_epoch if config.job.dry_run else None
    plan = plan_run(config, world_size, find, count, cost=token_flops if with_flops else None)
    check_before_launch(plan)
    check_plan(plan)
    return plan


def check_plan(plan: RunPlan) -> None:
    """Check the stages that are left against the ranks, and against this machine's files."""
    for job in plan.left:
        with naming(plan.stage_of(job)):
            check_consistency(job)
            _check_torch_release(job)
            check_float8_tokens(job, *_batch(plan, job))
            check_lora(job.lora)
            definition_of(job.job.task).check(job)
            check_inputs(job)


def check_local_data(plan: RunPlan) -> None:
    """Look into the local sources of a run that starts from no checkpoint.

    This is no part of `preflight`, which every rank under torchrun and every run of a sweep calls.
    """
    for job in plan.left if plan.start is None else ():
        with naming(plan.stage_of(job)):
            definition_of(job.job.task).check_records(job)


def log_verdict(plan: RunPlan) -> None:
    """End a dry run by saying what the same command would do without job.dry_run."""
    outcome = "would start"
    if plan.has_nothing_to_train:
        outcome = f"is at step {plan.done:,}, and has nothing left to train"
    elif plan.start and plan.start.own:
        outcome = f"would resume at step {plan.done:,}"
    elif plan.start:
        outcome = f"would start from {plan.start.path}"
    logger.info("The dry run found no mistakes. The run %s.", outcome)


def _batch(plan: RunPlan, job: JobConfig) -> tuple[Layout, BatchPlan]:
    """A stage's layout and batch. Unless it sets a global batch, it keeps the one before it."""
    layout = resolve_layout(job.parallelism, plan.world_size)
    earlier = plan.state.get("global_rows")
    if job is not plan.left[0]:
        earlier = job.planned_stages[job.stage_index - 1].global_rows
    return layout, plan_batch(job.training, job.parallelism, layout, earlier)


def log_notices(plan: RunPlan, with_stages: bool = True) -> None:
    """Describe the stages, and say which settings have no effect or have been adjusted."""
    said = set[str]()
    for line in _describe_stages(plan) if with_stages and plan.config.stages else ():
        logger.info("%s", line)
    if with_stages and plan.config.training.flops:  # No one can work this length out by hand.
        logger.info("%s", _describe_stages(plan)[-1], extra=ONCE_A_RUN)
    for job in plan.left:
        layout, batch = _batch(plan, job)
        notices = config_notices(job, layout) + batch_notices(job, layout, batch)
        for notice in notices + definition_of(job.job.task).notices(job):
            if notice not in said:
                stage = f"In stage {job.stage.name}: " if job.stage_index else ""
                logger.info("%s%s", stage, notice, extra=ONCE_A_RUN)
            said.add(notice)
    if with_stages:  # Otherwise a length in epochs may not have been counted.
        _log_unreached_skips(plan)
    for earlier, job in pairwise(plan.left):
        warn_of_jump(Rates.of(earlier), earlier.stage.end, Rates.of(job), job.stage.start)


def _log_unreached_skips(plan: RunPlan) -> None:
    skips = Skips.of(plan.config.training.skip_batches)
    last = skips.batch_of(plan.jobs[-1].stage.end)
    if unreached := Skips(tuple(each for each in skips.ranges if each.start > last)).texts:
        message = "training.skip_batches %s has no effect: the last step takes batch %d."
        logger.info(message, ", ".join(unreached), last)


def _describe_stages(plan: RunPlan) -> list[str]:
    """A line for each stage, with its steps, batch and learning rates, and one for the total."""
    lines, last, history = [], plan.jobs[-1].stage, plan.history
    has_tokens = "row_length" in definition_of(plan.config.job.task).features

    def rate(job: JobConfig, step: int) -> float:
        if step <= plan.done and history.at(step).settings:
            return Rates.recorded_in(history.at(step)).at(step)
        return Rates.of(job, plan.schedule_start).at(step)

    for job in plan.jobs:
        stage = job.stage
        lines.append(
            f"Stage {stage.name}: steps {stage.start + 1:,} to {stage.end:,}, of "
            f"{stage.global_rows} rows{f' x {job.training.seq_len} tokens' * has_tokens}, at a "
            f"learning rate from {rate(job, stage.start + 1):.3g} to {rate(job, stage.end):.3g}."
        )
    tokens = last.tokens_before + (last.end - last.start) * last.step_tokens
    return [*lines, f"In all: {last.end:,} steps" + f", {tokens:,} tokens" * has_tokens + "."]


def _check_torch_release(config: JobConfig) -> None:
    if not config.parallelism.splits_backward:
        return
    release = version("torch")
    if tuple(map(int, release.split(".")[:2])) < (2, 13):
        raise UserError(
            f"The InterleavedZeroBubble schedule needs torch 2.13 or later: in {release}, "
            "its split backward pass crashes. Upgrade torch, or use Interleaved1F1B."
        )
