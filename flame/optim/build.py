"""The optimizer that a config names."""

import logging
from collections.abc import Callable, Collection, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from flame.config.schema import OptimizerConfig
from flame.optim.adam import Adam
from flame.optim.muon import Muon

logger = logging.getLogger(__name__)

Optimizer = Adam | Muon


def build_optimizer(
    parameters: Mapping[str, Tensor],
    hidden_matrices: Collection[str],
    lr_scales: Mapping[str, float],
    config: OptimizerConfig,
    new_group: Callable[[], dist.ProcessGroup | None],
    device: torch.device,
    dtype: torch.dtype,
) -> Optimizer:
    """Collective. `new_group` makes a group of the ranks that share these parameters."""
    if config.name != "Muon":
        return Adam(parameters, config, lr_scales)
    if any(p.ndim == 3 and p.requires_grad and ".experts." in n for n, p in parameters.items()):
        logger.warning("Muon takes two-dimensional matrices only, so fused experts get AdamW.")
    return Muon(parameters, hidden_matrices, config, new_group(), device, dtype, lr_scales)
