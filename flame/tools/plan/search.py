"""Trying every layout of a job on a cluster, each with the settings that suit it best."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from flame.config.layout import DEGREE_KEYS, Layout, divisors
from flame.config.schema import JobConfig, ParallelismConfig, PipelineSchedule, RecomputeConfig
from flame.errors import UserError
from flame.families.shape import Shape
from flame.families.splitting import split_axes, teachers_layout
from flame.models.check.before_launch import check_split
from flame.tools.plan.job import GIB, PlacedJob
from flame.tools.plan.memory import Memory, estimate_memory
from flame.tools.plan.speed import Hardware, Traffic, estimate_traffic, step_seconds

# The rest is for what is no tensor: the CUDA context, NCCL's buffers and fragmentation.
USABLE_MEMORY = 0.9
# From the fastest to the smallest.
RECOMPUTATIONS = (
    RecomputeConfig(),
    RecomputeConfig(mode="selective"),
    RecomputeConfig(mode="full"),
)


@dataclass(frozen=True)
class Estimate:
    """What a job costs on one layout. Each figure is that of the rank where it is worst."""

    job: PlacedJob
    memory: Memory
    traffic: Traffic
    seconds: float
    fits: bool


def ranked(estimates: Sequence[Estimate]) -> list[Estimate]:
    """Sort estimates: those that fit by speed, and then the rest. A smaller peak breaks ties."""
    fastest = fastest_of(estimates)

    def place(option: Estimate) -> tuple[float, float]:
        return round(option.seconds / fastest, 2) if option.fits else math.inf, option.memory.peak

    return sorted(estimates, key=place)


def fastest_of(estimates: Sequence[Estimate]) -> float:
    """Return the shortest step time among the layouts that fit, or among all if none does."""
    fitting = [option for option in estimates if option.fits]
    return min((option.seconds for option in fitting or estimates), default=1)


def estimate(job: PlacedJob, cluster: Hardware) -> Estimate:
    """Estimate the memory, the traffic and the step time of a job on its layout."""
    # Between the ends, an earlier rank with as many blocks needs at least as much.
    fullest = max(job.ranks, key=lambda rank: rank.blocks)
    ranks = [job.ranks[index] for index in {0, fullest.index, len(job.ranks) - 1}]
    memory = max(map(estimate_memory, ranks), key=lambda memory: memory.peak)
    traffics = [estimate_traffic(rank) for rank in ranks]
    return Estimate(
        job=job,
        memory=memory,
        traffic=max(traffics, key=lambda traffic: traffic.total),
        seconds=max(step_seconds(*pair, cluster) for pair in zip(ranks, traffics, strict=True)),
        fits=memory.peak <= USABLE_MEMORY * cluster.memory_gib * GIB,
    )


def search(
    config: JobConfig,
    shape: Shape,
    cluster: Hardware,
    ruled_out: Collection[str],
    teacher: Shape | None = None,
) -> list[Estimate]:
    """Return an estimate for each layout that uses no axis in `ruled_out`, the best first.

    `config` is a planned stage that states its training.global_batch_size. All layouts train on
    that batch, so they differ only in speed and memory.
    """
    found = []
    for layout in _layouts(cluster):
        if config.stage.global_rows % layout.replicas == 0:
            options = [
                option
                for parallelism in _ways_to_split(config, shape, layout, teacher)
                if split_axes(parallelism).keys().isdisjoint(ruled_out)
                for option in _options(config, parallelism, shape, layout, cluster, teacher)
            ]
            found += ranked(options)[:1]
    return ranked(found)


def _layouts(cluster: Hardware) -> Iterator[Layout]:
    for tensor in divisors(cluster.gpus):
        if tensor > cluster.gpus_per_node:
            return
        for pipeline in divisors(cluster.gpus // tensor):
            for context in divisors(cluster.gpus // (tensor * pipeline)):
                replicas = cluster.gpus // (tensor * pipeline * context)
                for shard in reversed(divisors(replicas)):
                    yield Layout(replicas // shard, shard, context, tensor, pipeline)


def _ways_to_split(
    config: JobConfig, shape: Shape, layout: Layout, teacher: Shape | None
) -> Iterator[ParallelismConfig]:
    """Yield a layout's variants that the model allows: by experts, method and schedule."""
    given = config.parallelism
    base = ParallelismConfig(
        **{key: getattr(layout, axis) for axis, key in DEGREE_KEYS.items()},
        fsdp_reshard_after_forward=given.fsdp_reshard_after_forward,
        disable_loss_parallel=given.disable_loss_parallel and layout.tensor > 1,
        enable_async_tensor_parallel=given.enable_async_tensor_parallel and layout.tensor > 1,
    )
    degrees = divisors(math.gcd(layout.expert_ranks, shape.experts or 1))
    ways = [replace(base, expert_parallel_degree=degree) for degree in degrees]
    if layout.context > 1:
        ways += [replace(way, context_parallel_rotate_method="ulysses") for way in ways]
    if layout.pipeline > 1:
        interleaved: PipelineSchedule = "Interleaved1F1B"
        ways += [replace(way, pipeline_parallel_schedule=interleaved) for way in ways]
    for way in ways:
        try:
            check_layout(shape, teacher, config.training.seq_len, way)
        except UserError:
            continue
        yield way


def check_layout(
    shape: Shape, teacher: Shape | None, seq_len: int, parallelism: ParallelismConfig
) -> None:
    """Refuse a layout that the model, or its teacher, cannot run on."""
    check_split(shape, seq_len, parallelism)
    if teacher:
        check_split(teacher, seq_len, teachers_layout(parallelism, bool(teacher.experts)))


def _options(
    config: JobConfig,
    parallelism: ParallelismConfig,
    shape: Shape,
    layout: Layout,
    cluster: Hardware,
    teacher: Shape | None,
) -> Iterator[Estimate]:
    """Yield ever larger microbatches while they fit, with the least recomputation that serves."""
    replica_rows = config.stage.global_rows // layout.replicas
    for recompute in RECOMPUTATIONS:
        has_fitted = False
        for rows in divisors(replica_rows):
            split = parallelism
            if layout.pipeline > 1:
                split = replace(parallelism, pipeline_parallel_microbatches=replica_rows // rows)
                rows = replica_rows
            training = replace(config.training, batch_size=rows, gradient_accumulation_steps=1)
            tried = replace(
                config, training=training, parallelism=split, activation_checkpoint=recompute
            )
            try:
                option = estimate(PlacedJob.of(tried, shape, cluster.gpus, teacher), cluster)
            except UserError:
                continue  # The schedule does not take this many microbatches.
            yield option
            if not option.fits:
                break
            has_fitted = True
        if has_fitted:
            return
