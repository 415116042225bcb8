"""A plug-in that replaces Muon by one with the ingredients that flame does not ship.

Each is switched on in optimizer.options. It serves only unbroken runs of dense models on one rank.
"""

from dataclasses import replace

import torch
from torch import Tensor

from flame.config.schema import OptimizerConfig
from flame.optim.groups import Group
from flame.optim.muon import ADAMW_UPDATE_RMS, Muon, Round, _views
from flame.plugins import OPTIMIZERS


class TrialMuon(Muon):
    def __init__(self, groups: list[Group], config: OptimizerConfig) -> None:
        super().__init__(groups, config)
        # NorMuon: even out the rows of each update.
        self._evens_rows = config.options.get("normuon", False)
        # Decay only where the update also shrinks the weight.
        self._is_cautious = config.options.get("cautious", False)
        # The steps over which the matrices' decay falls to 0, and the momentum rises by 0.1.
        self._decay_steps = config.options.get("decay_steps", 0)
        self._momentum_steps = config.options.get("momentum_steps", 0)
        self._final_momentum, self._steps = config.momentum, 0
        self._row_squares: dict[str, Tensor] = {}

    def step(self, lr: float, divisor: Tensor | None, skip: Tensor) -> None:
        self._steps += 1
        momentum = self._final_momentum - 0.1 * self._share_left(self._momentum_steps)
        self._config = replace(self._config, momentum=momentum)
        super().step(lr, divisor, skip)

    def _share_left(self, steps: int) -> float:
        return max(0, 1 - self._steps / steps) if steps else 0

    def _update(self, each: Round, flat: Tensor, rate: Tensor) -> None:
        weights = self._weights(each)
        for name, weight, update in zip(each.names, weights, _views(flat, weights), strict=True):
            group = self._group_of[name]
            if self._evens_rows:
                squares = self._row_squares.setdefault(name, weight.new_zeros(len(weight), 1))
                squares.lerp_(update.square().mean(1, keepdim=True), 0.1)
                norm = update.norm()
                update.div_(squares.sqrt() + 1e-10)
                update.mul_(norm / (update.norm() + 1e-10))
            decay = group["weight_decay"] * weight
            if self._is_cautious:
                decay = torch.where(update * weight >= 0, decay, 0)
            if self._decay_steps:
                decay *= self._share_left(self._decay_steps)
            size = ADAMW_UPDATE_RMS * max(weight.shape) ** 0.5
            weight -= rate * group["lr_scale"] * (size * update + decay)


# Under Muon's own name, since [scaling] has no rules for another.
OPTIMIZERS.names()
OPTIMIZERS._entries["Muon"] = TrialMuon
