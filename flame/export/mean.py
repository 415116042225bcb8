"""Several steps' weights, read as the checkpoint of their mean."""

from collections.abc import Sequence

import torch

from flame.checkpoint.manifest import MODEL
from flame.checkpoint.matching import part_keys
from flame.checkpoint.reading import StoredTensors
from flame.errors import UserError
from flame.export.adapter import has_adapters


class MeanTensors(StoredTensors):
    """Whatever is no floating-point number is the last step's."""

    def __init__(self, steps: Sequence[StoredTensors]) -> None:
        *others, last = self._steps = steps
        self.folder, self.shapes = last.folder, last.shapes
        if any(map(has_adapters, steps)):
            raise UserError(
                "The mean of LoRA factors is not that of the models. Export one --step at a time."
            )
        weights = part_keys(last, MODEL).values()
        for other in others:
            if any(other.shapes.get(key) != last.shapes[key] for key in weights):
                raise UserError(f"{other.folder} and {last.folder} hold different models.")

    def dtype(self, key: str) -> torch.dtype:
        return self._steps[-1].dtype(key)

    def read(self, key: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        if not self.dtype(key).is_floating_point:
            return self._steps[-1].read(key, dtype)
        total = torch.zeros(self.shapes[key], dtype=torch.float64)
        for step in self._steps:
            total += step.read(key)
        return total.div_(len(self._steps)).to(dtype or self.dtype(key))
