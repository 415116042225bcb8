"""The keys of fla-org/flame and TorchTitan: other spellings of ours, and those that we lack.

A key that flame lacks is refused with its cure, unless its value cannot change the result.
"""

from dataclasses import dataclass
from typing import Any

from flame.config.values import BOOLEANS


@dataclass(frozen=True)
class Alias:
    """Another spelling of the key `target`."""

    target: str
    # For a switch that stands for other values of its target: what (true, false) mean.
    meanings: tuple[object, object] | None = None


FLA_ALIASES: dict[str, Alias] = {
    **{
        f"training.{field}": Alias(f"parallelism.{field}")
        for field in (
            "data_parallel_shard_degree",
            "data_parallel_replicate_degree",
            "tensor_parallel_degree",
            "disable_loss_parallel",
            "fsdp_reshard_after_forward",
        )
    },
    **{
        f"experimental.{field}": Alias(f"parallelism.{field}")
        for field in (
            "context_parallel_degree",
            "context_parallel_rotate_method",
            "pipeline_parallel_degree",
            "pipeline_parallel_schedule",
            "pipeline_parallel_microbatches",
            "pipeline_parallel_split_points",
            "enable_async_tensor_parallel",
        )
    },
    "checkpoint.model_weights_only": Alias("checkpoint.last_save_model_weights_only"),
    "checkpoint.no_initial_load_model_weights_only": Alias(
        "checkpoint.initial_load_model_weights_only", (False, True)
    ),
    "metrics.rank_0_only": Alias("metrics.save_for_all_ranks", (False, True)),
    "training.warmup_steps": Alias("lr_scheduler.warmup_steps"),
    "optimizer.min_lr_ratio": Alias("lr_scheduler.lr_min"),
    "optimizer.scheduler": Alias("lr_scheduler.decay_type"),
    "optimizer.fused": Alias("optimizer.implementation", ("fused", "foreach")),
}
ALIASES = FLA_ALIASES | {
    **{
        f"quantize.linear.float8.{field}": Alias(f"float8.{field}")
        for field in (
            "recipe_name",
            "enable_fsdp_float8_all_gather",
            "precompute_float8_dynamic_scale_for_fsdp",
            "emulate",
        )
    },
    **{
        f"training.dataloader.{field}": Alias(f"training.{field}")
        for field in ("num_workers", "prefetch_factor", "pin_memory", "persistent_workers")
    },
    "job.print_config": Alias("job.print_args"),
    "model.hf_assets_path": Alias("model.tokenizer_path"),
    "training.local_batch_size": Alias("training.batch_size"),
    "lr_scheduler.min_lr_factor": Alias("lr_scheduler.lr_min"),
    "validation.freq": Alias("validation.interval"),
    "checkpoint.enable": Alias("checkpoint.enable_checkpoint"),
    "checkpoint.initial_load_model_only": Alias("checkpoint.initial_load_model_weights_only"),
    "checkpoint.last_save_model_only": Alias("checkpoint.last_save_model_weights_only"),
    "compile.enable": Alias("training.compile"),
    "compile.backend": Alias("training.compile_backend"),
    "debug.seed": Alias("training.seed"),
    "debug.deterministic": Alias("training.deterministic"),
}

# By key: a value as TorchTitan writes it, alone or in a list, and as flame does.
VALUE_ALIASES = {
    "training.global_batch_size": ("-1", ""),
    "model.converters": ("quantize.linear.float8", "float8"),
}

LENGTH_KEYS = ("training.steps", "training.tokens", "training.epochs", "training.flops")
# Ways to give one quantity. A source sets one at most, and that replaces any from below.
RIVALS = (
    LENGTH_KEYS,
    ("lr_scheduler.warmup_steps", "lr_scheduler.warmup_fraction"),
    ("lr_scheduler.decay_ratio", "lr_scheduler.decay_steps"),
    ("validation.steps", "validation.tokens"),
)


# In place of `harmless` values, for a key that changes nothing whatever its value.
ANY = None
OFF = ("false", "")


@dataclass(frozen=True)
class Unavailable:
    """A key that flame lacks: what to do instead, and the values that do no harm."""

    cure: str
    # In lower case, and a list's entries joined by commas.
    harmless: tuple[str, ...] | None = OFF

    def accepts(self, value: Any) -> bool:
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        text = text.strip().lower()
        if self.harmless is ANY or text in self.harmless:
            return True
        return text in BOOLEANS and str(BOOLEANS[text]).lower() in self.harmless


def _keys(names: str, cure: str, harmless: tuple[str, ...] | None = OFF) -> dict[str, Unavailable]:
    return dict.fromkeys(names.split(), Unavailable(cure, harmless))


_SAVE_MEMORY = "save memory with activation_checkpoint.mode"
_SPLIT = "set parallelism.pipeline_parallel_split_points, or let flame balance the parts"
_RESTARTS = "TorchFT is not offered; job.max_restarts restarts from the latest checkpoint"
_ESTIMATE = "it is not offered; use `flame plan`"
_FLOAT8_ONLY = "only the float8 of [float8] is offered"

UNAVAILABLE: dict[str, Unavailable] = {
    **_keys("job.use_for_integration_test", "it is not offered; check a job with `flame verify`"),
    **_keys("job.save_config_file", "every run writes its config to job.toml", ANY),
    **_keys(
        "job.custom_config_module experimental.custom_args_module",
        "keys cannot be added; model.overrides sets fields of the model's config",
    ),
    **_keys(
        "experimental.custom_import",
        "name the file or folder that registers your model in experimental.custom_model_path",
    ),
    **_keys("model.flavor", "name a Hugging Face config, as a file or hub id, in model.config", ()),
    **_keys(
        "optimizer.early_step_in_backward",
        f"it is not offered, as it rules out clipping; {_SAVE_MEMORY}",
    ),
    **_keys(
        "lr_scheduler.total_steps",
        "set training.steps to the schedule's length, and end sooner with training.stop_at_step",
    ),
    **_keys("training.dataset_path", "give the path or hub id as training.dataset"),
    **_keys(
        "training.dtype",
        "weights are float32; training.mixed_precision_param sets the dtype of compute",
        ("float32",),
    ),
    **_keys(
        "training.gc_debug debug.deterministic_warn_only activation_checkpoint.debug "
        "activation_checkpoint.early_stop activation_checkpoint.determinism_check "
        "activation_checkpoint.memory_budget activation_checkpoint.visualize_memory_budget_pareto "
        "activation_checkpoint.per_op_sac_force_recompute_mm_shapes_by_fqns "
        "activation_checkpoint.preserve_rng_state checkpoint.enable_ft_dataloader_checkpoints "
        "parallelism.context_parallel_load_balancer",
        "it is not offered; remove it",
        ANY,
    ),
    **_keys(
        "training.debug_moe_force_load_balance debug.moe_force_load_balance",
        "forced routing is not offered; remove it",
    ),
    **_keys(
        "validation.enable validation.enabled",
        "validation is on whenever validation.dataset is set; set that, or leave it out",
        (),
    ),
    **_keys("validation.dataset_path", "give the path or hub id as validation.dataset"),
    **_keys("validation.seq_len", "validation takes training.seq_len; remove it", ()),
    **_keys(
        "validation.local_batch_size",
        "validation.steps counts the global batches of training; remove it",
        (),
    ),
    **_keys(
        "parallelism.expert_tensor_parallel_degree",
        "an expert is never split; remove it, and raise parallelism.expert_parallel_degree",
        ("1",),
    ),
    **_keys(
        "parallelism.expert_parallel_comm_backend "
        "parallelism.pipeline_parallel_expert_parallel_overlap",
        "tokens reach their experts by a plain all-to-all; remove it",
        ANY,
    ),
    **_keys(
        "experimental.enable_compiled_autograd parallelism.enable_compiled_autograd",
        "it is not offered; use training.compile",
    ),
    **_keys(
        "experimental.pipeline_parallel_schedule_csv parallelism.pipeline_parallel_schedule_csv",
        "it is not offered; use parallelism.pipeline_parallel_schedule",
    ),
    **_keys(
        "parallelism.pipeline_parallel_microbatch_size",
        "set their count, batch_size / size, as parallelism.pipeline_parallel_microbatches",
        (),
    ),
    **_keys(
        "parallelism.pipeline_parallel_layers_per_stage parallelism.module_fqns_per_model_part",
        _SPLIT,
    ),
    **_keys(
        "parallelism.pipeline_parallel_first_stage_less_layers "
        "parallelism.pipeline_parallel_last_stage_less_layers",
        _SPLIT,
        ANY,
    ),
    **_keys(
        "checkpoint.initial_load_in_hf checkpoint.initial_load_in_hf_quantized",
        "give an unquantised Hugging Face model as model.pretrained",
    ),
    **_keys("checkpoint.last_save_in_hf", "a finished run always exports; remove it", ANY),
    **_keys("checkpoint.enable_first_step_checkpoint", "test a save with training.stop_at_step 1"),
    **_keys(
        "checkpoint.load_only",
        "set checkpoint.initial_load_path, and switch checkpoint.enable_checkpoint off",
    ),
    **_keys(
        "compile.components",
        "training.compile takes the blocks and the loss together; remove it",
        ("model,loss", "loss,model"),
    ),
    **_keys("float8.force_recompute_fp8_weight_in_bwd", f"it is not offered; {_SAVE_MEMORY}"),
    **_keys(
        "float8.filter_fqns quantize.linear.float8.filter_fqns",
        "float8 takes the blocks' linear layers, and never the output head; remove it",
        ("", "output"),
    ),
    **_keys("profiling.profiler_active profiling.profiler_warmup", "a trace holds one step", ANY),
    **_keys("comm.save_traces_folder comm.save_traces_file_prefix", "traces go to RUN/logs", ANY),
    **_keys("comm.mode", "`flame plan` and scripts/rehearse.sh need no ranks", ("default",)),
    **_keys("fault_tolerance.enable", _RESTARTS),
    **_keys("memory_estimation.enabled memory_estimation.enable", _ESTIMATE),
}
# For any other key of these tables. A switch above, or model.converters, would turn it on.
UNAVAILABLE_TABLES = {
    **_keys("fault_tolerance", _RESTARTS, ANY),
    **_keys("memory_estimation", _ESTIMATE, ANY),
    **_keys("mx quantize.linear.mx quantize.grouped_mm", _FLOAT8_ONLY, ANY),
    **_keys("validation.dataloader", "validation reads its rows once, at the start", ANY),
}

# Values, in lower case, that keys of the schema cannot take.
VALUES = {
    ("lr_scheduler.decay_type", "wsd"): (
        "for warm-up, a plateau and a decay, set lr_scheduler.decay_type to sqrt and "
        "lr_scheduler.decay_ratio to the share of the steps that decays"
    ),
}


def find_unavailable(name: str) -> Unavailable | None:
    """The rule for a key that flame lacks, or None if it is no such key."""
    tables = (rule for table, rule in UNAVAILABLE_TABLES.items() if name.startswith(f"{table}."))
    return UNAVAILABLE.get(name) or next(tables, None)


def refusal_of_value(name: str, value: Any) -> str | None:
    """The cure for a value that other projects take and flame does not, or else None."""
    return VALUES.get((name, value.lower())) if isinstance(value, str) else None
