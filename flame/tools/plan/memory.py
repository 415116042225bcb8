"""The GPU memory that a step needs, in bytes of live tensors.

The peak is the largest of a few moments: in the loss, in the backward pass of the blocks at both
ends of a stage, and while the last gradients are reduced.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from flame.tools.plan import activations
from flame.tools.plan.job import FLOAT32, PipelineRank, PlacedJob


@dataclass(frozen=True)
class Memory:
    """Each part at its own largest. They are never all so at once, so `peak` is not their sum."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    peak: float


class _Moment(NamedTuple):
    gathered_weights: float
    gradients: float
    activations: float


def estimate_memory(rank: PipelineRank) -> Memory:
    shards = rank.job.shard_bytes * rank.parameters
    moments = [*_while_reducing(rank)]
    for others, accumulated in _backlogs(rank):
        moments += [
            _Moment(weights, gradients + accumulated, saved + others)
            for weights, gradients, saved in _in_one_backward(rank)
        ]
    weights, gradients, saved = map(max, zip(*moments, strict=True))
    return Memory(
        shards + weights, gradients, 2 * shards, saved, 3 * shards + max(map(sum, moments))
    )


def _gathered(rank: PipelineRank, blocks_at_work: int) -> float:
    job = rank.job
    if not job.uses_fsdp:
        return 0
    block = job.gathered_parameters * job.gathered_block_bytes
    if job.reshards and job.layout.pipeline == 1:
        return blocks_at_work * block + job.head_parameters * job.compute_bytes
    return rank.blocks * block + rank.end_parameters * job.compute_bytes


def _reduces_head_first(job: PlacedJob) -> bool:
    return job.uses_fsdp and job.layout.pipeline == 1 and not job.shape.tied


def _in_one_backward(rank: PipelineRank) -> Iterator[_Moment]:
    """For one microbatch in the rank's last stage, with the gradients that it adds."""
    job, blocks = rank.job, rank.stages[-1]
    head, is_reduced_first = rank.is_last * job.head_parameters, _reduces_head_first(job)
    head_gradient = head * (job.compute_bytes if job.uses_fsdp else FLOAT32)
    if is_reduced_first:
        head_gradient = head * job.shard_bytes * (job.batch.accumulation == 1)
    if rank.is_last:
        saved = activations.saved_by_blocks(job, blocks) + activations.saved_by_loss(job)
        yield _Moment(_gathered(rank, 1), 0, saved + activations.loss_scratch(job))

    block = job.gathered_parameters
    # FSDP holds the buffer of one block's reduction while the next block works.
    buffer = block * job.reduce_bytes * (job.uses_fsdp and job.layout.pipeline == 1)
    is_first_gradient = job.batch.accumulation == 1 and job.layout.pipeline == 1
    for index in {*blocks[:2], *blocks[-2:]}:
        done = blocks.stop - 1 - index
        gradients = (
            head_gradient + is_first_gradient * done * job.block_parameters * job.shard_bytes
        )
        earlier = activations.saved_by_blocks(job, range(blocks.start, index))
        weights = _gathered(rank, 1 if index == 0 else 2)
        weights -= is_reduced_first * head * job.compute_bytes
        at_work = activations.in_backward_of_block(job)
        held = buffer if done else is_reduced_first * head * job.reduce_bytes
        yield _Moment(weights, gradients + held, earlier + at_work)
        yield _Moment(weights, gradients + buffer + block * job.compute_bytes, earlier)


def _backlogs(rank: PipelineRank) -> Iterator[tuple[float, float]]:
    """What other microbatches hold meanwhile: their activations, and their summed gradients."""
    job = rank.job
    reduced = job.shard_bytes * rank.parameters * (job.batch.accumulation > 1)
    ranks, count = job.layout.pipeline, job.batch.pipeline_microbatches
    if ranks == 1:
        yield 0, reduced
        return
    by_stage = [activations.saved_by_blocks(job, blocks) for blocks in rank.stages]
    by_stage[-1] += rank.is_last * activations.saved_by_loss(job)
    later_ranks, stages = ranks - 1 - rank.index, len(by_stage)
    ahead = {
        "GPipe": count,
        "1F1B": later_ranks + 1,
        "Interleaved1F1B": (stages - 1) * ranks + 2 * later_ranks + 1,
        "InterleavedZeroBubble": stages * ranks,
    }[job.config.parallelism.pipeline_parallel_schedule]
    # A schedule runs `ranks` microbatches through one stage before it turns to the next.
    passes = range(min(ahead, count * stages))
    others = max(sum(by_stage[index // ranks % stages] for index in passes) - by_stage[-1], 0)
    if job.config.parallelism.splits_backward:
        # Each rank puts off one more weight pass than the rank before it.
        waiting = (rank.index + 1) * len(rank.stages[-1])
        others += waiting * activations.awaiting_weight_pass(job)
    # Each microbatch has its own buffers for what arrives from both neighbours.
    buffers = count * (2 * stages - rank.is_first - rank.is_last) * job.hidden_bytes
    buffers //= job.layout.tensor
    yield others + buffers, reduced
    if count > 1:
        # Whole gradients pile up from the first backward pass on. If no forward pass was left
        # to follow it, one microbatch fewer is in flight by then.
        freed = by_stage[-1] if ahead >= count * stages else 0
        yield (
            max(others - freed, 0) + buffers,
            reduced + job.reduce_bytes * rank.gathered_parameters,
        )


def _while_reducing(rank: PipelineRank) -> Iterator[_Moment]:
    job = rank.job
    shards = job.shard_bytes * rank.parameters
    head = job.head_parameters * job.compute_bytes
    if not job.uses_fsdp:
        yield _Moment(0, shards + 2 * job.head_parameters * FLOAT32 * job.shape.tied, 0)
    elif _reduces_head_first(job):
        # The embedding, its whole gradient, and the buffer that reduces it.
        yield _Moment(head, shards + head + job.head_parameters * job.reduce_bytes, 0)
    elif job.layout.pipeline == 1:
        # A tied head stays gathered, and its gradient whole, until the embedding's is done. The
        # two are added up into a third.
        buffer = max(job.head_parameters, job.gathered_parameters) * job.reduce_bytes
        whole = max(3 * head + job.gathered_parameters * job.reduce_bytes, head + buffer)
        waiting = job.shard_bytes * job.head_parameters * (job.batch.accumulation == 1)
        yield _Moment(head, shards - waiting + whole, 0)
    else:
        unit = max(job.gathered_parameters, job.head_parameters * bool(rank.end_parameters))
        whole = job.reduce_bytes * (rank.gathered_parameters + unit)
        reduced = shards if job.batch.accumulation > 1 else job.shard_bytes * unit
        yield _Moment(_gathered(rank, 0) - unit * job.compute_bytes, whole + reduced, 0)
