"""An optimizer as the training loop sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor


class Optimizer(ABC):
    @abstractmethod
    def step(self, lr: float, divisor: Tensor | None, skip: Tensor) -> None:
        """Divide the gradients by `divisor` and update, unless `skip`."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """The state under its parameters' names, so that any layout can load it."""

    def connect(
        self,
        new_group: Callable[[], dist.ProcessGroup | None],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """Collective. `new_group` makes a group of the ranks that share these parameters."""
        return

    @contextmanager
    def restoring(self, stored: Collection[str]) -> Iterator[dict[str, Tensor]]:
        """Gives the tensors to load a checkpoint into, whose names for them are `stored`."""
        yield self.tensors()
