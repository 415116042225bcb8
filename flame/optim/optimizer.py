"""What the training loop asks of an optimizer, and building the one that a config names."""

from abc import ABC, abstractmethod
from collections import UserDict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flame.config.schema import OptimizerConfig
from flame.config.values import show
from flame.dtensors import local, shaped_like
from flame.errors import UserError
from flame.optim.groups import Group, named
from flame.plugins import OPTIMIZERS, describe


class Optimizer(ABC):
    """An optimizer as the training loop sees it."""

    @abstractmethod
    def step(self, lr: float, divisor: Tensor | None, skip: Tensor) -> None:
        """Divide the gradients by `divisor` and update, unless `skip`."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """The state under its parameters' names, so that any layout can load it."""

    def connect(
        self,
        new_group: Callable[[], dist.ProcessGroup | None],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """Collective: join the ranks that share these parameters, with `new_group`."""
        return

    @contextmanager
    def restoring(self, stored: Collection[str]) -> Iterator[dict[str, Tensor]]:
        """Yield the tensors to load saved state into. `stored` are its names in the checkpoint."""
        yield self.tensors()


class TorchOptimizer(Optimizer):
    """Any torch.optim.Optimizer, with flame's schedule, clipping, skips and checkpoints."""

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
        """Create the state by a step at learning rate 0, and yield its tensors to load into.

        torch's optimizers make their state only in their first step.
        """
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


class _Options(UserDict[str, Any]):
    """optimizer.options, which notes the names that are asked for, with or without a value."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.data, self.asked = deepcopy(options), set[str]()

    def __getitem__(self, name: str) -> Any:
        self.asked.add(name)
        return self.data[name]

    def __contains__(self, name: object) -> bool:
        self.asked.add(str(name))
        return name in self.data


def _call_with_options(groups: list[Group], config: OptimizerConfig) -> object:
    """Call the optimizer's registered function, and refuse the options that it does not read."""
    options: Any = _Options(config.options)
    build = OPTIMIZERS.get(config.name, "optimizer.name")
    try:
        # Copies, since torch's optimizers add their own settings to a group.
        built = build(list(map(dict, groups)), replace(config, options=options))
    except (KeyError, TypeError, ValueError) as error:
        if not options.asked:
            raise
        raise UserError(
            f"The optimizer {config.name} cannot be built with optimizer.options "
            f"{show(config.options)}: {describe(error)}"
        ) from error
    if unread := [name for name in config.options if name not in options.asked]:
        raise UserError(
            f"The optimizer {config.name} does not use optimizer.options.{unread[0]}. Of "
            f"config.options, its function reads: {', '.join(sorted(options.asked)) or 'nothing'}."
        )
    return built


def build_optimizer(groups: list[Group], config: OptimizerConfig) -> Optimizer:
    built = _call_with_options(groups, config)
    if isinstance(built, torch.optim.Optimizer):
        return TorchOptimizer(built, groups, config.name)
    if not isinstance(built, Optimizer):
        raise UserError(f"The optimizer {config.name} must return a torch.optim.Optimizer.")
    return built
