"""Finding the layers of a mixture of experts that uses transformers' experts interface."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

# DeepSeek's, which shifts the router's choice and not its weights.
ROUTING_BIAS = "e_score_correction_bias"


@dataclass(frozen=True)
class ExpertLayer:
    experts: Any
    router: Any
    # The module that holds ROUTING_BIAS, if there is one.
    bias_holder: Any


def fused_experts(module: nn.Module) -> dict[str, Any]:
    """By path. Each holds all of a layer's experts, with one entry an expert in each weight."""
    return {path: part for path, part in module.named_modules() if "is_concatenated" in vars(part)}


def expert_layers(model: nn.Module) -> list[ExpertLayer]:
    """Empty unless every layer's router is found: the sibling that scores each expert."""
    layers = []
    for path, experts in fused_experts(model).items():
        family = dict(model.get_submodule(path.rpartition(".")[0]).named_modules())
        scoring = [
            part
            for name, part in family.items()
            if "expert" not in name and _scores(getattr(part, "weight", None), experts.num_experts)
            if "gate" in name or "router" in name
        ]
        if len(scoring) != 1:
            return []
        holder = next((part for part in family.values() if hasattr(part, ROUTING_BIAS)), None)
        layers.append(ExpertLayer(experts, scoring[0], holder))
    return layers


def _scores(weight: Any, experts: int) -> bool:
    return isinstance(weight, Tensor) and weight.ndim == 2 and len(weight) == experts


def has_experts(model: nn.Module) -> bool:
    """Of any make."""
    parts = {part for name, _ in model.named_parameters() for part in name.split(".")}
    return any(word in part for part in parts for word in ("expert", "router", "moe"))
