"""Any torch.optim.Optimizer, with flame's schedule, clipping, skipped steps and checkpoints."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from flame.dtensors import local, shaped_like
from flame.errors import UserError
from flame.optim.base import Optimizer
from flame.optim.groups import Group, named


class TorchOptimizer(Optimizer):
    def __init__(self, inner: torch.optim.Optimizer, groups: list[Group], name: str) -> None:
        self._inner, self._name, self._parameters = inner, name, named(groups)
        scales = {p: group["lr_scale"] for group in groups for p in group["params"]}
        by_group = [{scales.pop(p, None) for p in group["params"]} for group in inner.param_groups]
        if scales or any(len(own) > 1 or None in own for own in by_group):
            raise UserError(f"The optimizer {name} must take flame's parameter groups as they are.")
        self._scales: list[Any] = [next(iter(own), 1) for own in by_group]
        self._settings = self._group_settings()

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor | None, skip: Tensor) -> None:
        if skip.item():
            return
        for parameter in self._parameters.values():
            if divisor is not None and parameter.grad is not None:
                (gradient := local(parameter.grad)).div_(divisor.to(gradient))
        for group, scale in zip(self._inner.param_groups, self._scales, strict=True):
            group["lr"] = lr * scale
        self._inner.step()
        if self._settings is not None:
            self._require_resumable()
            self._settings = None

    def tensors(self) -> dict[str, Tensor]:
        return {key: _as_tensor(state[slot]) for key, state, slot in self._slots()}

    @contextmanager
    def restoring(self, stored: Collection[str]) -> Iterator[dict[str, Tensor]]:
        """torch's optimizers make their state in their first step, so one is taken to no effect."""
        had_state = {key.rpartition(".")[0] for key in stored}
        for name, parameter in self._parameters.items():
            parameter.grad = torch.zeros_like(parameter) if name in had_state else None
        self.step(0.0, None, torch.tensor(False))
        self._inner.zero_grad()
        yield (tensors := self.tensors())
        for key, state, slot in self._slots():
            if not isinstance(state[slot], Tensor):
                state[slot] = type(state[slot])(tensors[key].item())

    def _slots(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        for name, parameter in self._parameters.items():
            state = self._inner.state.get(parameter, {})
            yield from (
                (f"{name}.{slot}", state, slot) for slot in state if state[slot] is not None
            )

    def _group_settings(self) -> str | None:
        left_out = ("params", "lr")
        groups = self._inner.param_groups
        return repr([{k: v for k, v in group.items() if k not in left_out} for group in groups])

    def _require_resumable(self) -> None:
        faults = [
            key
            for key, state, slot in self._slots()
            if not isinstance(state[slot], Tensor | int | float)
            or any(each.is_partial() for each in getattr(state[slot], "placements", ()))
        ]
        if self._group_settings() != self._settings:
            faults.append("its param_groups")
        if faults:
            raise UserError(
                f"The optimizer {self._name} keeps state that no checkpoint can hold, in "
                f"{faults[0]}. Keep it in self.state[parameter], as numbers, or as tensors that "
                "are sharded or replicated."
            )


def _as_tensor(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return shaped_like(value, local(value))
    return torch.tensor(value, dtype=torch.float64)
