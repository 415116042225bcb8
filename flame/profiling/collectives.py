"""A debugging mode in which no collective overlaps with anything."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from flame.profiling.torch_private import TorchDispatchMode, is_collective, wait_for


class SynchronousCollectives(TorchDispatchMode):
    """An error or a hang then shows at the call that caused it, with that call's stack."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile would be off, and the run would not be the one to debug."""
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if DTensor in types:
            return NotImplemented  # A DTensor goes first, and its collectives come back here.
        if not is_collective(func):
            return func(*args, **kwargs or {})
        self._finish_queued_work()
        result = func(*args, **kwargs or {})
        wait_for(func, result)
        self._finish_queued_work()
        return result

    def _finish_queued_work(self) -> None:
        # Not the whole device, where a pipeline's send may be waiting for its receiver.
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
