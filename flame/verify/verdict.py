"""Comparing gradients, and saying what the comparison found."""

import math
from dataclasses import dataclass

from flame.verify.gradients import Outcome, norm_of

FLOAT32_TOLERANCE = 1e-5
ALLOWED_RATIO = 3
# A gradient is judged against at least this share of the global norm: some are zero but for
# rounding, such as that of a key's bias.
SMALLEST_SCALE = 1e-3


@dataclass(frozen=True)
class Check:
    name: str
    float32_error: float
    real_error: float
    real_limit: float

    @property
    def passed(self) -> bool:
        return self.float32_error <= FLOAT32_TOLERANCE and self.real_error <= self.real_limit


def errors(found: Outcome, exact: Outcome) -> dict[str, float]:
    """Each gradient's relative error. One that is missing on either side has an infinite one."""
    result = dict.fromkeys([*exact.gradients, *found.gradients], math.inf)
    for name in exact.gradients.keys() & found.gradients.keys():
        expected = exact.gradients[name]
        scale = max(norm_of({name: expected}), SMALLEST_SCALE * exact.norm)
        result[name] = norm_of({name: found.gradients[name] - expected}) / scale
    result["(loss)"] = abs(found.loss / exact.loss - 1)
    # The norm that clipping uses, against that of the gradients which it would clip.
    result["(gradient norm)"] = abs(found.norm / (norm_of(found.gradients) or math.nan) - 1)
    return result


def judge(
    in_float32: dict[str, float], as_real: dict[str, float], one_process: dict[str, float]
) -> list[Check]:
    limits = {n: max(FLOAT32_TOLERANCE, ALLOWED_RATIO * error) for n, error in one_process.items()}
    # One number's rounding can cancel by luck, so the loss gets the gradients' typical limit.
    limits["(loss)"] = sorted(limits.values())[len(limits) // 2]
    return [
        Check(name, error, as_real.get(name, math.inf), limits.get(name, 0.0))
        for name, error in in_float32.items()
    ]


def render(checks: list[Check]) -> str:
    width = max(len(check.name) for check in checks)
    lines = [
        f"Error against one float32 process. The limit in float32 is {FLOAT32_TOLERANCE:.0e};",
        f"as configured, it is {ALLOWED_RATIO} x the error of one process at that precision.",
        f"{'':{width}}  float32  as set   limit",
    ]
    for check in checks:
        numbers = f"{check.float32_error:7.1e}  {check.real_error:7.1e}  {check.real_limit:7.1e}"
        lines.append(f"{check.name:{width}}  {numbers}{'' if check.passed else '  FAIL'}")
    failed = [check.name for check in checks if not check.passed]
    if failed:
        lines.append(f"FAIL: {len(failed)} of {len(checks)} differ, beginning with {failed[0]}.")
    else:
        lines.append("PASS: this layout computes the gradients of one process.")
    return "\n".join(lines)
