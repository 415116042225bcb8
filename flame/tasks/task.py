"""What the engine needs to know about the thing that it trains."""

from collections.abc import Collection, Iterator
from typing import Any, Protocol

import numpy as np
import torch

from flame.config.data import DataConfig
from flame.data.held_out import HeldOut
from flame.data.stream import Stream
from flame.models.assembly import Assembly
from flame.parallel.mesh import Mesh


class Task(Protocol):
    """A model whose last stage returns a loss sum, and a stream whose batches carry a weight.

    The engine divides by the weight of the whole step, so no layout can change the mean.
    """

    def assemble(self, mesh: Mesh) -> Assembly:
        """This rank's stages of the model."""

    def reference(self) -> Assembly:
        """The library's model through its own forward, as one stage, to check layouts against."""

    def initial_weights(
        self, wanted: Collection[str], device: torch.device
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole tensors by their stored names, the same on every layout."""

    def growable(self) -> set[str]:
        """The tensors that weights to start from may hold fewer rows of."""

    def hidden_matrices(self) -> set[str]:
        """The stored names of the matrices that blocks multiply by."""

    def shape(self) -> dict[str, Any]:
        """What a resumed run cannot change, in JSON's types."""

    def model_fields(self) -> dict[str, Any]:
        """The model's whole config, to tell what a resumed run has changed."""

    def open_stream(
        self, global_rows: int, replica: int, replicas: int, state: dict[str, Any] | None
    ) -> Stream: ...

    def held_out(self, source: DataConfig, most_rows: int | None) -> HeldOut:
        """The first rows of one source, to validate on: each once, and the same at every call."""

    def weightless_rows(self, count: int) -> dict[str, np.ndarray]:
        """Rows that add nothing to the loss, for a replica that got fewer than the others."""

    def flops(self, arrays: dict[str, np.ndarray]) -> float | None:
        """Of the forward and backward pass over these rows, if known."""

    def assets(self) -> tuple[Any, Any]:
        """The model's config and its tokenizer: what an export needs besides the weights."""
