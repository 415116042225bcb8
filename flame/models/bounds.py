"""Packed documents as `cu_seqlens`, which fla's kernels take, made with no host sync."""

import sys
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flame.models.torch_private import let_length_vary


def cu_seqlens(position_ids: Tensor, document_starts: np.ndarray | None = None) -> Tensor:
    """Where each document starts in the rows laid end to end, and where the last one stops.

    `document_starts` is `position_ids == 0`, from the loader. Without it, the device is asked.
    """
    if document_starts is None:
        document_starts = (position_ids == 0).cpu().numpy()
    return with_host_copy(np.flatnonzero(np.append(document_starts, True)), position_ids.device)


def row_bounds(
    input_ids: Tensor, position_ids: Tensor | None, document_starts: np.ndarray | None
) -> Tensor:
    """As `cu_seqlens`. Rows that are not packed are one document each."""
    if position_ids is not None:
        return cu_seqlens(position_ids, document_starts)
    rows, length = input_ids.shape
    return with_host_copy(np.arange(rows + 1) * length, input_ids.device)


def with_host_copy(places: np.ndarray, device: torch.device) -> Any:
    on_host = torch.from_numpy(places).int()
    bounds: Any = _copy_to(device, on_host)
    bounds.on_host = on_host
    if "fla.ops.utils" in sys.modules:
        _index_chunks_on_host()
    return let_length_vary(bounds)


def _copy_to(device: torch.device, values: Tensor) -> Tensor:
    source = values.pin_memory() if device.type == "cuda" else values
    return source.to(device, non_blocking=True, copy=True)


@cache
def _index_chunks_on_host() -> None:
    """fla reads `cu_seqlens` back to cut documents into chunks. Its layers take no host copy."""
    from fla.ops.utils import prepare_chunk_indices as original
    from fla.utils import tensor_cache

    @torch.compiler.disable
    @tensor_cache
    def from_host_copy(cu_seqlens: Any, chunk_size: int, cu_seqlens_cpu: Any = None) -> Tensor:
        if not hasattr(cu_seqlens, "on_host"):
            return original(cu_seqlens, chunk_size, cu_seqlens_cpu)
        return _copy_to(cu_seqlens.device, original(cu_seqlens.on_host, chunk_size))

    for name, module in list(sys.modules.items()):
        if name.startswith("fla.") and vars(module).get("prepare_chunk_indices") is original:
            vars(module)["prepare_chunk_indices"] = from_host_copy
