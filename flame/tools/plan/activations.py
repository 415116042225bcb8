"""The bytes that one microbatch keeps for its backward pass, on one rank."""

from flame.tools.plan.job import FLOAT32, PlacedJob

# As the fused loss has it on a GPU. A test keeps the two equal.
CHUNK_LOGITS = 2**28


def saved_by_block(job: PlacedJob) -> float:
    """Without recomputation."""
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
    """The last norm's values, and the two gradients that the fused loss makes in advance."""
    norm = (FLOAT32 + job.compute_bytes) * job.tokens * job.shape.hidden / job.layout.tensor
    tokens, ids = _loss_sizes(job)
    return norm + (tokens + ids) * job.shape.hidden * job.compute_bytes


def in_backward_of_block(job: PlacedJob) -> float:
    """All of a block's values, kept or recomputed, and the gradients within its MLP."""
    gradients = 2 * job.shape.mlp * job.tokens * job.compute_bytes / job.layout.tensor
    gradients += 2 * job.routed_bytes
    return saved_by_block(job) + gradients + 2 * job.hidden_bytes / job.layout.tensor


def awaiting_weight_pass(job: PlacedJob) -> float:
    """The gradients of a block's linear outputs, which a zero-bubble schedule uses later."""
    shape = job.shape
    widths = shape.query_width + 2 * shape.kv_width + 2 * shape.mlp
    return widths * job.tokens * job.compute_bytes / job.layout.tensor + 2 * job.hidden_bytes


def loss_scratch(job: PlacedJob) -> float:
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
    return scratch + job.hidden_bytes


def _loss_sizes(job: PlacedJob) -> tuple[float, float]:
    """The tokens and the ids of one rank's logits."""
    if job.config.parallelism.disable_loss_parallel:
        return job.tokens / job.layout.tensor, job.shape.vocab
    return job.tokens, job.shape.vocab / job.layout.tensor
