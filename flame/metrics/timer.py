"""How long this rank computes, apart from how long it waits for others."""

import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn


class BlockTimer:
    """Times the blocks' forward passes, after FSDP has gathered their weights.

    A whole step would tell nothing: it takes as long on every rank as on the slowest.
    """

    def __init__(self, blocks: Iterable[nn.Module], device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        # Each call's start and end: readings of the clock, or CUDA events.
        self._marks: list[Any] = []
        self._queued: list[Any] = []
        self._hooks = []
        for block in blocks:
            self._hooks.append(block.register_forward_pre_hook(self._mark))
            self._hooks.append(
                block.register_forward_hook(self._mark, prepend=True, always_call=True)
            )

    def step_seconds(self) -> float:
        """Call after each step. On a GPU it is the step before, which the guard has waited for."""
        marks, self._marks = self._marks, []
        if not self._on_gpu:
            return sum(marks[1::2]) - sum(marks[::2])
        marks, self._queued = self._queued, marks
        return sum(map(torch.cuda.Event.elapsed_time, marks[::2], marks[1::2])) / 1000

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _mark(self, block: nn.Module, *_: object) -> None:
        if not block.training:  # Validation is no part of a step.
            return
        if self._on_gpu:
            self._marks.append(event := torch.cuda.Event(enable_timing=True))
            event.record()
        else:
            self._marks.append(time.perf_counter())
