"""`JobConfig`: a frozen dataclass for each section, and the stages. The training keys are here."""

import math
import re
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, Literal, TypeVar, get_type_hints

from flame.config.data import DataConfig, ValidationConfig
from flame.config.distill import DistillConfig
from flame.config.launch import CommConfig, JobSection, SlurmConfig
from flame.config.model import (
    ExperimentalConfig,
    Float8Config,
    LoraConfig,
    ModelConfig,
    MoeConfig,
    MtpConfig,
)
from flame.config.option import option
from flame.config.outputs import CheckpointConfig, MetricsConfig, ProfilingConfig
from flame.config.scaling import InitConfig, ScalingConfig, role_decay, role_rate
from flame.errors import UserError

Section = TypeVar("Section")
PipelineSchedule = Literal["GPipe", "1F1B", "Interleaved1F1B", "InterleavedZeroBubble"]


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    name: str = option(
        "AdamW",
        "AdamW, Adam, Muon (with AdamW for all but the blocks' matrices), or one from job.plugins.",
    )
    lr: float = option(8e-4, "The peak learning rate.", at_least=0)
    eps: float = option(1e-8, "Adam's epsilon.", above=0)
    beta1: float = option(0.9, "Adam's first beta, for the gradient's mean.", at_least=0, below=1)
    beta2: float = option(
        0.95, "Adam's second beta, for the squared gradient's mean.", at_least=0, below=1
    )
    momentum: float = option(0.95, "Muon's momentum.", at_least=0, below=1)
    weight_decay: float = option(0.1, "Weight decay; norms and biases get none.", at_least=0)
    implementation: Literal["fused", "foreach", "for-loop"] = option(
        "fused", "torch's implementation of the update."
    )
    groups: tuple[Any, ...] = option(
        (),
        "Parameter groups: tables of match (a regex), lr_scale and weight_decay. The first match "
        "wins.",
        split_at_commas=False,
    )
    options: dict[str, Any] = option({}, "Settings for an optimizer from job.plugins.")
    embedding_lr_scale: float = role_rate("the embedding, also where the head is tied to it")
    head_lr_scale: float = role_rate("the head. For a tied head, that of the final norm")
    output_lr_scale: float = role_rate("the weights that end each residual branch")
    router_lr_scale: float = role_rate("the routers of a mixture")
    vector_lr_scale: float = role_rate("norms, biases and other vectors")
    embedding_weight_decay: float | None = role_decay("the embedding")
    head_weight_decay: float | None = role_decay("an untied head")

    def __post_init__(self) -> None:
        for group in self.groups:
            _check_group(group)


def _check_group(group: Any) -> None:
    numbers = ("lr_scale", "weight_decay")
    if not isinstance(group, dict) or not {"match"} < set(group) <= {"match", *numbers}:
        raise UserError(
            f"optimizer.groups: {group} must be a table of match, and lr_scale or weight_decay."
        )
    for name in group.keys() & numbers:
        if type(group[name]) not in (int, float) or not 0 <= group[name] < math.inf:
            raise UserError(f"optimizer.groups: {name} must be a number of at least 0, in {group}.")
    try:
        re.compile(group["match"])
    except (re.error, TypeError) as error:
        raise UserError(f"optimizer.groups: {group['match']!r} is not a regex: {error}.") from None


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    warmup_steps: int = option(200, "Steps of linear learning rate warmup.", at_least=0)
    warmup_fraction: float | None = option(
        None, "Warmup as a fraction of the steps, in place of warmup_steps.", at_least=0, at_most=1
    )
    decay_type: Literal["linear", "sqrt", "cosine", "constant"] = option(
        "linear", "The shape of the learning rate decay."
    )
    decay_ratio: float | None = option(
        None,
        "Decay over only this last fraction of the steps (WSD). Unset: all after warmup.",
        at_least=0,
        at_most=1,
    )
    decay_steps: int | None = option(
        None, "Decay over only this many last steps, in place of decay_ratio.", at_least=0
    )
    lr_min: float = option(
        0.0, "The final learning rate, as a fraction of optimizer.lr.", at_least=0, at_most=1
    )
    shared: bool = option(False, "In a later stage: continue the schedule of the stage before.")


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(DataConfig):
    batch_size: int = option(
        8,
        "The batch size per device: rows in one forward pass of a data-parallel rank.",
        at_least=1,
    )
    gradient_accumulation_steps: int = option(
        1, "Forward and backward passes in each optimizer step.", at_least=1
    )
    global_batch_size: int | None = option(
        None,
        "Rows in each step, over all ranks; sets the accumulation. Unset: batch_size x ranks x "
        "accumulation, kept on a resume.",
        at_least=1,
    )
    steps: int = option(10000, "Optimizer steps in the run.", at_least=1)
    tokens: int | None = option(
        None,
        "The run's length in tokens, in place of steps. Padding counts.",
        at_least=1,
        needs="row_length",
    )
    epochs: float | None = option(
        None,
        "The run's length in passes over the data, in place of steps.",
        above=0,
        needs="language_model",
    )
    flops: float | None = option(
        None,
        "The run's length in FLOPs of the forward and backward passes, in place of steps.",
        above=0,
        needs="language_model",
    )
    stop_at_step: int | None = option(
        None, "Save and stop at this step, with no export.", at_least=1
    )
    max_norm: float = option(1.0, "Gradient clipping: the largest global norm. 0: off.", at_least=0)
    z_loss: float = option(
        0.0, "Weight of the z-loss, which keeps the logits small.", at_least=0, needs="logits"
    )
    skip_nan_inf: bool = option(
        False, "Skip a step whose loss or gradient is NaN or inf, and do not end the run."
    )
    skip_spike_factor: float | None = option(
        None,
        "Skip a step whose gradient norm spikes to this many times the recent median.",
        above=1,
    )
    skip_spike_window: int = option(32, "How many steps that median covers.", at_least=2)
    max_consecutive_skips: int = option(
        20, "End the run after this many skipped steps in a row.", at_least=1
    )
    skip_batches: tuple[str, ...] = option(
        (), "Ranges of batches to pass over, such as 82-120. Later steps take those that follow."
    )
    max_rollbacks: int = option(
        0,
        "How often a run that diverges goes back to a sound checkpoint and skips the batches to "
        "blame.",
        at_least=0,
    )
    deterministic: bool = option(False, "Use deterministic GPU kernels, for bitwise resumes.")
    compile: bool = option(False, "Compile each block and the loss with torch.compile.")
    compile_backend: Literal["inductor", "aot_eager"] = option(
        "inductor", "torch.compile's backend. aot_eager is for debugging."
    )
    gc_freq: int = option(50, "Steps between Python garbage collections.", at_least=1)
    mixed_precision_param: Literal["auto", "bfloat16", "float32"] = option(
        "auto", "The dtype of compute. Auto: bfloat16 on GPUs that have it, else float32."
    )
    mixed_precision_reduce: Literal["float32", "bfloat16"] = option(
        "float32", "The dtype in which ranks sum their gradients."
    )
    enable_cpu_offload: bool = option(
        False, "Keep weights, gradients and optimizer state in CPU memory."
    )


@dataclass(frozen=True, kw_only=True)
class ParallelismConfig:
    data_parallel_shard_degree: int = option(
        -1, "FSDP: ranks that shard the weights. -1: all that are left.", at_least=-1
    )
    data_parallel_replicate_degree: int = option(
        1, "DDP or HSDP: copies of the weights.", at_least=1
    )
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = option(
        "default",
        "Free gathered weights after the forward pass. Default: above 1.5B parameters or with "
        "CPU offload, unless pipelined.",
    )
    tensor_parallel_degree: int = option(
        1, "Tensor parallelism: ranks that split each matrix.", at_least=1, needs="split_layers"
    )
    disable_loss_parallel: bool = option(
        False, "Keep the whole output head on every tensor-parallel rank."
    )
    enable_async_tensor_parallel: bool = option(
        False, "Overlap tensor-parallel collectives with matmuls. Needs compile and NVLink."
    )
    context_parallel_degree: int = option(
        1, "Context parallelism: ranks that split each sequence.", at_least=1, needs="split_layers"
    )
    context_parallel_rotate_method: Literal["allgather", "ulysses", "alltoall"] = option(
        "allgather", "How those ranks share attention. Alltoall: ulysses if the heads divide."
    )
    expert_parallel_degree: int = option(
        1,
        "Expert parallelism: ranks that share a layer's experts. Adds no ranks.",
        at_least=1,
        needs="experts",
    )
    pipeline_parallel_degree: int = option(
        1, "Pipeline parallelism: ranks that split the layers.", at_least=1, needs="pipeline"
    )
    pipeline_parallel_schedule: PipelineSchedule = option("1F1B", "The pipeline's schedule.")
    pipeline_parallel_microbatches: int | None = option(
        None,
        "Parts that the pipeline cuts batch_size into. Unset: the fewest that fit.",
        at_least=1,
    )
    pipeline_parallel_split_points: tuple[str, ...] = option(
        (), "The blocks where model parts begin, such as layers.4. Unset: balanced."
    )

    @property
    def is_interleaved(self) -> bool:
        """Whether the schedule gives each pipeline rank several model parts."""
        return self.pipeline_parallel_schedule.startswith("Interleaved")

    @property
    def splits_backward(self) -> bool:
        """Whether weights get their gradients in a later pass than inputs do."""
        is_zero_bubble = self.pipeline_parallel_schedule == "InterleavedZeroBubble"
        return is_zero_bubble and self.pipeline_parallel_degree > 1


@dataclass(frozen=True, kw_only=True)
class RecomputeConfig:
    mode: Literal["none", "selective", "full"] = option(
        "none", "Gradient checkpointing: recompute activations to save memory."
    )
    selective_ac_option: str = option(
        "2", 'With selective: N recomputes one block in N; "op" recomputes only cheap operations.'
    )


@dataclass(frozen=True, kw_only=True)
class OffloadConfig:
    mode: Literal["none", "full"] = option("none", "Keep saved activations in CPU memory.")


@dataclass(frozen=True)
class Stage:
    """One `[[stages]]` table of a recipe."""

    name: str
    # The keys that it sets, by dotted name. One is its length, such as training.steps.
    changes: dict[str, Any]
    # Where it is written, for messages.
    place: str = field(default="", compare=False)


@dataclass(frozen=True)
class PlannedStage:
    """A stage's steps and batch size. A run without stages has one, whose name is empty."""

    name: str
    # The stage trains the steps after `start`, up to and including `end`.
    start: int
    end: int
    # The same two bounds for its learning-rate schedule, which may cover several stages.
    schedule_start: int
    schedule_end: int
    # The rows and the tokens of one step, on all ranks together. Tokens include padding.
    global_rows: int = 0
    step_tokens: int = 0
    # The tokens of all the steps before the stage.
    tokens_before: int = 0
    # The tokens of one epoch, under a digest of the keys that they were counted with.
    epoch_tokens: dict[str, int] = field(default_factory=dict)
    # With a length in FLOPs: those of one token, and how many more than that the stage's tokens
    # have cost in all, since a resume may have changed the length of the rows.
    token_flops: float = 0.0
    excess_flops: float = 0.0


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    """All the settings of a job. Each section's name in a recipe is its field's name here."""

    job: JobSection = field(default_factory=JobSection)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    lr_scheduler: ScheduleConfig = field(default_factory=ScheduleConfig)
    scaling: ScalingConfig = field(default_factory=ScalingConfig)
    init: InitConfig = field(default_factory=InitConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    parallelism: ParallelismConfig = field(default_factory=ParallelismConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    activation_checkpoint: RecomputeConfig = field(default_factory=RecomputeConfig)
    activation_offload: OffloadConfig = field(default_factory=OffloadConfig)
    float8: Float8Config = field(default_factory=Float8Config)
    lora: LoraConfig = field(default_factory=LoraConfig)
    moe: MoeConfig = field(default_factory=MoeConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    mtp: MtpConfig = field(default_factory=MtpConfig)
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    profiling: ProfilingConfig = field(default_factory=ProfilingConfig)
    comm: CommConfig = field(default_factory=CommConfig)
    slurm: SlurmConfig = field(default_factory=SlurmConfig)
    experimental: ExperimentalConfig = field(default_factory=ExperimentalConfig)
    # The sections that tasks bring, by their types.
    task_sections: dict[type, Any] = field(default_factory=dict)
    # The sections above are those of the first stage.
    stages: tuple[Stage, ...] = ()
    # Once the run is planned: all its stages, and which of them these sections are for.
    planned_stages: tuple[PlannedStage, ...] = ()
    stage_index: int = 0
    # No section: what the loader has to tell the user about how it read the sources.
    notices: tuple[str, ...] = field(default=(), compare=False)
    # Why keys that the sources set would not take effect. A job that has any is refused.
    idle: tuple[str, ...] = field(default=(), compare=False)
    # Whether the recipe has fla-org/flame's spellings, so its user expects that project's ways.
    is_from_fla: bool = field(default=False, compare=False)

    def section(self, kind: type[Section]) -> Section:
        """The section of this type, which is how a task gets its own."""
        name = _CORE_NAMES.get(kind)
        return getattr(self, name) if name else self.task_sections.get(kind) or kind()

    def with_section(self, section: Any) -> "JobConfig":
        """A copy of the job with this section in place of the one of its type."""
        if name := _CORE_NAMES.get(type(section)):
            return replace(self, **{name: section})
        return replace(self, task_sections=self.task_sections | {type(section): section})

    @property
    def stage(self) -> PlannedStage:
        """The stage that these sections are for. Before the run is planned, all its steps."""
        if self.planned_stages:
            return self.planned_stages[self.stage_index]
        return PlannedStage("", 0, self.training.steps, 0, self.training.steps)

    @property
    def uses_float8(self) -> bool:
        return self.float8.enable_float8_linear or "float8" in self.model.converters


CORE_SECTIONS: dict[str, type] = {
    name: kind
    for name, kind in get_type_hints(JobConfig).items()
    if isinstance(kind, type) and is_dataclass(kind)
}
_CORE_NAMES = {kind: name for name, kind in CORE_SECTIONS.items()}
