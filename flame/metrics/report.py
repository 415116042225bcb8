"""What the trainer says about each step."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """The same on every rank. Reading a tensor waits for the device, so only log steps do."""

    step: int
    loss: torch.Tensor
    grad_norm: torch.Tensor
    skipped_steps: torch.Tensor  # since the run began
    lr: float
    tokens: int  # since the run began
    step_tokens: int
    step_flops: float | None  # of all ranks together; None where the model is not described
    data_hash: str
    data_wait_s: float  # on the rank that waited longest
    source_tokens: dict[str, int]  # of this step
