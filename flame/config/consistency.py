"""Refusals of settings that are each valid, but cannot hold together."""

from flame.config.keys import refuse_keys_of_other_tasks, role_settings
from flame.config.layout import BatchPlan, Layout, nearest_multiples
from flame.config.outputs import check_metrics
from flame.config.schema import JobConfig
from flame.config.skips import Skips
from flame.errors import UserError
from flame.plugins import OPTIMIZERS, TRANSFORMS


def check_required(config: JobConfig) -> None:
    """Refuse a job that names no model, tokenizer or dataset."""
    required = {
        "model.config (a JSON file, a folder or a hub id)": config.model.config,
        "model.tokenizer_path (a hub id, a folder or bytes)": config.model.tokenizer_path,
        "training.dataset (a hub id, a file or a folder)": config.training.dataset,
    }
    if missing := [name for name, value in required.items() if not value]:
        raise UserError(f"The job needs {' and '.join(missing)}. Only the quickstart has defaults.")


def check_consistency(config: JobConfig) -> None:
    """Refuse unknown plug-in names, and keys that contradict each other."""
    refuse_keys_of_other_tasks(config)
    optimizer = config.optimizer
    if OPTIMIZERS.get(optimizer.name, "optimizer.name").__module__ == "flame.optim":
        for name in optimizer.options:
            raise UserError(
                f"optimizer.options.{name} is for an optimizer from job.plugins, and "
                f"{optimizer.name} takes only the other keys of [optimizer]. Remove it."
            )
    for name in config.training.transforms:
        TRANSFORMS.get(name, "training.transforms")
    _check_role_keys(config)
    check_metrics(config.metrics)
    Skips.of(config.training.skip_batches)
    if config.training.flops and config.lora.rank:
        raise UserError(
            "training.flops cannot be used with lora.rank, since flame does not know the FLOPs of "
            "LoRA's backward pass. Give the length as steps, tokens or epochs."
        )
    if config.mtp.layers and config.lora.rank:
        raise UserError(
            "mtp.layers trains whole layers, which an adapter has no place for. Unset it or "
            "lora.rank. Under LoRA, a base model's own such layers are kept as they are."
        )
    parallelism, float8 = config.parallelism, config.float8
    every = config.activation_checkpoint.selective_ac_option
    if every != "op" and not (every.isascii() and every.isdigit() and every.strip("0")):
        raise UserError(
            'activation_checkpoint.selective_ac_option must be "op" or a whole number of at '
            f"least 1, not {every!r}."
        )
    if config.mtp.layers and parallelism.splits_backward:
        raise UserError(
            "mtp.layers cannot be used with the InterleavedZeroBubble schedule, whose split "
            "backward fails on a head that serves twice. Use Interleaved1F1B."
        )
    if config.training.compile and parallelism.splits_backward:
        raise UserError(
            "training.compile cannot be used with the InterleavedZeroBubble schedule: a compiled "
            "backward reuses buffers that the schedule's split backward still needs, which gives "
            "wrong gradients. Use Interleaved1F1B, or switch compile off."
        )
    if (
        parallelism.enable_async_tensor_parallel
        and parallelism.tensor_parallel_degree > 1
        and not config.training.compile
    ):
        raise UserError(
            "parallelism.enable_async_tensor_parallel is a pass of the compiler. "
            "Switch training.compile on, or it off."
        )
    saves = {
        "training.stop_at_step": config.training.stop_at_step,
        "checkpoint.create_seed_checkpoint": config.checkpoint.create_seed_checkpoint,
    }
    if config.stage.name and not config.checkpoint.enable_checkpoint:
        raise UserError(
            "Each stage goes on from the last one's checkpoint, but checkpoint.enable_checkpoint "
            "is off. Switch it on."
        )
    for name, is_set in saves.items():
        if is_set and not config.checkpoint.enable_checkpoint:
            raise UserError(
                f"{name} ends the run with a checkpoint, but checkpoint.enable_checkpoint is off. "
                "Switch it on."
            )
    gathers_float8 = config.uses_float8 and float8.enable_fsdp_float8_all_gather
    if gathers_float8 and float8.recipe_name != "tensorwise":
        raise UserError(
            f"float8.enable_fsdp_float8_all_gather needs one scale a tensor, which the "
            f"{float8.recipe_name} recipe does not have. Switch it off, or use tensorwise."
        )


def _check_role_keys(config: JobConfig) -> None:
    """Refuse [scaling], [init] and the optimizer's keys by role where they cannot take effect."""
    name = config.optimizer.name
    obstacles = {
        "": config.lora.rank and "LoRA trains only adapters, which have none of those roles",
        "init.": config.model.pretrained and "the weights come from model.pretrained",
        "scaling.": name not in ("AdamW", "Adam", "Muon")
        and f"flame has rules for AdamW, Adam and Muon, and none for the optimizer {name}",
    }
    for section, obstacle in obstacles.items():
        keys = [key for key in role_settings(config).keys if key.startswith(section)]
        if keys and obstacle:
            raise UserError(
                f"{', '.join(keys)} cannot take effect: {obstacle}. Unset "
                f"{'them' if keys[1:] else 'it'}, or take the recipe that sets "
                f"{'them' if keys[1:] else 'it'} out of job.extends."
            )


def check_float8_tokens(config: JobConfig, layout: Layout, plan: BatchPlan) -> None:
    """Refuse float8 unless a microbatch has a multiple of 16 tokens, as its matmuls need."""
    float8, length = config.float8, config.training.seq_len
    if not config.uses_float8 or float8.emulate or float8.recipe_name == "rowwise_with_gw_hp":
        return
    tokens = plan.microstep_rows // plan.pipeline_microbatches * length // layout.context
    if tokens % 16:
        raise UserError(
            f"Float8 needs a multiple of 16 tokens in a rank's microbatch, which has {tokens}. "
            f"Set training.seq_len to {nearest_multiples(length, 16 * layout.context)}."
        )
