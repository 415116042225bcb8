"""A run's history: what its weights began from, and what trained each of its steps.

Every checkpoint holds the history up to its own step. A run only ever appends to it.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

from flame.config.keys import KEYS

INITIAL_PATH = "checkpoint.initial_load_path"
# The keys that name weights to begin from.
ORIGIN_KEYS = ("model.pretrained", "vision.encoder", INITIAL_PATH)
_LOCATION_KEYS = ("training.dataset", "training.data_dir", "training.data_files")
# Keys that decide where, how fast and for how long a run goes, but not what a step learns. A new
# key outside these sections is taken to change what is learned, until it is listed here.
_OPERATIONAL_SECTIONS = ("slurm", "comm", "metrics", "profiling")
_OPERATIONAL_FIELDS = {
    "job": (
        "config_file extends dump_folder description print_args plugins dry_run time_limit "
        "max_restarts forecast debug_rank debug_port"
    ),
    "model": "name attention trust_remote_code print_after_conversion",
    "optimizer": "implementation",
    "lr_scheduler": "shared",
    "training": (
        "check_token_ids streaming data_order num_workers prefetch_factor pin_memory "
        "persistent_workers max_bad_records max_record_mib data_retries data_retry_seconds "
        "data_cache_mib data_disk_mib batch_size gradient_accumulation_steps steps tokens epochs "
        "flops stop_at_step skip_nan_inf max_consecutive_skips deterministic compile "
        "compile_backend gc_freq enable_cpu_offload max_rollbacks "
        # The history has a field for it, since the ranges that are yet to come may change.
        "skip_batches"
    ),
    "parallelism": (
        "data_parallel_shard_degree data_parallel_replicate_degree fsdp_reshard_after_forward "
        "tensor_parallel_degree disable_loss_parallel enable_async_tensor_parallel "
        "context_parallel_degree context_parallel_rotate_method expert_parallel_degree "
        "pipeline_parallel_degree pipeline_parallel_schedule pipeline_parallel_microbatches "
        "pipeline_parallel_split_points"
    ),
    "checkpoint": (
        "enable_checkpoint folder lease_seconds interval interval_type load_step keep_latest_k "
        "keep_every async_mode export_dtype initial_load_path initial_load_model_weights_only "
        "last_save_model_weights_only exclude_from_loading create_seed_checkpoint"
    ),
    "activation_checkpoint": "mode selective_ac_option",
    "activation_offload": "mode",
    "lora": "export",
    "experimental": "custom_model_path",
    "video": (
        "max_stretch max_speedup cache_folder vae_slicing prompts prompts_file negative_prompt "
        "sample_size sample_steps guidance_scale sample_fps"
    ),
}
OPERATIONAL_KEYS = {name for name, key in KEYS.items() if key.section in _OPERATIONAL_SECTIONS} | {
    f"{section}.{name}" for section, names in _OPERATIONAL_FIELDS.items() for name in names.split()
}

Settings = dict[str, Any]


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps that were trained with the same settings."""

    # Its stage's name. Empty in a run without stages.
    stage: str
    # It has the steps after `start`, up to `end`.
    start: int
    end: int
    # The same two bounds for its learning-rate schedule, as that was planned then.
    schedule_start: int
    schedule_end: int
    # By dotted key, as `recorded` gives them. Empty where an older release has left no record.
    settings: Settings
    # The fingerprints of the sources in its mix.
    sources: list[str]
    # The parts of the checkpoint that started afresh with its first step.
    afresh: list[str] = field(default_factory=list)
    # The fingerprint of distill.teacher, if it had one.
    teacher: str = ""


@dataclass(frozen=True)
class Origin:
    """What a run began from."""

    # Those of ORIGIN_KEYS that were set: the name, and a fingerprint if one could be taken.
    names: dict[str, str] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    # The rest concern a branch: the parent's step that it counts on from, and what it took over.
    step: int = 0
    weights_only: bool = True
    afresh: list[str] = field(default_factory=list)
    continues_data: bool = False


@dataclass(frozen=True)
class Rollback:
    """One time that a run has diverged, gone back and skipped batches by itself."""

    # The first step that took other rows because of it.
    step: int
    first_batch: int
    last_batch: int
    # The step that the run went on from.
    back_to: int = 0
    # How often the range has been doubled, because the trouble went on right after it.
    doublings: int = 0

    @property
    def batches(self) -> str:
        """The range, as training.skip_batches spells it."""
        return f"{self.first_batch}-{self.last_batch}"


@dataclass(frozen=True)
class History:
    """The origin of a run's weights, the stretches of steps since, and the steps to keep."""

    origin: Origin = field(default_factory=Origin)
    stretches: tuple[Stretch, ...] = ()
    # The saved steps that are never pruned.
    milestones: tuple[int, ...] = ()
    # For each stage and held-out set: the checkpoint that is kept for its lowest loss, and that.
    best: dict[str, tuple[int, float]] = field(default_factory=dict)
    # checkpoint.load_step and exclude_from_loading of the latest start. They have been applied.
    load_step: int = -1
    excluded: tuple[str, ...] = ()
    # The ranges of batches that its steps have passed over.
    skipped: tuple[str, ...] = ()
    # The last one's range may be yet to come.
    rollbacks: tuple[Rollback, ...] = ()

    @classmethod
    def of(cls, state: Mapping[str, Any] | None) -> "History":
        """The history in a checkpoint's state. Bare weights have an empty one."""
        if not (saved := (state or {}).get("history")):
            return cls()
        return cls(
            Origin(**saved["origin"]),
            tuple(Stretch(**stretch) for stretch in saved["stretches"]),
            tuple(saved["milestones"]),
            {scored: (step, loss) for scored, (step, loss) in saved["best"].items()},
            saved["load_step"],
            tuple(saved["excluded"]),
            tuple(saved.get("skipped", ())),
            tuple(Rollback(**rollback) for rollback in saved.get("rollbacks", ())),
        )

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))

    @property
    def step(self) -> int:
        """The last step on record."""
        return self.stretches[-1].end if self.stretches else 0

    @property
    def kept_steps(self) -> set[int]:
        """The steps that pruning spares."""
        return {*self.milestones, *(step for step, _ in self.best.values())}

    def at(self, step: int) -> Stretch:
        """The stretch that trained a step."""
        return next(stretch for stretch in self.stretches if step <= stretch.end)

    def extended(self, new: Stretch) -> "History":
        """Return this history with `new` appended, merged into the last stretch if alike."""
        stretches = self.stretches
        if self.step > self.origin.step and not new.afresh:
            last = stretches[-1]
            if replace(last, start=new.start, end=new.end, afresh=[]) == new:
                stretches, new = stretches[:-1], replace(last, end=new.end)
        return replace(self, stretches=(*stretches, new))


def recorded(flat: Mapping[str, Any], global_rows: int) -> Settings:
    """Return the settings of `flat`, a config by dotted key, that the history records.

    Keys that do not affect what is learned are left out, and the global batch is `global_rows`.
    """
    kept = {name: value for name, value in flat.items() if name not in OPERATIONAL_KEYS}
    return json.loads(json.dumps(kept | {"training.global_batch_size": global_rows}))


def changed_keys(before: Settings, now: Settings) -> list[str]:
    """The keys that make two stretches train differently.

    A model's and a tokenizer's files may move, and are known by their content. A key that only
    one release has is no change.
    """

    def trains(name: str) -> bool:
        return name in KEYS and not name.startswith("validation.")

    names = (name for name in now if name in before and before[name] != now[name])
    return [name for name in names if trains(name) and not KEYS[name].rules.local_path]


def edited_keys(before: Settings, now: Settings) -> list[str]:
    """Return `changed_keys`, except data paths in which only the folder has changed."""

    def has_moved(key: str) -> bool:
        sides = ([PurePosixPath(entry or "").name for entry in s[key]] for s in (before, now))
        return key in _LOCATION_KEYS and next(sides) == next(sides)

    return [key for key in changed_keys(before, now) if not has_moved(key)]


def mix_fingerprints(position: Mapping[str, Any], names: list[str] | None = None) -> list[str]:
    """The fingerprints of the named sources in a data position, or of all."""
    sources = (each for each in position["sources"] if names is None or each["name"] in names)
    return [source["identity"]["fingerprint"] for source in sources]
