"""Estimates as lines of text."""

from collections.abc import Sequence

from flame.tools.plan.search import Estimate, fastest_of

GIB = 2**30
HEADER = (
    *("fits", "rep", "shard", "cp", "tp", "pp", "ep", "rows", "recompute"),
    *("weights", "grads", "optim", "activ", "peak", "sent", "time", ""),
)
LEGEND = (
    "rep to ep: the degrees (u: ulysses; i: interleaved). rows: of a microbatch.",
    "weights to peak: GiB on the fullest GPU; the parts are not all at their largest at once.",
    "sent: GiB that a GPU sends in a step. time: a rough step time, against the fastest.",
)


def table(estimates: Sequence[Estimate], own: Estimate | None) -> list[str]:
    """`own` is the job as it was given."""
    fastest = fastest_of(estimates)
    rows = [HEADER, *((*_cells(estimate, fastest), "") for estimate in estimates)]
    if own is not None:
        rows.append((*_cells(own, fastest), "as given"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [" ".join(map(str.rjust, row, widths)).rstrip() for row in rows]


def _cells(estimate: Estimate, fastest: float) -> tuple[str, ...]:
    job, layout, memory = estimate.job, estimate.job.layout, estimate.memory
    recompute = job.config.activation_checkpoint
    every = recompute.selective_ac_option
    is_interleaved = layout.pipeline > 1 and job.config.parallelism.is_interleaved
    sizes = (memory.weights, memory.gradients, memory.optimizer, memory.activations, memory.peak)
    return (
        "yes" if estimate.fits else "no",
        str(layout.replicate),
        str(layout.shard),
        f"{layout.context}{'u' * job.trades_heads}",
        str(layout.tensor),
        f"{layout.pipeline}{'i' * is_interleaved}",
        str(layout.expert),
        str(job.batch.microstep_rows // job.batch.pipeline_microbatches),
        recompute.mode
        if recompute.mode != "selective"
        else "op"
        if every == "op"
        else f"1/{every}",
        *(f"{size / GIB:.1f}" for size in (*sizes, estimate.traffic.total)),
        f"{estimate.seconds / fastest:.2f}",
    )
