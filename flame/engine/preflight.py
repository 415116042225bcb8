"""Every check that needs no torch, so that a mistake is caught before any rank starts."""

import logging
from pathlib import Path

from flame.config.consistency import check_consistency, check_float8_tokens, check_required
from flame.config.layout import plan_batch, resolve_layout
from flame.config.lora import check_lora
from flame.config.notices import batch_notices, config_notices
from flame.config.schema import JobConfig, ModelConfig
from flame.errors import FlameError
from flame.families.checks import check_model, context_method
from flame.families.model_config import model_notices, read_model_fields
from flame.families.shape import Shape, is_described

logger = logging.getLogger(__name__)


def preflight(config: JobConfig, world_size: int) -> None:
    from flame.data.checks import check_data
    from flame.data.held_out_sources import check_held_out

    check_required(config)
    check_consistency(config)
    layout = resolve_layout(config.parallelism, world_size)
    resumed_rows = _resumed_global_rows(config)
    if resumed_rows or not _may_resume_elsewhere(config):
        plan = plan_batch(config.training, config.parallelism, layout, resumed_rows)
        check_float8_tokens(config, layout, plan)
    check_data(config.training, config.model.tokenizer_path or "")
    check_held_out(config.training, config.validation)
    check_lora(config.lora)
    # Last, because a hub model's config is the only thing here that needs the network.
    check_model(read_model_fields(config.model), config)
    if config.model.pretrained and config.model.pretrained != config.model.config:
        read_model_fields(
            ModelConfig(pretrained=config.model.pretrained, library=config.model.library)
        )


def log_notices(config: JobConfig, world_size: int) -> None:
    from flame.data.checks import data_notices
    from flame.data.held_out_sources import held_out_notices

    parallelism = config.parallelism
    layout = resolve_layout(parallelism, world_size)
    notices = config_notices(config, layout) + model_notices(config.model)
    resumed_rows = _resumed_global_rows(config)
    if resumed_rows or not _may_resume_elsewhere(config):
        plan = plan_batch(config.training, parallelism, layout, resumed_rows)
        notices += batch_notices(config, layout, plan)
    if layout.context > 1 and parallelism.context_parallel_rotate_method == "alltoall":
        fields, method = read_model_fields(config.model), "decided by the custom model's heads"
        if is_described(fields):
            method = context_method(Shape.from_fields(fields), parallelism)
        notices.append(
            "Unlike in fla-org/flame, the rotate method alltoall means ulysses where the heads "
            f"divide, and allgather otherwise. Here it is {method}."
        )
    notices += data_notices(config.training) + held_out_notices(config.training, config.validation)
    for notice in notices:
        logger.info("%s", notice)


def _may_resume_elsewhere(config: JobConfig) -> bool:
    checkpoint = config.checkpoint
    return bool(checkpoint.initial_load_path) and not checkpoint.initial_load_model_weights_only


def _resumed_global_rows(config: JobConfig) -> int | None:
    """The global batch of the checkpoint that the run will most likely resume from."""
    checkpoint = config.checkpoint
    folder = Path(config.job.dump_folder, checkpoint.folder)
    if not checkpoint.enable_checkpoint or not folder.is_dir():
        return None
    from flame.checkpoint.folder import complete_steps, step_path
    from flame.checkpoint.manifest import read_state

    for step in sorted(complete_steps(folder), reverse=True):
        if checkpoint.load_step in (-1, step):
            try:
                return (read_state(step_path(folder, step)) or {}).get("global_rows")
            except FlameError:
                continue  # The checkpointer reports the damage, and decides what follows.
    return None
