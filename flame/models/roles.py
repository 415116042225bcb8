"""What each parameter of a language model does: its role, and whether it ends a residual branch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from flame.families.family import Family
from flame.models.build import block_names
from flame.models.experts import expert_layers
from flame.optim.groups import Role, is_decayed

# Parameters that together multiply a result, each with the value at which it multiplies by 0. That
# is -1 for the gain of a norm that computes (1 + weight) * x, and 0 for any other.
Multipliers = Mapping[str, float]


@dataclass(frozen=True)
class Part:
    """One parameter's place in the model."""

    role: Role
    is_in_block: bool
    # For a matrix, how many inputs each output sums.
    fan_in: int = 1


def parts_of(model: Any) -> dict[str, Part]:
    """Each parameter's place, by its stored name. A tied matrix counts as the embedding."""
    blocks = tuple(f"{name}." for name in block_names(model))
    routers = {layer.router for layer in expert_layers(model)}
    head = model.get_output_embeddings()
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    parts = {}
    for name, parameter in model.named_parameters():
        owner, is_in_block = model.get_submodule(name.rpartition(".")[0]), name.startswith(blocks)
        is_matrix = is_decayed(name, parameter) and not isinstance(owner, nn.Conv1d)
        if parameter in tables:
            parts[name] = Part("embedding", is_in_block)
        elif not is_matrix:
            parts[name] = Part("vector", is_in_block)
        else:
            rows, columns = parameter.shape[-2:]
            is_transposed = isinstance(owner, Conv1D) or getattr(owner, "is_transposed", False)
            role: Role = "head" if owner is head else "router" if owner in routers else "hidden"
            parts[name] = Part(role, is_in_block, rows if is_transposed else columns)
    return parts


def described_outputs(model: nn.Module, family: Family) -> Multipliers:
    """The parameters that end the residual branches of a stock model with a `Family`."""
    depth = len(list(model.get_submodule(family.blocks).children()))
    paths = [f"{family.blocks}.{i}.{path}" for i in range(depth) for path in family.row_split]
    return {name: 0.0 for p in paths for name, _ in model.get_submodule(p).named_parameters(p)}
