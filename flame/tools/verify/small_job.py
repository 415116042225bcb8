"""A job cut down to one cheap step that still uses every part of its layout."""

from dataclasses import replace
from typing import Any

from flame.config.data import SOURCE_KEYS, ValidationConfig
from flame.config.distill import DistillConfig
from flame.config.layout import plan_batch, resolve_layout
from flame.config.model import Float8Config
from flame.config.scaling import InitConfig, ScalingConfig
from flame.config.schema import JobConfig, TrainingConfig
from flame.config.settings import merge_tables
from flame.config.task_schema import owner_of
from flame.models.check.shrink import Shrink

# Long enough for several of the attention kernels' blocks.
LONGEST_ROW = 512


def cut_down(config: JobConfig, world_size: int, model_fields: dict[str, Any]) -> JobConfig:
    """The job with a few small layers, short rows and mock data, on the same layout."""
    parallelism, training = config.parallelism, config.training
    layout = resolve_layout(parallelism, world_size)
    # Each rank's share of a row stays a multiple of 16 tokens, as float8 needs.
    unit = 32 * layout.context * layout.tensor
    length = min(training.seq_len, max(unit, LONGEST_ROW // unit * unit))
    document = min(training.context_len or length, max(2, length * 2 // 5))
    if owner_of(model_fields.get("model_type", "")):
        # The tokens of its other inputs have to fit, and their number stays as it is.
        length, document = training.seq_len, training.context_len or training.seq_len

    plan = plan_batch(training, parallelism, layout)
    microbatches = min(plan.pipeline_microbatches, 2 * layout.pipeline)
    rows = microbatches * min(2, plan.microstep_rows // plan.pipeline_microbatches)
    layers = max(2, layout.pipeline * (2 if parallelism.is_interleaved else 1))
    model = config.model
    # Only transformers' models can be built smaller. Any other is checked whole.
    if "model_type" in model_fields:
        # A power of two, as some kernels need their chunks to be.
        shrink = Shrink(window=1 << max((length // 4).bit_length() - 1, 0), drops_router_loss=True)
        changes = shrink.overrides(model_fields, layers)
        model = replace(model, overrides=merge_tables(model.overrides, changes), pretrained=None)
    return replace(
        config,
        model=model,
        validation=ValidationConfig(),
        distill=DistillConfig(),  # The reference has no teacher.
        # A weight that starts at zero would leave all before it with no gradient to compare.
        init=InitConfig(),
        scaling=ScalingConfig(),
        # Balancing by the last step's counts adds nothing to a first step.
        moe=replace(config.moe, aux_loss_coef=None, z_loss=0.0),
        parallelism=replace(
            parallelism,
            pipeline_parallel_split_points=(),
            pipeline_parallel_microbatches=microbatches,
        ),
        training=replace(
            on_mock_data(training),
            seq_len=length,
            context_len=document,
            batch_size=rows,
            gradient_accumulation_steps=min(2, plan.accumulation),
            global_batch_size=None,
            max_norm=0,  # Clipping would rescale the gradients before they are read.
            skip_nan_inf=True,
            steps=2,
        ),
    )


def in_float32(config: JobConfig, model_fields: dict[str, Any]) -> JobConfig:
    """The same layout, with nothing that changes the rounding."""
    plain: dict[str, Any] = {
        "mixed_precision_param": "float32",
        "mixed_precision_reduce": "float32",
    }
    # On a GPU, these kernels and delta_net's chunked one have no float32 form.
    model = replace(config.model, converters=())
    if model.attention in ("flash", "cudnn"):
        model = replace(model, attention="auto")
    if model_fields.get("model_type") == "delta_net":
        model = replace(model, overrides=model.overrides | {"attn_mode": "fused_recurrent"})
    return replace(
        config,
        model=model,
        float8=Float8Config(),
        parallelism=replace(config.parallelism, enable_async_tensor_parallel=False),
        training=replace(config.training, compile=False, **plain),
    )


def on_mock_data(training: TrainingConfig) -> TrainingConfig:
    """The training section with mock data in place of its sources."""
    defaults = {name: getattr(TrainingConfig(), name) for name in SOURCE_KEYS}
    return replace(replace(training, **defaults), dataset=("mock",), transforms=(), skip_batches=())
