"""The private torch APIs that model code uses."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only


def leaves(value: Any, kind: type) -> list[Any]:
    """Within any nest of tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, kind)]


def map_tensors(function: Callable[[Any], Tensor], value: Any) -> Any:
    return tree_map_only(Tensor, function, value)


def let_length_vary(vector: Tensor, dimension: int = 0) -> Tensor:
    """Compiled code that gets it is not compiled again for each length."""
    torch._dynamo.maybe_mark_dynamic(vector, dimension)
    return vector


def compile_recomputed_side_effects() -> None:
    """transformers' attention sets and resets a global, which would leave its block uncompiled."""
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


@contextmanager
def with_parameters(module: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """Let tensors that are part of a graph stand in for parameters, which setattr refuses."""
    slots: list[tuple[Any, str, Tensor]] = []
    for name, value in values.items():
        path, _, leaf = name.rpartition(".")
        owner: Any = module.get_submodule(path)._parameters
        slots.append((owner, leaf, owner[leaf]))
        owner[leaf] = value
    try:
        yield
    finally:
        for owner, leaf, original in slots:
            owner[leaf] = original
