"""AdamW and Adam on each rank's own shards."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adam import adam

from flame.config.schema import OptimizerConfig
from flame.shards import local, shaped_like
from flame.torch_compat import foreach_divide

SLOTS = ("exp_avg", "exp_avg_sq", "step")


def is_decayed(name: str, parameter: Tensor) -> bool:
    """Norms, biases and an SSM's decay rates are not, and a few of them have two dimensions."""
    *_, owner, leaf = ["", *name.lower().split(".")]
    return parameter.ndim >= 2 and "norm" not in owner and not leaf.endswith(("bias", "a_log"))


def lr_scale(name: str, by_module: Mapping[str, float] | None) -> float:
    """That of the innermost module that has one."""
    while by_module and name:
        if name in by_module:
            return by_module[name]
        name = name.rpartition(".")[0]
    return 1.0


class Adam:
    """Its state exists from the start under the parameters' names, so any layout can load it."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        config: OptimizerConfig,
        lr_scales: Mapping[str, float] | None = None,
    ) -> None:
        self._config = config
        self._parameters = {name: p for name, p in parameters.items() if p.requires_grad}
        self._state = {name: self._first_state(p) for name, p in self._parameters.items()}
        self._groups: dict[tuple[float, float], list[str]] = {}
        for name, parameter in self._parameters.items():
            decay = config.weight_decay if is_decayed(name, parameter) else 0.0
            self._groups.setdefault((decay, lr_scale(name, lr_scales)), []).append(name)

    def _first_state(self, parameter: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own = local(parameter)
        step_device = own.device if self._config.implementation == "fused" else "cpu"
        return torch.zeros_like(own), torch.zeros_like(own), torch.zeros((), device=step_device)

    def tensors(self) -> dict[str, Tensor]:
        """The state, sharing its storage: loading into these tensors restores the optimizer."""
        return {
            f"{name}.{slot}": value if slot == "step" else shaped_like(parameter, value)
            for name, parameter in self._parameters.items()
            for slot, value in zip(SLOTS, self._state[name], strict=True)
        }

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor | None, skip: Tensor) -> None:
        """Divide the gradients by `divisor` and update, unless `skip`. Fused, nothing syncs."""
        config = self._config
        is_fused = config.implementation == "fused"
        if not is_fused and skip.item():
            return
        for (decay, multiple), names in self._groups.items():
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
                eps=config.eps,
                maximize=False,
            )
