"""Comparing gradients, and saying what the comparison found."""

import math
from dataclasses import astuple, dataclass

from flame.tools.verify.gradients import StepResult, norm_of

FLOAT32_TOLERANCE = 1e-5
ALLOWED_RATIO = 3
# A gradient is judged against at least this share of the global norm: some are zero but for
# rounding, such as that of a key's bias.
SMALLEST_SCALE = 1e-3


@dataclass(frozen=True)
class Check:
    """A noise is the error that rounding alone gives one process, at that precision."""

    name: str
    float32_error: float
    float32_noise: float
    real_error: float
    real_noise: float
    real_limit: float

    @property
    def passed(self) -> bool:
        return self.float32_error <= FLOAT32_TOLERANCE and self.real_error <= self.real_limit

    @property
    def is_within_noise(self) -> bool:
        limit = max(FLOAT32_TOLERANCE, ALLOWED_RATIO * self.float32_noise)
        return self.float32_error <= limit and self.real_error <= max(self.real_limit, limit)


def errors(found: StepResult, exact: StepResult) -> dict[str, float]:
    """Each gradient's relative error. One that is missing on either side has an infinite one."""
    result = dict.fromkeys([*exact.gradients, *found.gradients], math.inf)
    for name in exact.gradients.keys() & found.gradients.keys():
        expected = exact.gradients[name]
        scale = max(norm_of({name: expected}), SMALLEST_SCALE * exact.norm) or math.nan
        result[name] = norm_of({name: found.gradients[name] - expected}) / scale
    result["(loss)"] = abs(found.loss / (exact.loss or math.nan) - 1)
    # The norm that clipping uses, against that of the gradients which it would clip.
    result["(gradient norm)"] = abs(found.norm / (norm_of(found.gradients) or math.nan) - 1)
    return result


def judge(
    in_float32: dict[str, float],
    float32_noise: dict[str, float],
    as_real: dict[str, float],
    real_noise: dict[str, float],
) -> list[Check]:
    limits = {n: max(FLOAT32_TOLERANCE, ALLOWED_RATIO * error) for n, error in real_noise.items()}
    # One number's rounding can cancel by luck, so the loss gets the gradients' typical limit.
    limits["(loss)"] = sorted(limits.values())[len(limits) // 2]
    return [
        Check(
            name,
            float32_error=error,
            float32_noise=float32_noise.get(name, 0.0),
            real_error=as_real.get(name, math.inf),
            real_noise=real_noise.get(name, 0.0),
            real_limit=limits.get(name, 0.0),
        )
        for name, error in in_float32.items()
    ]


def render(checks: list[Check]) -> str:
    width = max(len(check.name) for check in checks)
    lines = [
        "Error against one float32 process. Beside each is the noise: what rounding does to one",
        f"process. The limit in float32 is {FLOAT32_TOLERANCE:.0e}; as set, it is {ALLOWED_RATIO} "
        "x the noise.",
        f"{'':{width}}  float32    noise   as set    noise    limit",
    ]
    for check in checks:
        numbers = "  ".join(f"{number:7.1e}" for number in astuple(check)[1:])
        lines.append(f"{check.name:{width}}  {numbers}{'' if check.passed else '  FAIL'}")
    return "\n".join([*lines, _verdict(checks)])


def _verdict(checks: list[Check]) -> str:
    failed = [check for check in checks if not check.passed]
    if not failed:
        return "PASS: this layout computes the gradients of one process."
    count = f"FAIL: {len(failed)} of {len(checks)} differ"
    if faults := [check for check in failed if not check.is_within_noise]:
        return f"{count}, and rounding does not explain {faults[0].name}."
    return f"{count}, but all by under {ALLOWED_RATIO} x the noise: this may be only rounding."
