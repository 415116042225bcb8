"""Reading tensors from a DCP folder, on any layout. Nothing here is collective."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.tensor import DTensor, distribute_tensor

from flame.checkpoint.dcp_metadata import read_metadata


class StoredTensors:
    """The tensors of one DCP folder, by key. Its other entries are pickles, and are never read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._metadata = read_metadata(folder)
        self._entries = {
            key: entry
            for key, entry in self._metadata.state_dict_metadata.items()
            if isinstance(entry, TensorStorageMetadata)
        }
        self.shapes = {key: tuple(entry.size) for key, entry in self._entries.items()}

    def dtype(self, key: str) -> torch.dtype:
        return self._entries[key].properties.dtype

    def read(self, key: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        tensor = torch.empty(self.shapes[key], dtype=dtype or self.dtype(key))
        self.read_into({key: tensor})
        return tensor

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        """Fill plain tensors or DTensors. Rows past those stored get the mean of the others."""
        resized = {key: replace(self._entries[key], size=targets[key].shape) for key in targets}
        metadata = replace(self._metadata, state_dict_metadata=dict(resized))
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(dict(targets), metadata)
        reader = FileSystemReader(self.folder)
        reader.set_up_storage_reader(metadata, is_coordinator=False)
        with torch.no_grad():
            for key, target in targets.items():
                if tuple(target.shape) != self.shapes[key]:
                    _fill_rows(target, self.read(key, torch.float32).mean(0))
            reader.read_data(planner.create_local_plan(), planner).wait()


def _fill_rows(target: torch.Tensor, row: torch.Tensor) -> None:
    rows = row.expand(target.shape)
    if isinstance(target, DTensor):
        sharded = distribute_tensor(rows, target.device_mesh, target.placements, src_data_rank=None)
        target, rows = target.to_local(), sharded.to_local()
    target.copy_(rows)
