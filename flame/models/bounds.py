"""Packed documents as `cu_seqlens`, which fla's kernels take, made with no host sync."""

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
    bounds = torch.from_numpy(np.flatnonzero(np.append(document_starts, True))).int()
    return let_length_vary(_on_device(bounds, position_ids.device))


def _on_device(values: Tensor, device: torch.device) -> Tensor:
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values
