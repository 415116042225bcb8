"""A rough time for a step. It serves to rank layouts, and predicts no throughput."""

from dataclasses import dataclass

from flame.tools.plan.job import PipelineRank
from flame.tools.plan.traffic import Traffic

# A microbatch costs as if it had this many more tokens: small matmuls do not fill a GPU.
OVERHEAD_TOKENS = 256
# For each rank that a ring collective passes through.
HOP_SECONDS = 5e-6
# The share of FSDP's traffic that no prefetch hides.
UNHIDDEN_SHARE = 0.1


@dataclass(frozen=True)
class Hardware:
    """The defaults are round figures for H100 nodes. Speeds are of one GPU."""

    gpus: int
    memory_gib: float
    gpus_per_node: int = 8
    tflops: float = 500.0
    node_gb_s: float = 300.0
    network_gb_s: float = 40.0
    # What MFU is a share of: dense bfloat16.
    peak_tflops: float = 989.0

    def seconds_to_send(self, size: float, ranks: int, stride: int) -> float:
        """Within a group of `ranks` that lie `stride` apart."""
        speed = self.node_gb_s
        if ranks * stride > self.gpus_per_node:
            # A ring leaves a node through the network cards of all its ranks there.
            speed = min(speed, self.network_gb_s * max(self.gpus_per_node // stride, 1))
        return size / (speed * 1e9)

    def seconds_to_exchange(self, size: float, ranks: int) -> float:
        """An all-to-all among neighbours, which unlike a ring sends most of it to other nodes."""
        away = max(1 - self.gpus_per_node / ranks, 0)
        return size * max(1 / self.node_gb_s, away / self.network_gb_s) / 1e9


def step_seconds(rank: PipelineRank, traffic: Traffic, cluster: Hardware) -> float:
    job, layout = rank.job, rank.job.layout
    compute = _flops(rank) / (cluster.tflops * 1e12)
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
    head = 6 * shape.head_parameters
    block = (shape.flops_per_token(job.config.training.seq_len) - head) / shape.layers
    # The forward pass is a third of a block's work, and per operator about half of it is kept.
    again = rank.recomputed_blocks / (6 if job.recomputes_per_op else 3)
    per_token = (rank.blocks + again) * block + rank.is_last * head
    return job.microbatches * (job.tokens + OVERHEAD_TOKENS) * per_token / job.layout.tensor
