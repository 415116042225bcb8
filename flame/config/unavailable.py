"""Keys that users know from elsewhere, of features that flame does not have.

They are accepted while their feature is off, so that existing recipes load.
"""

from dataclasses import dataclass
from typing import Any

from flame.config.values import BOOLEANS


@dataclass(frozen=True)
class Feature:
    switch: str
    refusal: str
    off: str = "false"


FEATURES = (
    Feature(
        "fault_tolerance.enable",
        "TorchFT is not offered; job.max_restarts restarts from the latest checkpoint",
    ),
    Feature("memory_estimation.enabled", "it is not offered; use `flame plan`"),
    Feature(
        "optimizer.early_step_in_backward",
        "it is not offered, as it rules out clipping; save memory with activation_checkpoint.mode",
    ),
    Feature("experimental.enable_compiled_autograd", "it is not offered; use training.compile"),
    Feature(
        "experimental.pipeline_parallel_schedule_csv",
        "it is not offered; use parallelism.pipeline_parallel_schedule",
        off="''",
    ),
    Feature(
        "float8.force_recompute_fp8_weight_in_bwd",
        "it is not offered; save memory with activation_checkpoint.mode",
    ),
    Feature("job.use_for_integration_test", "it is not offered; check a job with `flame verify`"),
)
FEATURE_OF_KEY = {feature.switch: feature for feature in FEATURES}
# Any key of these sections is a setting of the feature.
FEATURE_OF_SECTION = {
    "fault_tolerance": FEATURE_OF_KEY["fault_tolerance.enable"],
    "memory_estimation": FEATURE_OF_KEY["memory_estimation.enabled"],
}

# Values, in lower case, that keys of the schema cannot take.
VALUES = {
    ("lr_scheduler.decay_type", "wsd"): (
        "for warm-up, a plateau and a decay, set lr_scheduler.decay_type to sqrt and "
        "lr_scheduler.decay_ratio to the share of the steps that decays"
    ),
}


def feature_of(name: str) -> Feature | None:
    return FEATURE_OF_KEY.get(name) or FEATURE_OF_SECTION.get(name.partition(".")[0])


def refusal_of_value(name: str, value: Any) -> str | None:
    return VALUES.get((name, value.lower())) if isinstance(value, str) else None


def is_on(value: Any) -> bool:
    if isinstance(value, str):
        return BOOLEANS.get(value.strip().lower(), bool(value.strip()))
    return bool(value)
