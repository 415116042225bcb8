"""What is measured, and what comes back from a case's processes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from flame.config.schema import JobConfig

BASELINES = (
    *("trainer", "trainer-compiled", "plain", "plain-compiled"),
    *("torchtitan", "torchtitan-compiled", "torchtitan-compiled-unchunked"),
)

Status = Literal["out of memory", "refused", "failed"]


@dataclass(frozen=True)
class Timing:
    warmup: int
    rounds: int
    steps: int

    @property
    def warmup_turns(self) -> list[int]:
        """The first step is a turn of its own, since it is the one that compiles."""
        return [1, self.warmup - 1] if self.warmup > 1 else [1]

    @property
    def turns(self) -> list[int]:
        return self.warmup_turns + [self.steps] * self.rounds

    @property
    def total_steps(self) -> int:
        return sum(self.turns)


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    config: JobConfig
    ranks: int
    baseline: str | None = None  # None: flame
    # These three are for baselines, whose flame settings say nothing about them.
    attention: str | None = None
    recomputes: bool = False
    is_tuned: bool = False


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What a group's cases have in common. The lists have an entry a step."""

    folder: Path
    device_type: str
    device_name: str
    dtype: str
    parameters: int
    rows: int
    microstep_rows: int
    length: int
    mean_document: float | None
    flops: list[float | None]
    learning_rates: list[float]
    # Of all the devices that the ranks use, in FLOP/s.
    ceiling: float
    peak_flops: float | None
    versions: dict[str, str]
    # Why no baseline can train this job.
    obstacle: str | None = None

    @property
    def step_tokens(self) -> int:
        return self.rows * self.length


@dataclass(frozen=True, kw_only=True)
class Turn:
    """Some steps in a row, timed as one."""

    steps: range  # from 0
    seconds: float
    # In forward, backward and the optimizer. None for a baseline.
    inside_seconds: float | None
    losses: list[float]
    grad_norms: list[float]
    memory_gib: float
    warnings: list[str]


class CaseError(Exception):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message


@dataclass
class Record:
    case: Case
    warmup: list[Turn] = field(default_factory=list)
    timed: list[Turn] = field(default_factory=list)
    error: CaseError | None = None
