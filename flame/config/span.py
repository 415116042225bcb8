"""A stage as the recipe gives it, and the steps that it comes to."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Stage:
    """One of `[[stages]]`."""

    name: str
    # By dotted key. One of them is its length: training.steps, tokens or epochs.
    changes: dict[str, Any]
    # Where it is written, for messages.
    place: str = field(default="", compare=False)


@dataclass(frozen=True)
class Span:
    """The steps of a stage. A run without stages has one span, with no name."""

    name: str
    # It trains the steps after `start`, up to `end`.
    start: int
    end: int
    # The same, of the learning-rate schedule that it is part of.
    schedule_start: int
    schedule_end: int
    global_rows: int = 0
    step_tokens: int = 0
    # Of the steps before it, with their padding.
    tokens_before: int = 0
    # An epoch's tokens, by a digest of the keys that they were counted with.
    epoch_tokens: dict[str, int] = field(default_factory=dict)
