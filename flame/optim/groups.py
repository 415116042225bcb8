"""torch's parameter groups: who gets which learning rate and weight decay."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from flame.config.schema import OptimizerConfig
from flame.errors import UserError

Group = dict[str, Any]
# An output ends a residual branch. Experts count as hidden matrices and outputs, as an MLP's do.
Role = Literal["embedding", "head", "hidden", "output", "router", "vector"]


@dataclass(frozen=True)
class Scale:
    """A parameter's roles, and how the model's size changes its training from that at the base."""

    # What it is, and then any other job that it does, as a norm's gain may end a branch.
    roles: tuple[Role, ...] = ("hidden",)
    # Multiples of the learning rate, if Adam updates it and if Muon does.
    rate: float = 1.0
    muon_rate: float = 1.0
    # How large its gradient is, as a multiple.
    gradient: float = 1.0


def is_expert(name: str, parameter: Tensor) -> bool:
    return parameter.ndim == 3 and ".experts." in name


def is_decayed(name: str, parameter: Tensor) -> bool:
    """Whether weight decay applies: to matrices, but not to norms, biases or decay rates."""
    *_, owner, leaf = ["", *name.lower().split(".")]
    return parameter.ndim >= 2 and "norm" not in owner and not leaf.endswith(("bias", "a_log"))


def parameter_groups(
    parameters: Mapping[str, Tensor],
    config: OptimizerConfig,
    hidden_matrices: Collection[str] = (),
    lr_scales: Mapping[str, float] | None = None,
    scales: Mapping[str, Scale] | None = None,
) -> list[Group]:
    """Group the trained parameters by learning rate, weight decay and kind.

    `lr_scales` are a task's, by module, and multiply the config's. `scales` are by parameter.
    """
    groups: dict[tuple[Any, ...], Group] = {}
    for name, parameter in parameters.items():
        if not parameter.requires_grad:
            continue
        rule: Any = next((rule for rule in config.groups if re.search(rule["match"], name)), {})
        own, is_hidden = (scales or {}).get(name, Scale()), name in hidden_matrices
        takes_muon = config.name == "Muon" and (is_hidden or is_expert(name, parameter))
        by_size = own.muon_rate if takes_muon else own.rate
        scale = _module_scale(name, lr_scales or {}) * rule.get("lr_scale", 1)
        scale *= math.prod(getattr(config, f"{role}_lr_scale", 1) for role in own.roles) * by_size
        decay = getattr(config, f"{own.roles[0]}_weight_decay", None)
        decay = (config.weight_decay if decay is None else decay) * is_decayed(name, parameter)
        # A step takes the same share off the weight at any size. Adam's decay joins the gradient.
        decay = rule.get("weight_decay", decay) / by_size
        shared = {
            "lr_scale": scale,
            "weight_decay": decay * own.gradient if config.name == "Adam" else decay,
            "eps_scale": own.gradient,
            "is_hidden": is_hidden,
        }
        empty = {"params": [], "param_names": [], "lr": config.lr * scale}
        group = groups.setdefault(tuple(shared.values()), empty | shared)
        group["params"].append(parameter)
        group["param_names"].append(name)
    return list(groups.values())


def named(groups: Iterable[Group]) -> dict[str, Tensor]:
    """The groups' parameters by name."""
    return {n: p for g in groups for n, p in zip(g["param_names"], g["params"], strict=True)}


def without(groups: Iterable[Group], names: Collection[str]) -> list[Group]:
    """The groups, less the parameters with these names."""
    kept = [
        (group, {n: p for n, p in named([group]).items() if n not in names}) for group in groups
    ]
    return [g | {"params": list(own.values()), "param_names": list(own)} for g, own in kept if own]


def require_matches(config: OptimizerConfig, names: list[str]) -> None:
    """Refuse a rule in optimizer.groups that matches none of the trained `names`.

    They must be those of the whole model, and not of this rank's parts alone.
    """
    left = names
    for rule in config.groups:
        rest = [name for name in left if not re.search(rule["match"], name)]
        if len(rest) == len(left):
            kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in left)
            raise UserError(
                f"optimizer.groups: {rule['match']!r} matches no parameter that trains and that no "
                f"earlier group has. With N for a number, those are: {', '.join(kinds) or 'none'}."
            )
        left = rest


def _module_scale(name: str, by_module: Mapping[str, float]) -> float:
    """The learning rate's multiple for a parameter: that of its innermost module with one."""
    while name and name not in by_module:
        name = name.rpartition(".")[0]
    return by_module.get(name, 1.0)
