"""An optimizer of your own: Lion (Chen et al., 2023). See docs/extending.md.

flame train --job.plugins examples/lion.py --optimizer.name Lion --optimizer.lr 3e-4
"""

import torch

from flame import api


class Lion(torch.optim.Optimizer):
    def __init__(self, groups, betas, cautious):
        # Each group has its own lr and weight_decay, and flame sets lr before every step.
        super().__init__(groups, {"betas": betas, "cautious": cautious})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, group)

    def _update(self, parameter, group):
        # On several ranks these are DTensors, and zeros_like shards the state in the same way.
        state, (beta1, beta2) = self.state[parameter], group["betas"]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
        direction = state["momentum"].lerp(parameter.grad, 1 - beta1).sign()
        if group["cautious"]:  # No step against the latest gradient.
            direction *= direction * parameter.grad > 0
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.add_(direction, alpha=-group["lr"])
        state["momentum"].lerp_(parameter.grad, 1 - beta2)


@api.optimizer("Lion")
def lion(groups, config):
    return Lion(groups, (config.beta1, config.beta2), config.options.get("cautious", False))
