"""Estimates of the bytes that a rank sends in a step, and from them a rough step time.

The time serves to rank layouts. It predicts no throughput.
"""

from dataclasses import astuple, dataclass

from flame.tools.plan.job import PipelineRank, PlacedJob

# A microbatch costs as if it had this many more tokens: small matmuls do not fill a GPU.
OVERHEAD_TOKENS = 256
# For each rank that a ring collective passes through.
HOP_SECONDS = 5e-6
# The share of FSDP's traffic that no prefetch hides.
UNHIDDEN_SHARE = 0.1


@dataclass(frozen=True)
class Hardware:
    """The GPUs and their links. Speeds are those of one GPU, and default to an H100 node's."""

    gpus: int
    memory_gib: float
    gpus_per_node: int = 8
    tflops: float = 500.0
    node_gb_s: float = 300.0
    network_gb_s: float = 40.0
    # What MFU is a share of: dense bfloat16.
    peak_tflops: float = 989.0

    def seconds_to_send(self, size: float, ranks: int, stride: int) -> float:
        """Return the time to send `size` bytes round a ring of `ranks` that lie `stride` apart."""
        speed = self.node_gb_s
        if ranks * stride > self.gpus_per_node:
            # A ring leaves a node through the network cards of all its ranks there.
            speed = min(speed, self.network_gb_s * max(self.gpus_per_node // stride, 1))
        return size / (speed * 1e9)

    def seconds_to_exchange(self, size: float, ranks: int) -> float:
        """Return the time of an all-to-all, which unlike a ring sends most to other nodes."""
        away = max(1 - self.gpus_per_node / ranks, 0)
        return size * max(1 / self.node_gb_s, away / self.network_gb_s) / 1e9


@dataclass(frozen=True)
class Traffic:
    """The bytes that one rank sends in a step, along each axis of the mesh."""

    replicate: float
    shard: float
    context: float
    tensor: float
    pipeline: float
    # The experts' weights, and the tokens that go to them.
    expert_shard: float
    expert: float

    @property
    def total(self) -> float:
        return sum(astuple(self))


def estimate_traffic(rank: PipelineRank) -> Traffic:
    axes = (_replicate, _shard, _context, _tensor, _pipeline, _expert_shard, _expert)
    sent = [along(rank) for along in axes]
    if rank.job.teacher:
        sent = list(map(sum, zip(sent, astuple(_of_teacher(rank.job.teacher)), strict=True)))
    return Traffic(*sent)


def _of_teacher(rank: PipelineRank) -> Traffic:
    """Return what a teacher sends: it gathers its weights, and has no backward pass."""
    job = rank.job
    gathers = job.microbatches * job.compute_bytes * (not job.never_reshards)
    dense = rank.blocks * job.dense_parameters + rank.has_own_embedding * job.head_parameters
    return Traffic(
        replicate=0,
        shard=gathers * dense * _ring(job.weight_ranks),
        context=_context(rank) / 2,
        tensor=_tensor(rank) / 2,
        pipeline=0,
        expert_shard=gathers * rank.blocks * job.expert_parameters * _ring(job.expert_shards),
        expert=_expert(rank) / 2,
    )


def _ring(ranks: int) -> float:
    """Return the share of a whole tensor that each rank sends to gather or to scatter it."""
    return (ranks - 1) / ranks


def _replicate(rank: PipelineRank) -> float:
    job = rank.job
    # A pipeline schedule reduces at the end of every microstep.
    times = job.batch.accumulation if job.layout.pipeline > 1 else 1
    shard = rank.parameters / job.weight_ranks * job.reduce_bytes
    return times * 2 * _ring(job.layout.replicate) * shard


def _shard(rank: PipelineRank) -> float:
    job = rank.job
    head = rank.is_last * job.head_parameters * job.compute_bytes
    embedding = rank.has_own_embedding * job.head_parameters * job.compute_bytes
    gathered = _rounds(job) * (_gathers(job) * embedding + head)
    reduced = job.batch.accumulation * rank.end_parameters * job.reduce_bytes
    return _ring(job.weight_ranks) * (_of_blocks(rank, job.dense_parameters) + gathered + reduced)


def _rounds(job: PlacedJob) -> int:
    """Return how many of a step's microsteps begin with no weight gathered."""
    return job.batch.accumulation if job.reshards or job.layout.pipeline > 1 else 1


def _gathers(job: PlacedJob) -> int:
    """Return how often a microstep gathers a weight: if resharded, again for each backward."""
    return 1 + job.reshards * job.batch.pipeline_microbatches


def _of_blocks(rank: PipelineRank, parameters: float) -> float:
    """Return the bytes that FSDP gathers and reduces in a step, if each block has `parameters`."""
    job = rank.job
    kept = job.reshards and job.layout.pipeline == 1  # The last block.
    gathered = _rounds(job) * (_gathers(job) * rank.blocks - kept) * job.gathered_block_bytes
    return parameters * (gathered + job.batch.accumulation * rank.blocks * job.reduce_bytes)


def _expert_shard(rank: PipelineRank) -> float:
    job = rank.job
    return _ring(job.expert_shards) * _of_blocks(rank, job.expert_parameters)


def _expert(rank: PipelineRank) -> float:
    """Return the bytes of the tokens that go to experts and back, if routing is even."""
    job = rank.job
    exchanges = 2 * (2 * rank.blocks + rank.recomputed_blocks)
    return job.microbatches * exchanges * _ring(job.layout.expert) * job.routed_bytes


def _context(rank: PipelineRank) -> float:
    job = rank.job
    width = 2 * (job.shape.query_width + job.shape.kv_width)
    if job.gathers_keys:
        width = 2 * job.shape.kv_width * job.layout.context
    exchange = width * job.tokens * job.compute_bytes / job.layout.tensor
    passes = 2 * rank.blocks + rank.recomputed_blocks
    return job.microbatches * passes * _ring(job.layout.context) * exchange


def _tensor(rank: PipelineRank) -> float:
    job = rank.job
    # Attention and the MLP each gather and scatter, in both passes. Recomputing stops short of
    # the last scatter, and per operator it keeps the first too.
    collectives = 8 * rank.blocks + (2 if job.recomputes_per_op else 3) * rank.recomputed_blocks
    at_loss = job.hidden_bytes
    if job.config.parallelism.disable_loss_parallel:
        at_loss = job.shape.head_parameters * job.compute_bytes
    microbatch = (collectives + 2 * rank.is_first) * job.hidden_bytes + 2 * rank.is_last * at_loss
    return job.microbatches * _ring(job.layout.tensor) * microbatch


def _pipeline(rank: PipelineRank) -> float:
    job = rank.job
    sends = 2 * len(rank.stages) - rank.is_first - rank.is_last
    carried = job.microbatches * sends * job.hidden_bytes / job.layout.tensor
    is_one_end = rank.is_first != rank.is_last
    is_shared = job.shape.tied or job.shape.mtp_layers > 0
    tied = is_shared * is_one_end * 4 * job.head_parameters / job.weight_ranks
    return carried + tied


def step_seconds(rank: PipelineRank, traffic: Traffic, cluster: Hardware) -> float:
    """Return a rough time for a step on this rank: compute, traffic and pipeline bubble."""
    job, layout = rank.job, rank.job.layout
    flops = _flops(rank) + (_flops(job.teacher) / 3 if job.teacher else 0)
    compute = flops / (cluster.tflops * 1e12)
    inner = layout.tensor * layout.context
    stage_ranks = inner * layout.replicas
    busy = (
        compute
        + cluster.seconds_to_send(traffic.tensor, layout.tensor, 1)
        + cluster.seconds_to_send(traffic.context, layout.context, layout.tensor)
        + cluster.seconds_to_exchange(traffic.expert, layout.expert)
        + cluster.seconds_to_send(traffic.pipeline, layout.pipeline, stage_ranks)
    )
    hops = 8 * (layout.tensor - 1) + 2 * (layout.context - 1) + 4 * (layout.expert - 1)
    busy += job.microbatches * rank.blocks * hops * HOP_SECONDS

    weights = cluster.seconds_to_send(traffic.shard, job.weight_ranks, layout.tensor)
    weights += cluster.seconds_to_send(traffic.expert_shard, job.expert_shards, layout.expert)
    weights += cluster.seconds_to_send(traffic.replicate, layout.replicate, inner * layout.shard)
    hops = 3 * job.batch.accumulation * (job.weight_ranks - 1) + 2 * (layout.replicate - 1)
    weights += rank.blocks * hops * HOP_SECONDS
    if layout.pipeline == 1:
        return max(busy + UNHIDDEN_SHARE * weights, weights)
    # A pipeline idles while it fills and drains, and reduces only once it has drained.
    idle = (layout.pipeline - 1) / (job.batch.pipeline_microbatches * len(rank.stages))
    return busy * (1 + idle) + weights


def _flops(rank: PipelineRank) -> float:
    job, shape = rank.job, rank.job.shape
    head = 6 * shape.head_parameters * (1 + shape.mtp_layers)
    blocks = shape.layers + shape.mtp_layers
    block = (shape.flops_per_token(job.config.training.seq_len) - head) / blocks
    # The forward pass is a third of a block's work, and per operator about half of it is kept.
    again = rank.recomputed_blocks / (6 if job.recomputes_per_op else 3)
    per_token = (rank.blocks + again) * block + rank.is_last * head
    return job.microbatches * (job.tokens + OVERHEAD_TOKENS) * per_token / job.layout.tensor
