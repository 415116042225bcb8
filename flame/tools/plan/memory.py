"""An estimate of the GPU memory that a step needs, in bytes of live tensors.

The peak is the largest of a few moments: in the loss, in the backward pass of the blocks at both
ends of a stage, and while the last gradients are reduced. The functions at the end count the
activations that one microbatch keeps for its backward pass.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from flame.tools.plan.job import FLOAT32, PipelineRank, PlacedJob

# As the fused loss has it on a GPU. A test keeps the two equal.
CHUNK_LOGITS = 2**28


@dataclass(frozen=True)
class Memory:
    """The bytes of each kind of tensor at its own largest, and the peak of all together.

    The parts are never all at their largest at once, so `peak` is not their sum.
    """

    weights: float
    gradients: float
    optimizer: float
    activations: float
    peak: float


class _Moment(NamedTuple):
    """The bytes that are live at one moment, besides the shards of weights and optimizer."""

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
    frozen = 0.0
    if teacher := rank.job.teacher:
        frozen, at_work = _of_teacher(teacher)
        # It runs before the student does, beside the gradients of earlier microbatches.
        moments.append(at_work._replace(gradients=shards * (rank.job.batch.accumulation > 1)))
    weights, gradients, saved = map(max, zip(*moments, strict=True))
    peak = 3 * shards + frozen + max(map(sum, moments))
    return Memory(shards + frozen + weights, gradients, 2 * shards, saved, peak)


def _of_teacher(rank: PipelineRank) -> tuple[float, _Moment]:
    """Return the bytes of weights that a teacher always holds, and what its forward pass adds."""
    job, size = rank.job, rank.job.compute_bytes
    shards = rank.parameters * job.shard_bytes * size / FLOAT32
    # One block's activations, which are freed as it goes, come to about half of all that it makes.
    activations = saved_by_block(job) / 2
    if job.weight_ranks == 1 and job.shape.is_described and shards:
        return shards, _Moment(0, 0, activations)
    # The head and the last block stay gathered, and two more blocks pass through.
    ends = job.head_parameters if job.shape.is_described else rank.end_parameters
    kept = rank.gathered_parameters if job.never_reshards else ends + job.gathered_parameters
    passing = 2 * max(job.gathered_parameters, job.head_parameters) + job.gathered_parameters
    return shards + kept * size, _Moment(passing * size * (not job.never_reshards), 0, activations)


def _gathered(rank: PipelineRank, blocks_at_work: int) -> float:
    """Return the bytes of weights that FSDP holds whole while `blocks_at_work` blocks run."""
    job = rank.job
    if not job.uses_fsdp:
        return 0
    block = job.gathered_parameters * job.gathered_block_bytes
    if job.reshards and job.layout.pipeline == 1:
        ends = job.head_parameters if _reduces_head_first(job) else rank.end_parameters
        return blocks_at_work * block + ends * job.compute_bytes
    return rank.blocks * block + rank.end_parameters * job.compute_bytes


def _reduces_head_first(job: PlacedJob) -> bool:
    is_shared = job.shape.tied or job.shape.mtp_layers
    return job.uses_fsdp and job.layout.pipeline == 1 and not is_shared


def _in_one_backward(rank: PipelineRank) -> Iterator[_Moment]:
    """Yield the moments of one microbatch's backward pass through the rank's last stage."""
    job, blocks = rank.job, rank.stages[-1]
    head, is_reduced_first = rank.is_last * job.head_parameters, _reduces_head_first(job)
    if rank.is_last and job.shape.mtp_layers:  # The embedding gets a gradient as early.
        head = rank.end_parameters
    head_gradient = head * (job.compute_bytes if job.uses_fsdp else FLOAT32)
    if is_reduced_first:
        head_gradient = head * job.shard_bytes * (job.batch.accumulation == 1)
    if rank.is_last:
        saved = saved_by_blocks(job, blocks) + saved_by_loss(job)
        yield _Moment(_gathered(rank, 1), 0, saved + loss_scratch(job))

    block = job.gathered_parameters
    # FSDP holds the buffer of one block's reduction while the next block works.
    buffer = block * job.reduce_bytes * (job.uses_fsdp and job.layout.pipeline == 1)
    is_first_gradient = job.batch.accumulation == 1 and job.layout.pipeline == 1
    for index in {*blocks[:2], *blocks[-2:]}:
        done = blocks.stop - 1 - index
        gradients = (
            head_gradient + is_first_gradient * done * job.block_parameters * job.shard_bytes
        )
        earlier = saved_by_blocks(job, range(blocks.start, index))
        weights = _gathered(rank, 1 if index == 0 else 2)
        weights -= is_reduced_first * head * job.compute_bytes
        at_work = in_backward_of_block(job)
        held = buffer if done else is_reduced_first * head * job.reduce_bytes
        yield _Moment(weights, gradients + held, earlier + at_work)
        yield _Moment(weights, gradients + buffer + block * job.compute_bytes, earlier)


def _backlogs(rank: PipelineRank) -> Iterator[tuple[float, float]]:
    """Yield (activation bytes, gradient bytes) that other microbatches hold during a backward."""
    job = rank.job
    reduced = job.shard_bytes * rank.parameters * (job.batch.accumulation > 1)
    ranks, count = job.layout.pipeline, job.batch.pipeline_microbatches
    if ranks == 1:
        yield 0, reduced
        return
    by_stage = [saved_by_blocks(job, blocks) for blocks in rank.stages]
    by_stage[-1] += rank.is_last * saved_by_loss(job)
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
        others += waiting * awaiting_weight_pass(job)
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
    """Yield the moment at the end of the backward pass, when the last gradients are reduced."""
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
        ends = rank.end_parameters * job.compute_bytes
        buffer = max(rank.end_parameters, job.gathered_parameters) * job.reduce_bytes
        whole = max(ends + 2 * head + job.gathered_parameters * job.reduce_bytes, ends + buffer)
        waiting = job.shard_bytes * rank.end_parameters * (job.batch.accumulation == 1)
        yield _Moment(ends, shards - waiting + whole, 0)
    else:
        unit = max(job.gathered_parameters, job.head_parameters * bool(rank.end_parameters))
        whole = job.reduce_bytes * (rank.gathered_parameters + unit)
        reduced = shards if job.batch.accumulation > 1 else job.shard_bytes * unit
        yield _Moment(_gathered(rank, 0) - unit * job.compute_bytes, whole + reduced, 0)


def saved_by_block(job: PlacedJob) -> float:
    """Return the bytes of activations that a block keeps if it is not recomputed."""
    shape, size = job.shape, job.compute_bytes
    is_compiled = job.config.training.compile
    # An eager norm keeps its input in float32 and its normalised value; a compiled one, its input.
    norm = size if is_compiled else FLOAT32 + size
    keys = 2 * shape.kv_width * (job.layout.context if job.gathers_keys else 1)
    queries = shape.query_width * (3 if job.trades_heads else 2)
    # The gate and the up projection, and in eager mode the gate's activation and the product.
    # Float8 keeps its casts of the linears' inputs.
    remakes_inputs = is_compiled and not job.config.uses_float8
    mlp = shape.mlp * (4 if job.layout.expert > 1 else 4 - is_compiled - remakes_inputs)
    normed = 2 * shape.hidden + shape.qk_norm * (shape.query_width + shape.kv_width)
    split = (size * (queries + keys + mlp) + norm * normed) * job.tokens / job.layout.tensor
    # The inputs of attention and of the MLP are gathered from all tensor-parallel ranks. If they
    # need not be, compiled code makes them again.
    inputs = 2 * job.hidden_bytes * (job.layout.tensor > 1 or not remakes_inputs)
    # Experts keep each token as it comes to them, and as it leaves.
    return split + inputs + 2 * job.routed_bytes + job.casts_directly * job.block_parameters * size


def saved_by_recomputed_block(job: PlacedJob) -> float:
    tensor = job.layout.tensor
    if not job.recomputes_per_op:
        return job.hidden_bytes / tensor
    # The block's input, attention's output, and of the matmuls q, v, gate and down.
    shape = job.shape
    widths = shape.hidden + 2 * shape.query_width + shape.kv_width + shape.mlp
    scattered = 2 * job.hidden_bytes / tensor if tensor > 1 else 0
    copies = job.casts_directly * job.config.training.compile * job.block_parameters
    return (
        (widths * job.tokens / tensor + copies) * job.compute_bytes + job.hidden_bytes + scattered
    )


def saved_by_blocks(job: PlacedJob, blocks: range) -> float:
    if job.config.activation_offload.mode == "full":
        return 0
    recomputed = job.recomputed(blocks)
    kept = (len(blocks) - recomputed) * saved_by_block(job)
    return kept + recomputed * saved_by_recomputed_block(job)


def saved_by_loss(job: PlacedJob) -> float:
    """Return the bytes of the last norm's values, and of the fused loss's two early gradients."""
    norm = (FLOAT32 + job.compute_bytes) * job.tokens * job.shape.hidden / job.layout.tensor
    tokens, ids = _loss_sizes(job)
    each = norm + (tokens + ids) * job.shape.hidden * job.compute_bytes
    # An extra layer of [mtp] has all that again, after two norms and its projection's input.
    return each + job.shape.mtp_layers * (
        each + 2 * norm + 2 * job.hidden_bytes / job.layout.tensor
    )


def in_backward_of_block(job: PlacedJob) -> float:
    """Return the bytes of all a block's activations, and of the gradients within its MLP."""
    gradients = 2 * job.shape.mlp * job.tokens * job.compute_bytes / job.layout.tensor
    gradients += 2 * job.routed_bytes
    return saved_by_block(job) + gradients + 2 * job.hidden_bytes / job.layout.tensor


def awaiting_weight_pass(job: PlacedJob) -> float:
    """Return the bytes of a block's output gradients that a zero-bubble schedule uses later."""
    shape = job.shape
    widths = shape.query_width + 2 * shape.kv_width + 2 * shape.mlp
    return widths * job.tokens * job.compute_bytes / job.layout.tensor + 2 * job.hidden_bytes


def loss_scratch(job: PlacedJob) -> float:
    """Return the bytes that the fused loss needs only while it works on a chunk of logits."""
    tokens, ids = _loss_sizes(job)
    logits, head = min(tokens * ids, CHUNK_LOGITS), ids * job.shape.hidden
    size = job.compute_bytes
    # Compiled, a logit's gradient takes its place. Eagerly there are two float32 values beside it.
    per_logit = size if job.config.training.compile else size + FLOAT32 * (1 + (size < FLOAT32))
    # The head's gradient is summed in float32, in place of the copy that is counted as saved.
    scratch = head * (FLOAT32 - size) + max(logits * per_logit, (logits + head) * size)
    if job.casts_directly or (
        job.layout.tensor > 1 and job.config.parallelism.disable_loss_parallel
    ):
        scratch += head * size
    if job.teacher:  # Its hidden states, and a chunk of its logits.
        scratch += job.teacher.job.hidden_bytes + logits * size
    return scratch + job.hidden_bytes


def _loss_sizes(job: PlacedJob) -> tuple[float, float]:
    """Return the two sides of one rank's logits: its tokens, and its part of the vocabulary."""
    if job.config.parallelism.disable_loss_parallel:
        return job.tokens / job.layout.tensor, job.shape.vocab
    return job.tokens, job.shape.vocab / job.layout.tensor
