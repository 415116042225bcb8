"""AdamW and Adam on each rank's own shards."""

import torch
from torch import Tensor
from torch.optim.adam import adam

from flame.config.schema import OptimizerConfig
from flame.dtensors import local, shaped_like
from flame.optim.groups import Group, named
from flame.optim.optimizer import Optimizer
from flame.torch_compat import foreach_divide

SLOTS = ("exp_avg", "exp_avg_sq", "step")


class Adam(Optimizer):
    """Adam or AdamW. Its state exists from the start, and `tensors` shares that state's storage."""

    def __init__(self, groups: list[Group], config: OptimizerConfig) -> None:
        self._config = config
        self._parameters = named(groups)
        self._state = {name: self._first_state(p) for name, p in self._parameters.items()}
        # Groups that differ in nothing else share one kernel launch.
        self._groups: dict[tuple[float, float, float], list[str]] = {}
        for group in groups:
            settings = group["weight_decay"], group["lr_scale"], config.eps * group["eps_scale"]
            self._groups.setdefault(settings, []).extend(group["param_names"])

    def _first_state(self, parameter: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own = local(parameter)
        step_device = own.device if self._config.implementation == "fused" else "cpu"
        return torch.zeros_like(own), torch.zeros_like(own), torch.zeros((), device=step_device)

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}.{slot}": value if slot == "step" else shaped_like(parameter, value)
            for name, parameter in self._parameters.items()
            for slot, value in zip(SLOTS, self._state[name], strict=True)
        }

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor | None, skip: Tensor) -> None:
        """Update the weights. With the fused kernel, the host waits for nothing."""
        config = self._config
        is_fused = config.implementation == "fused"
        if not is_fused and skip.item():
            return
        for (decay, multiple, eps), names in self._groups.items():
            found = {n: g for n in names if (g := self._parameters[n].grad) is not None}
            if not found:
                continue
            weights = [local(self._parameters[name]) for name in found]
            gradients = [local(gradient) for gradient in found.values()]
            means, squares, steps = zip(*(self._state[name] for name in found), strict=True)
            scale = None if divisor is None else divisor.to(weights[0].device, torch.float32)
            if scale is not None and not is_fused:
                foreach_divide(gradients, scale)
            adam(
                weights,
                gradients,
                list(means),
                list(squares),
                [],
                list(steps),
                fused=is_fused,
                foreach=config.implementation == "foreach",
                grad_scale=scale if is_fused else None,
                found_inf=skip.to(weights[0].device, torch.float32) if is_fused else None,
                decoupled_weight_decay=config.name != "Adam",
                amsgrad=False,
                beta1=config.beta1,
                beta2=config.beta2,
                lr=lr * multiple,
                weight_decay=decay,
                eps=eps,
                maximize=False,
            )
