"""Tensor parallelism on plain tensors, for derived families and for fla's kernels.

Weights stay DTensors. A block runs on its own part of each, as a model with fewer heads.
"""

import copy
import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from flame.families.derived import Cut, Mixer
from flame.families.family import Family
from flame.models.experts import fused_experts
from flame.models.sizes import HEAD_COUNT
from flame.models.torch_private import map_tensors, with_parameters
from flame.parallel.context import trade
from flame.parallel.exchange import exchange

BY_TOKEN = Shard(1)
# A mixer's attributes that are sums over its heads. A wrong guess here fails the proof.
_ALL_HEADS = re.compile(
    r"(hidden|split|all_head|q|kv|intermediate)_size|(embed|key|value|conv|kv|inner)_dim|d_model"
)


def split_described_block(block: nn.Module, family: Family, mesh: DeviceMesh) -> None:
    for mixer in map(block.get_submodule, family.mixers):
        _connect(mixer, mixer, mesh)
        _divide(mixer, family.split_widths, mesh.size())

    def cut_of(name: str) -> Cut | None:
        return None if (dimension := family.split_dimension(name)) is None else Cut(dimension)

    run_on_own_part(block, mesh, cut_of=cut_of)


def split_derived_block(block: nn.Module, mixers: Sequence[Mixer], mesh: DeviceMesh) -> None:
    for mixer in mixers:
        module: Any = block.get_submodule(mixer.path)
        _connect(module, block.get_submodule(mixer.output), mesh)
        _narrow(block, mixer, mesh.size())
        for norm in map(block.get_submodule, mixer.wide_norms):
            norm.forward = partial(_with_all_heads, mesh, norm.forward)
    # Experts get this rank's tokens, and FSDP shards them over the tensor ranks too.
    routed = [weight for part in fused_experts(block).values() for weight in part.parameters()]
    biases = [f"{mixer.output}{inner}.bias" for mixer in mixers for inner in ("", ".base_layer")]

    def cut_of(name: str) -> Cut | None:
        return next(filter(None, (mixer.cut_of(name) for mixer in mixers)), None)

    run_on_own_part(block, mesh, routed, cut_of, summed=biases)


def run_on_own_part(
    module: nn.Module,
    mesh: DeviceMesh,
    left_alone: Collection[Tensor] = (),
    cut_of: Callable[[str], Cut | None] = lambda _: None,
    summed: Collection[str] = (),
) -> None:
    """`summed` are biases that every rank adds to a result, before those are added up."""
    takers: dict[str, Callable[[Any], Tensor]] = {}
    for name, parameter in list(module.named_parameters()):
        if any(parameter is other for other in left_alone):
            continue
        cut, (path, _, leaf) = cut_of(name), name.rpartition(".")
        placement = Replicate() if cut is None else Shard(cut.dimension)
        spread = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=None)
        setattr(module.get_submodule(path), leaf, nn.Parameter(spread, parameter.requires_grad))
        takers[name] = own_part
        if name in summed:
            takers[name] = lambda bias: own_part(bias) / mesh.size()
        elif cut and len(cut.shares) > 1:
            takers[name] = _part_of_each_section(cut, parameter.shape[cut.dimension], mesh)
    forward = module.forward

    def on_own_part(*args: Any, **kwargs: Any) -> Any:
        parts = {name: take(module.get_parameter(name)) for name, take in takers.items()}
        with with_parameters(module, parts):
            return forward(*args, **kwargs)

    # A compiler starts at the module's own forward, and sees plain tensors.
    module.forward = torch.compiler.disable(on_own_part, recursive=False)


@torch.compiler.disable
def own_part(weight: Any) -> Tensor:
    # A whole weight meets only this rank's tokens or heads, and so gets a part of its gradient.
    is_whole = weight.placements[0].is_replicate()
    return weight.to_local(grad_placements=[Partial()] if is_whole else None)


def _part_of_each_section(cut: Cut, size: int, mesh: DeviceMesh) -> Callable[[Any], Tensor]:
    """A fused weight is held in the library's order, so that a checkpoint fits any layout."""
    ranks, rank = mesh.size(), mesh.get_local_rank()
    by_section = [np.arange(ranks).repeat(section // ranks) for section in cut.sections(size)]
    users = np.concatenate(by_section).reshape(ranks, -1)
    order = torch.from_numpy(users[rank].argsort(kind="stable")).to(mesh.device_type)
    sent, received = np.bincount(users[rank], minlength=ranks), (users == rank).sum(1)

    @torch.compiler.disable
    def take(weight: Any) -> Tensor:
        rows = weight.to_local().movedim(cut.dimension, 0).index_select(0, order)
        own = exchange(rows, sent.tolist(), received.tolist(), mesh.get_group())
        return own.movedim(0, cut.dimension)

    return take


def _narrow(block: nn.Module, mixer: Mixer, ranks: int) -> None:
    module: Any = block.get_submodule(mixer.path)
    _divide(
        module,
        [n for n in vars(module) if HEAD_COUNT.fullmatch(n) or _ALL_HEADS.fullmatch(n)],
        ranks,
    )
    if hasattr(module, "config"):
        module.config = copy.copy(module.config)
        _divide(module.config, list(filter(HEAD_COUNT.fullmatch, vars(module.config))), ranks)
    for path in {name.rpartition(".")[0] for name in mixer.cuts} - {mixer.output}:
        # The sizes that GPT-2's linear layers and a depthwise convolution go by.
        layer = block.get_submodule(path)
        _divide(getattr(layer, "base_layer", layer), ("nf", "groups"), ranks)


def _divide(holder: Any, names: Collection[str], ranks: int) -> None:
    for name in names:
        if type(size := vars(holder).get(name)) is int:
            vars(holder)[name] = size // ranks


def _with_all_heads(mesh: DeviceMesh, forward: Callable[..., Tensor], *args: Any, **kw: Any) -> Any:
    args, kw = map_tensors(lambda part: trade(part, mesh, part.ndim - 1, 1), (args, kw))
    output = forward(*args, **kw)
    return trade(output, mesh, 1, output.ndim - 1)


def _connect(mixer: nn.Module, last: nn.Module, mesh: DeviceMesh) -> None:
    mixer.register_forward_pre_hook(partial(_gather_tokens, mesh), with_kwargs=True)
    last.register_forward_hook(partial(_scatter_sum, mesh))


def all_tokens(own: Tensor, mesh: DeviceMesh) -> Tensor:
    spread = DTensor.from_local(own.contiguous(), mesh, [BY_TOKEN], run_check=False)
    return spread.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])


def _gather_tokens(
    mesh: DeviceMesh, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (all_tokens(args[0], mesh), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": all_tokens(kwargs["hidden_states"], mesh)}


def _scatter_sum(mesh: DeviceMesh, module: nn.Module, args: Any, output: Any) -> Any:
    first, *rest = output if isinstance(output, tuple) else (output,)
    parts = DTensor.from_local(first, mesh, [Partial()], run_check=False)
    own = parts.redistribute(placements=[BY_TOKEN]).to_local()
    return (own, *rest) if isinstance(output, tuple) else own
