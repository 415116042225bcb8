"""The optimizer that a config names."""

import torch

from flame.config.schema import OptimizerConfig
from flame.errors import UserError
from flame.optim.adapter import TorchOptimizer
from flame.optim.base import Optimizer
from flame.optim.groups import Group
from flame.plugins import OPTIMIZERS


def build_optimizer(groups: list[Group], config: OptimizerConfig) -> Optimizer:
    # Copies, since torch's optimizers add their own settings to a group.
    built = OPTIMIZERS.get(config.name, "optimizer.name")(list(map(dict, groups)), config)
    if isinstance(built, torch.optim.Optimizer):
        return TorchOptimizer(built, groups, config.name)
    if not isinstance(built, Optimizer):
        raise UserError(f"The optimizer {config.name} must return a torch.optim.Optimizer.")
    return built
