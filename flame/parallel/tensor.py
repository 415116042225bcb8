"""Tensor parallelism, with the sequence split wherever the matrices are not.

A described family is split by torch's parallel styles. Derived families and fla's kernels need
plain tensors: their weights stay DTensors, and a block runs on its own shard of each, as a model
with fewer heads.
"""

import copy
import logging
import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from flame.config.schema import ParallelismConfig
from flame.families.family import Cut, Family, Mixer
from flame.kernels.loss import FusedLoss, VocabularyShard
from flame.models.described import DescribedPart
from flame.models.experts import fused_experts
from flame.models.own_forward.sizes import HEAD_COUNT
from flame.models.own_forward.split import DerivedPart
from flame.models.plan import ModelPart, ModelPlan
from flame.models.splits import TensorSplit, with_bias
from flame.parallel.context import trade
from flame.parallel.experts import exchange
from flame.parallel.mesh import Mesh
from flame.torch_compat import map_tensors, overlap_tensor_collectives, with_parameters

logger = logging.getLogger(__name__)

BY_TOKEN = Shard(1)
# A mixer's attributes that are sums over its heads. A wrong guess here fails the proof.
_ALL_HEADS = re.compile(
    r"(hidden|split|all_head|q|kv|intermediate)_size|(embed|key|value|conv|kv|inner)_dim|d_model"
)


def split_tensors(part: ModelPart, plan: ModelPlan, mesh: Mesh, config: ParallelismConfig) -> None:
    """Leave this rank with its share of a part's heads, MLP columns and vocabulary."""
    if mesh.layout.tensor > 1:
        split: Any = {"described": _split_described, "derived": _split_derived}[plan.forward]
        split(part.decoder, mesh.tensor, splits_vocabulary=not config.disable_loss_parallel)


def overlap_collectives(mesh: Mesh, config: ParallelismConfig) -> None:
    """Switch on asynchronous tensor parallelism, if the job asks for it and the GPUs can do it."""
    if not config.enable_async_tensor_parallel or mesh.layout.tensor == 1:
        return
    if mesh.device.type != "cuda" or not overlap_tensor_collectives(mesh.tensor.get_group()):
        logger.info(
            "No effect without GPUs that reach each other's memory: "
            "parallelism.enable_async_tensor_parallel."
        )


class _TokenSplit(TensorSplit):
    """Between blocks, each rank holds its share of the tokens as a plain tensor."""

    def __init__(self, mesh: DeviceMesh, splits_vocabulary: bool) -> None:
        self.mesh = mesh
        self.splits_vocabulary = splits_vocabulary

    def own(self, row_values: Tensor) -> Tensor:
        return row_values.chunk(self.mesh.size(), 1)[self.mesh.get_local_rank()]

    def loss(self, fused: FusedLoss, hidden: Tensor, head: Any, labels: Tensor) -> Tensor:
        hidden, ends = self.leave(hidden), (head.weight, head.bias)
        if self.splits_vocabulary:
            shard = VocabularyShard(_first_id(head.weight), self.mesh.get_group())
            own = map_tensors(DTensor.to_local, ends)
            return fused(*with_bias(all_tokens(hidden, self.mesh), *own), labels, shard)
        whole = map_tensors(partial(DTensor.full_tensor, grad_placements=[Partial()]), ends)
        return fused(*with_bias(hidden, *whole), self.own(labels))


class _DTensorSplit(_TokenSplit):
    """Hidden states stay DTensors between blocks, for torch's parallel styles.

    Otherwise compile would drop the gradients of tensors whose collective is pending.
    """

    def enter(self, hidden: Tensor) -> Tensor:
        return DTensor.from_local(hidden, self.mesh, [BY_TOKEN], run_check=False)

    def leave(self, hidden: Any) -> Tensor:
        return hidden.to_local()


def _split_described(decoder: DescribedPart, mesh: DeviceMesh, splits_vocabulary: bool) -> None:
    family = decoder.family
    frozen = [name for name, weight in decoder.named_parameters() if not weight.requires_grad]
    split = _TokenSplit if family.own_kernels else _DTensorSplit
    decoder.tensor_split = split(mesh, splits_vocabulary)
    extra = decoder.lookahead.blocks if decoder.lookahead else []
    for block in [*decoder.blocks, *extra]:
        if family.own_kernels:
            _split_described_block(block, family, mesh)
            continue
        parallelize_module(block, mesh, _block_plan(block, family))
        for name in family.mixers:
            block.get_submodule(name).register_forward_pre_hook(_replicate_inputs, with_kwargs=True)
    if decoder.norm is not None and family.own_kernels:
        run_on_own_part(decoder.norm, mesh)
    elif decoder.norm is not None:
        parallelize_module(decoder.norm, mesh, SequenceParallel())
    _split_ends(decoder, mesh, BY_TOKEN)
    for layer in decoder.lookahead.layers if decoder.lookahead else ():
        run_on_own_part(layer.join, mesh)
        run_on_own_part(layer.norm, mesh)
    # torch's styles make some of their new parameters trainable, whatever the old ones were.
    for name in frozen:
        decoder.get_parameter(name).requires_grad_(False)


def _split_derived(decoder: DerivedPart, mesh: DeviceMesh, splits_vocabulary: bool) -> None:
    decoder.tensor_split = _TokenSplit(mesh, splits_vocabulary)
    blocks = [*decoder.numbered.items()]
    if decoder.lookahead:
        blocks += [(decoder.lookahead.plan.template, each) for each in decoder.lookahead.blocks]
    for index, block in blocks:
        _split_derived_block(block, decoder.family.kinds[index].mixers, mesh)
    ends = _split_ends(decoder, mesh, Replicate())
    in_blocks = [weight for _, block in blocks for weight in block.parameters()]
    run_on_own_part(decoder, mesh, left_alone=[*ends, *in_blocks])


def _split_ends(decoder: Any, mesh: DeviceMesh, embedded: Placement) -> list[nn.Parameter]:
    """Shard the embedding and the head by token id, and return their new parameters.

    There is one new parameter for each old one, which keeps a tied pair tied.
    """
    sharded: dict[Tensor, nn.Parameter] = {}
    embedding = (decoder.lookahead or decoder).embedding
    for end in filter(None, (embedding, decoder.head)):
        for name in ("weight", "bias"):
            if (old := getattr(end, name, None)) is not None:
                by_id = distribute_tensor(old.detach(), mesh, [Shard(0)], src_data_rank=None)
                setattr(end, name, sharded.setdefault(old, nn.Parameter(by_id, old.requires_grad)))
    if embedding is not None:
        embedding.forward = partial(_embed, embedding, embedded)
    return list(sharded.values())


class _Whole(ParallelStyle):
    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        for name, weight in list(module.named_parameters()):
            whole = DTensor.from_local(weight.detach(), device_mesh, [Replicate()], run_check=False)
            setattr(module, name, nn.Parameter(whole, weight.requires_grad))
        return module


def _block_plan(block: nn.Module, family: Family) -> dict[str, ParallelStyle]:
    plan: dict[str, ParallelStyle] = {}
    modules = dict(block.named_modules())
    by_token: dict[str, Any] = {"output_layouts": BY_TOKEN, "use_local_output": False}
    for name in filter(modules.__contains__, (*family.column_split, *family.row_split)):
        is_column = name in family.column_split
        if hasattr(modules[name], "lora_A"):
            first = _Whole() if is_column else RowwiseParallel(use_local_output=False)
            plan[f"{name}.lora_A.default"] = first
            plan[f"{name}.lora_B.default"] = ColwiseParallel(**({} if is_column else by_token))
            name = f"{name}.base_layer"
        plan[name] = ColwiseParallel() if is_column else RowwiseParallel(**by_token)
    for name, module in block.named_modules():
        if name in plan or next(module.parameters(recurse=False), None) is None:
            continue
        if any(name.startswith(f"{mixer}.") for mixer in family.mixers):
            # A QK-norm: one weight for all heads, applied to [rows, tokens, own heads, head_dim].
            plan[name] = SequenceParallel(sequence_dim=2, use_local_output=True)
        else:
            plan[name] = SequenceParallel()
    return plan


def _replicate_inputs(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def gather(value: Any) -> Any:
        return value.redistribute(placements=[Replicate()]) if isinstance(value, DTensor) else value

    return tuple(gather(arg) for arg in args), {name: gather(arg) for name, arg in kwargs.items()}


def _first_id(weight: DTensor) -> int:
    mesh = weight.device_mesh
    return -(-weight.shape[0] // mesh.size()) * mesh.get_local_rank()


def _embed(embedding: Any, placement: Placement, ids: Tensor) -> Tensor:
    """Look `ids` up in an embedding that is sharded by id, and sum the ranks' results.

    The embedding's own forward does the lookup, since some scale what they find.
    """
    weight = embedding.weight
    rows, own_ids = weight.to_local(), ids - _first_id(weight)
    is_here = (own_ids >= 0) & (own_ids < len(rows))
    with with_parameters(embedding, {"weight": rows}):
        found = type(embedding).forward(embedding, own_ids * is_here) * is_here[..., None]
    summed = DTensor.from_local(found, weight.device_mesh, [Partial()], run_check=False)
    if not placement.is_replicate():
        return summed.redistribute(placements=[placement]).to_local()
    # Each rank goes on with its own tokens. Not a view, which the model may change in place.
    return summed.full_tensor(grad_placements=[Partial()]).clone()


def _split_described_block(block: nn.Module, family: Family, mesh: DeviceMesh) -> None:
    for mixer in map(block.get_submodule, family.mixers):
        _connect(mixer, mixer, mesh)
        _divide(mixer, family.split_widths, mesh.size())

    def cut_of(name: str) -> Cut | None:
        return None if (dimension := family.split_dimension(name)) is None else Cut(dimension)

    run_on_own_part(block, mesh, cut_of=cut_of)


def _split_derived_block(block: nn.Module, mixers: Sequence[Mixer], mesh: DeviceMesh) -> None:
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
    """Shard a module's weights as `cut_of` says, and have it run on this rank's plain shards.

    `summed` names biases that every rank adds before an all-reduce, so each adds only its share.
    The parameters in `left_alone` are not touched.
    """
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
    """This rank's values of a weight, as a plain tensor that gradients flow back through."""
    # A whole weight meets only this rank's tokens or heads, and so gets a part of its gradient.
    is_whole = weight.placements[0].is_replicate()
    return weight.to_local(grad_placements=[Partial()] if is_whole else None)


def _part_of_each_section(cut: Cut, size: int, mesh: DeviceMesh) -> Callable[[Any], Tensor]:
    """A function that fetches this rank's heads from each section of a fused weight.

    The weight is held in the library's order, so that a checkpoint fits any layout.
    """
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
    """Gather the hidden states of all tensor ranks' tokens."""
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
