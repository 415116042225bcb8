"""What `flame plan` prints: a table of layouts for each stage, and a recipe with the best."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from flame.checkpoint.start import MissingCheckpoint
from flame.config.keys import KEYS
from flame.config.layout import nearest_multiples
from flame.config.notices import recomputes_per_weight_pass
from flame.config.schema import JobConfig, ParallelismConfig
from flame.config.stages import naming, stage_configs
from flame.config.task_schema import require_feature
from flame.config.writing import to_toml
from flame.data.stream.packer import longest_segment
from flame.engine.plan import RunPlan, from_scratch, plan_run
from flame.errors import FlameError, UserError
from flame.families.family import Axis
from flame.families.model_config import read_model_fields
from flame.families.shape import Shape, is_described
from flame.models.check.before_launch import check_heads
from flame.models.check.teacher import naming_teacher, teacher_job
from flame.tools.plan.disk import estimate_disk
from flame.tools.plan.job import GIB, PlacedJob
from flame.tools.plan.search import (
    USABLE_MEMORY,
    Estimate,
    check_layout,
    estimate,
    fastest_of,
    search,
)
from flame.tools.plan.speed import Hardware
from flame.tools.tables import table_lines

logger = logging.getLogger(__name__)

SHOWN_FITTING, SHOWN_TOO_LARGE = 12, 4
HEADER = (
    *("fits", "rep", "shard", "cp", "tp", "pp", "ep", "rows", "recompute"),
    *("weights", "grads", "optim", "activ", "peak", "sent", "time"),
)
LEGEND = (
    "rep to ep: the degrees (u: ulysses; i: interleaved). rows: of a microbatch.",
    "weights to peak: GiB on the fullest GPU; the parts are not all at their largest at once.",
    "sent: GiB that a GPU sends in a step. time: a rough step time, against the fastest.",
)
_BATCH_FIELDS = ("global_batch_size", "batch_size", "gradient_accumulation_steps")
_LAYOUT_KEYS = [
    *(f"training.{field}" for field in _BATCH_FIELDS),
    *(name for name in KEYS if name.startswith(("parallelism.", "activation_checkpoint."))),
]


class Models(NamedTuple):
    """The sizes of a job's model and of any teacher, and why they cannot use some parallel axes."""

    shape: Shape
    faults: Mapping[Axis, str]
    teacher: Shape | None = None

    @classmethod
    def of(cls, job: JobConfig, tensor_degree: int) -> "Models":
        shape, faults = shape_of(job, tensor_degree)
        if not job.distill.teacher:
            return cls(shape, faults)
        with naming_teacher(job):
            teacher, own = shape_of(
                teacher_job(job.with_section(ParallelismConfig())), tensor_degree
            )
        of_teacher = {axis: f"in the teacher, {fault}" for axis, fault in own.items()}
        if not teacher.experts:
            of_teacher.pop("expert", None)
        return cls(shape, {**of_teacher, **faults}, teacher)

    def flops_per_token(self, length: int) -> float:
        forward = self.teacher.flops_per_token(length) / 3 if self.teacher else 0
        return self.shape.flops_per_token(length) + forward


def plan_layouts(
    config: JobConfig, cluster: Hardware, stage: str | None, mfu: float, shows_all: bool
) -> Iterator[str]:
    """Yield the command's output: the estimates as TOML comments, and then the recipe.

    If a stage fits in no layout, this raises between the two, so the user still sees the table.
    With `stage`, only that stage is given a new layout. `mfu` is assumed for the duration.
    """
    _check(config, stage)
    plan = _run_plan(config, cluster.gpus)
    shapes = _shapes(plan.jobs, cluster)
    # Another layout must not change a stage's rows.
    jobs = [
        job.with_section(replace(job.training, global_batch_size=job.stage.global_rows))
        for job in plan.jobs
    ]
    chosen = [job for job in jobs if stage in (None, job.stage.name)]
    shape = shapes[0].shape
    flops = cluster.gpus * cluster.peak_tflops * 1e12 * mfu
    step_seconds = [
        job.stage.step_tokens * own.flops_per_token(longest_segment(job.training)) / flops
        for job, own in zip(jobs, shapes, strict=True)
    ]
    lines = [
        f"Estimates, not measurements: {shape.parameters:,} parameters on {cluster.gpus} x "
        f"{cluster.memory_gib:g} GiB.",
        _duration(chosen, step_seconds, cluster, mfu),
        estimate_disk(jobs, shape, step_seconds).describe(),
    ]
    best = {}
    for job in chosen:
        with naming(plan.stage_of(job)):
            best[job.stage_index], listed = _layouts(
                job, shapes[job.stage_index], cluster, shows_all
            )
        lines += ["", *listed]
    # As comments, so that the whole output can be saved as a recipe.
    yield "".join(f"# {line}".rstrip() + "\n" for line in [*lines, "", *LEGEND])
    for index, option in best.items():
        with naming(plan.stage_of(jobs[index])):
            _require_fit(option)
        jobs[index] = option.job.config
    yield f"\n# The job on the first row's layout{', by stage' * bool(config.stages)}:\n"
    yield to_toml(_with_layouts(config, jobs), only_changes=True)


def _check(config: JobConfig, stage: str | None) -> None:
    """Refuse a job that has no estimates, and a `--stage` that names no stage."""
    require_feature(config.job.task, "language_model", "flame plan")
    if config.lora.rank:
        raise UserError(
            "flame plan has no estimates for LoRA. Those for --lora.rank 0 are an upper bound."
        )
    names = [each.name for each in config.stages]
    if stage is not None and stage not in names:
        cure = f"Name one of {', '.join(names)}" if names else "It has no stages: leave it out"
        raise UserError(f"--stage is {stage!r}, but the recipe has no such stage. {cure}.")
    if config.optimizer.name == "Muon":
        logger.info("A GPU's figures are AdamW's. Muon keeps less state, and takes longer a step.")
    for notice in config.notices:
        logger.info("%s", notice)


def _run_plan(config: JobConfig, gpus: int) -> RunPlan:
    """Resolve the run's stages, with the steps and the global batch of each.

    Where the batch depends on the number of ranks, a run that has begun keeps its first one.
    """
    if not all(job.training.global_batch_size for job in stage_configs(config)):
        with suppress(MissingCheckpoint):  # A branch may be planned before its parent has saved.
            return plan_run(config, gpus)
    return plan_run(config, gpus, from_scratch)


def _shapes(jobs: Sequence[JobConfig], cluster: Hardware) -> list[Models]:
    """Return each stage's models.

    A stage may change the model's attention windows. Most change nothing, and measuring a model can
    take seconds, so neighbours with the same model share a result.
    """
    shapes = []
    for _, alike in groupby(jobs, lambda job: (job.model, job.distill.teacher)):
        first, *others = alike
        shapes += [Models.of(first, min(cluster.gpus, cluster.gpus_per_node))] * (1 + len(others))
    for axis, fault in shapes[0].faults.items():
        if axis != "expert":
            logger.info("No layout has %s parallelism: %s.", axis, fault.rstrip("."))
    return shapes


def _layouts(
    job: JobConfig, models: Models, cluster: Hardware, shows_all: bool
) -> tuple[Estimate, list[str]]:
    """Return a stage's best layout, and the lines that list its layouts."""
    stage, rows, length = job.stage, job.stage.global_rows, job.training.seq_len
    estimates = search(job, models.shape, cluster, models.faults, models.teacher)
    if not estimates:
        raise UserError(
            f"No layout shares a global batch of {rows} rows of {length} tokens among "
            f"{cluster.gpus} GPUs. Set training.global_batch_size to "
            f"{nearest_multiples(rows, cluster.gpus)}."
        )
    fitting = sum(option.fits for option in estimates)
    shown = estimates[: min(fitting, SHOWN_FITTING)] + estimates[fitting:][:SHOWN_TOO_LARGE]
    shown = estimates if shows_all else shown
    return estimates[0], [
        f"Stage {stage.name}: " * bool(stage.name)
        + f"{stage.end - stage.start:,} steps, each of {rows} rows of {length} tokens.",
        *(
            [f"With a teacher of {models.teacher.parameters:,} parameters."]
            if models.teacher
            else []
        ),
        f"{fitting} of {len(estimates)} layouts fit in {USABLE_MEMORY:.0%} of the memory."
        + (" --all lists them all." if len(shown) < len(estimates) else ""),
        *_table(shown, _as_given(job, models, cluster)),
    ]


def _require_fit(best: Estimate) -> None:
    if not best.fits:
        raise FlameError(
            f"No layout fits: the smallest needs about {best.memory.peak / GIB / USABLE_MEMORY:.1f}"
            " GiB a GPU. Use more GPUs, a shorter training.seq_len, or training.enable_cpu_offload."
        )


def shape_of(config: JobConfig, tensor_degree: int) -> tuple[Shape, Mapping[Axis, str]]:
    """Return the model's sizes, and for each parallel axis that it cannot use, the reason.

    A described family's sizes are read from its config. Any other model is built and run.
    """
    model_fields = read_model_fields(config.model)
    if is_described(model_fields):
        check_heads(shape := Shape.from_fields(model_fields))
        return shape.with_mtp(config.mtp.layers), {}
    from flame.models.check.derive import measure_config

    return measure_config(model_fields, config, tensor_degree)


def _duration(
    jobs: Sequence[JobConfig], step_seconds: Sequence[float], cluster: Hardware, mfu: float
) -> str:
    """Return a sentence on how long these stages take, and how many GPU-hours."""
    tokens, hours = 0, 0.0
    for job in jobs:
        steps = job.stage.end - job.stage.start
        tokens += steps * job.stage.step_tokens
        hours += steps * step_seconds[job.stage_index] / 3600
    return (
        f"At {mfu:.0%} MFU: {tokens / hours / 3600:,.0f} tokens/s, so {hours / 24:,.1f} days and "
        f"{hours * cluster.gpus:,.0f} GPU-hours for {tokens:,} tokens."
    )


def warn_if_too_large(config: JobConfig, gpus: int, memory_gib: float) -> None:
    """Warn if the job's own layout is estimated not to fit. One with no estimate passes."""
    if config.job.task != "causal_lm" or config.lora.rank or recomputes_per_weight_pass(config):
        return
    with suppress(UserError):
        shape, _, teacher = Models.of(config, 1)
        found = estimate(PlacedJob.of(config, shape, gpus, teacher), Hardware(gpus, memory_gib))
        if found.memory.peak > memory_gib * GIB:
            logger.warning(
                "%s needs about %.0f GiB on a GPU, so it will not fit in %g GiB "
                "(slurm.gpu_memory_gib). "
                "`flame plan --gpus %d --memory %g` lists the layouts that do.",
                f"Stage {config.stage.name}" if config.stage.name else "The job",
                *(found.memory.peak / GIB, memory_gib, gpus, memory_gib),
            )


def _as_given(config: JobConfig, models: Models, cluster: Hardware) -> Estimate | None:
    """Return the estimate for the job's own layout, or log why it has none."""
    own = f"Stage {config.stage.name}'s own layout" if config.stage.name else "The job's own layout"
    if recomputes_per_weight_pass(config):
        logger.info("%s is left out: zero-bubble recomputation has no estimate.", own)
        return None
    try:
        shape, _, teacher = models
        check_layout(shape, teacher, config.training.seq_len, config.parallelism)
        return estimate(PlacedJob.of(config, shape, cluster.gpus, teacher), cluster)
    except UserError as error:
        logger.info("%s is left out. %s", own, error)
        return None


def _table(estimates: Sequence[Estimate], own: Estimate | None) -> list[str]:
    """Return a line for each estimate, and one for `own`, the job's layout as it was given."""
    fastest = fastest_of(estimates)
    rows = [HEADER, *(_cells(each, fastest) for each in estimates)]
    if own is not None:
        rows.append((*_cells(own, fastest), "as given"))
    return table_lines(rows, right=range(len(HEADER)), gap=1)


def _cells(option: Estimate, fastest: float) -> tuple[str, ...]:
    job, layout, memory = option.job, option.job.layout, option.memory
    recompute = job.config.activation_checkpoint
    every = recompute.selective_ac_option
    selective = "op" if every == "op" else f"1/{every}"
    is_interleaved = layout.pipeline > 1 and job.config.parallelism.is_interleaved
    sizes = (memory.weights, memory.gradients, memory.optimizer, memory.activations, memory.peak)
    return (
        "yes" if option.fits else "no",
        str(layout.replicate),
        str(layout.shard),
        f"{layout.context}{'u' * job.trades_heads}",
        str(layout.tensor),
        f"{layout.pipeline}{'i' * is_interleaved}",
        str(layout.expert),
        str(job.batch.microstep_rows // job.batch.pipeline_microbatches),
        selective if recompute.mode == "selective" else recompute.mode,
        *(f"{size / GIB:.1f}" for size in (*sizes, option.traffic.total)),
        f"{option.seconds / fastest:.2f}",
    )


def _with_layouts(recipe: JobConfig, jobs: Sequence[JobConfig]) -> JobConfig:
    """Return the recipe with the layouts of `jobs`, which has one job for each stage.

    Each job must state its global batch, which a new layout would otherwise change. The first
    layout stands outside the stages, and a later stage has only what changes.
    """
    first = jobs[0]
    batch = {field: getattr(first.training, field) for field in _BATCH_FIELDS}
    stages, before = [], _layout_of(first)
    for stage, job in zip(recipe.stages, jobs, strict=False):
        layout = _layout_of(job)
        changes = {name: value for name, value in stage.changes.items() if name not in layout}
        changes |= {name: value for name, value in layout.items() if value != before[name]}
        stages.append(replace(stage, changes=changes))
        before = layout
    return replace(
        recipe,
        training=replace(recipe.training, **batch),
        parallelism=first.parallelism,
        activation_checkpoint=first.activation_checkpoint,
        stages=tuple(stages),
    )


def _layout_of(job: JobConfig) -> dict[str, Any]:
    return {name: KEYS[name].value_in(job) for name in _LAYOUT_KEYS}
