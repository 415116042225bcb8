"""Tensor parallelism for blocks whose kernels take only plain tensors, as fla's do.

Weights stay DTensors. A block runs on its own part of each, as a model with fewer heads.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from flame.families.family import Family
from flame.models.torch_private import with_parameters

BY_TOKEN = Shard(1)


def split_block(block: nn.Module, family: Family, mesh: DeviceMesh) -> None:
    for name in family.mixers:
        mixer = block.get_submodule(name)
        mixer.register_forward_pre_hook(partial(_gather_tokens, mesh), with_kwargs=True)
        mixer.register_forward_hook(partial(_scatter_sum, mesh))
        for width in family.split_widths:
            if hasattr(mixer, width):
                setattr(mixer, width, getattr(mixer, width) // mesh.size())
    run_on_own_part(block, mesh, family.split_dimension)


def run_on_own_part(
    module: nn.Module, mesh: DeviceMesh, dimension: Callable[[str], int | None] = lambda _: None
) -> None:
    """The module takes and gives hidden states that are DTensors, split by token."""
    names = []
    for name, parameter in list(module.named_parameters()):
        cut, (path, _, leaf) = dimension(name), name.rpartition(".")
        placement = Replicate() if cut is None else Shard(cut)
        spread = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=None)
        setattr(module.get_submodule(path), leaf, nn.Parameter(spread, parameter.requires_grad))
        names.append(name)
    forward = module.forward

    def on_own_part(hidden: Any, **kwargs: Any) -> Tensor:
        parts = {name: _own_part(module.get_parameter(name)) for name in names}
        with with_parameters(module, parts):
            output = _first(forward(hidden.to_local(), **kwargs))
        return DTensor.from_local(output, mesh, [BY_TOKEN], run_check=False)

    # A compiler starts at the module's own forward, and sees plain tensors.
    module.forward = torch.compiler.disable(on_own_part, recursive=False)


def _own_part(weight: Any) -> Tensor:
    # A whole weight meets only this rank's tokens or heads, and so gets a part of its gradient.
    is_whole = weight.placements[0].is_replicate()
    return weight.to_local(grad_placements=[Partial()] if is_whole else None)


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _gather_tokens(
    mesh: DeviceMesh, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def gather(own: Tensor) -> Tensor:
        spread = DTensor.from_local(own.contiguous(), mesh, [BY_TOKEN], run_check=False)
        return spread.full_tensor(grad_placements=[Partial()])

    if args:
        return (gather(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": gather(kwargs["hidden_states"])}


def _scatter_sum(mesh: DeviceMesh, module: nn.Module, args: Any, output: Any) -> Any:
    parts = DTensor.from_local(_first(output), mesh, [Partial()], run_check=False)
    own = parts.redistribute(placements=[BY_TOKEN]).to_local()
    return (own, *output[1:]) if isinstance(output, tuple) else own
