"""Inside a case: running steps only when it is this case's turn, and timing them."""

import functools
import logging
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from flame.metrics.hardware import peak_memory_gib
from flame.tools.bench.case import Timing, Turn


class Pacer:
    """The case's loop calls `begin` before its first step and `after_step` after each."""

    def __init__(self, channel: Connection, timing: Timing) -> None:
        self._channel = channel
        self._turns = iter(timing.turns)
        self._steps = range(0)
        self._results: list[tuple[Tensor, Tensor]] = []
        self._spans: list[tuple[Any, Any]] = []
        self._warnings = _Warnings()
        logging.getLogger("flame").addHandler(self._warnings)

    def begin(self, device: torch.device) -> None:
        self._device = device
        self._finish_queued_work()
        self._channel.send(None)
        self._wait_for_turn()

    def counted(self, function: Callable) -> Callable:
        """`function`, with its time counted as inside the step's real work."""

        @functools.wraps(function)
        def timed(*arguments: Any, **options: Any) -> Any:
            began = self._mark()
            result = function(*arguments, **options)
            self._spans.append((began, self._mark()))
            return result

        return timed

    def after_step(self, loss: Tensor, grad_norm: Tensor) -> None:
        self._results.append((loss, grad_norm))
        if len(self._results) < len(self._steps):
            return
        self._finish_queued_work()
        seconds = time.perf_counter() - self._began
        turn = Turn(
            steps=self._steps,
            seconds=seconds,
            inside_seconds=sum(map(self._length, self._spans)) if self._spans else None,
            losses=[float(loss) for loss, _ in self._results],
            grad_norms=[float(norm) for _, norm in self._results],
            memory_gib=peak_memory_gib(self._device),
            warnings=self._warnings.messages,
        )
        self._channel.send(turn)
        self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        """After the last turn this waits until the command ends the process."""
        self._results, self._spans = [], []
        self._channel.recv()
        self._steps = range(self._steps.stop, self._steps.stop + next(self._turns))
        self._began = time.perf_counter()

    def _finish_queued_work(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def _mark(self) -> Any:
        """The time by the device's clock, which a GPU gives without being waited for."""
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _length(self, span: tuple[Any, Any]) -> float:
        began, ended = span
        return began.elapsed_time(ended) / 1000 if self._device.type == "cuda" else ended - began


class _Warnings(logging.Handler):
    """A kernel that fell back, for one, must not pass for the kernel that was asked for."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self.messages:
            self.messages.append(message)
