"""Each parameter's role, as far as the built model shows it without running."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from flame.models.build import block_names
from flame.models.experts import expert_layers, fused_experts
from flame.optim.groups import Role, is_decayed


class NoRole(Exception):
    """A role cannot be found. The message says why, as a clause about the model."""


@dataclass(frozen=True)
class Part:
    """One parameter's place in the model. A tied matrix counts as the embedding."""

    role: Role
    is_in_block: bool
    # For a matrix, how many inputs each output sums. None where its layer does not tell.
    fan_in: int | None = None


def decoder_blocks(model: Any) -> list[str]:
    """The paths of the blocks that text passes through, without those of an image encoder."""
    decoder, names = set(model.get_decoder().modules()), block_names(model)
    return [name for name in names if model.get_submodule(name) in decoder] or names


def parts_of(model: Any) -> dict[str, Part]:
    """Each parameter's place, by its stored name."""
    blocks = tuple(f"{name}." for name in decoder_blocks(model))
    width, head = model.config.get_text_config().hidden_size, model.get_output_embeddings()
    tables = {part.weight for part in model.modules() if isinstance(part, nn.Embedding)}
    routers = {layer.router for layer in expert_layers(model)}
    stacks = set(fused_experts(model).values())
    parts = {}
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        # One that also scores shared experts has more rows than `expert_layers` looks for.
        is_router = owner in routers or type(owner).__name__.endswith("Router")
        fan_in = _fan_in(owner, parameter, is_router or owner in stacks)
        # A bare tensor is a matrix only if one of its sides is as long as the hidden state.
        sides = parameter.shape[-2:]
        is_bare_matrix = width in sides and 1 not in sides and not isinstance(owner, nn.Conv1d)
        role: Role = "hidden"
        if parameter in tables:
            role = "embedding"
        elif not is_decayed(name, parameter) or not (fan_in or is_bare_matrix):
            role = "vector"
        elif owner is head:
            role = "head"
        elif is_router or ".router." in name or parameter.numel() == fan_in:
            role = "router"  # Also a shared expert's gate: its outputs do not grow with the width.
        parts[name] = Part(role, name.startswith(blocks), fan_in)
    return parts


def _fan_in(owner: nn.Module, weight: Tensor, is_of_mixture: bool) -> int | None:
    if weight.ndim < 2:
        return None
    if isinstance(owner, nn.Conv1d):  # One by channel is a few vectors.
        return weight[0].numel() if owner.groups == 1 else None
    if isinstance(owner, Conv1D) or (is_of_mixture and getattr(owner, "is_transposed", False)):
        return weight.shape[-2]
    return weight.shape[-1] if is_of_mixture or isinstance(owner, nn.Linear) else None
