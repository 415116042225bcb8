"""Tensor parallelism, with the sequence split wherever the matrices are not."""

from functools import partial
from typing import Any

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

from flame.families.family import Family
from flame.kernels.loss import FusedLoss, VocabularyShard
from flame.models.derived_stage import DerivedStage
from flame.models.splits import TensorSplit, with_bias
from flame.models.staged import DecoderStage
from flame.models.torch_private import map_tensors, with_parameters
from flame.parallel.tensor_local import (
    BY_TOKEN,
    all_tokens,
    run_on_own_part,
    split_derived_block,
    split_described_block,
)


class _TokenSplit(TensorSplit):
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
    """For torch's styles. Between blocks, compile would drop the gradients of pending tensors."""

    def enter(self, hidden: Tensor) -> Tensor:
        return DTensor.from_local(hidden, self.mesh, [BY_TOKEN], run_check=False)

    def leave(self, hidden: Any) -> Tensor:
        return hidden.to_local()


def split_described(
    stage: DecoderStage, family: Family, mesh: DeviceMesh, splits_vocabulary: bool
) -> None:
    frozen = [name for name, weight in stage.named_parameters() if not weight.requires_grad]
    split = _TokenSplit if family.own_kernels else _DTensorSplit
    stage.tensor_split = split(mesh, splits_vocabulary)
    for block in stage.blocks:
        if family.own_kernels:
            split_described_block(block, family, mesh)
            continue
        parallelize_module(block, mesh, _block_plan(block, family))
        for name in family.mixers:
            block.get_submodule(name).register_forward_pre_hook(_gather_tokens, with_kwargs=True)
    if stage.norm is not None and family.own_kernels:
        run_on_own_part(stage.norm, mesh)
    elif stage.norm is not None:
        parallelize_module(stage.norm, mesh, SequenceParallel())
    _split_ends(stage, mesh, BY_TOKEN)
    # torch's styles make some of their new parameters trainable, whatever the old ones were.
    for name in frozen:
        stage.get_parameter(name).requires_grad_(False)


def split_derived(stage: DerivedStage, mesh: DeviceMesh, splits_vocabulary: bool) -> None:
    stage.tensor_split = _TokenSplit(mesh, splits_vocabulary)
    for index, block in stage.numbered.items():
        split_derived_block(block, stage.family.kinds[index].mixers, mesh)
    ends = _split_ends(stage, mesh, Replicate())
    run_on_own_part(stage, mesh, left_alone=[*ends, *stage.blocks.parameters()])


def _split_ends(stage: Any, mesh: DeviceMesh, embedded: Placement) -> list[nn.Parameter]:
    """By id. One new parameter for each old one, which keeps a tied pair tied."""
    sharded: dict[Tensor, nn.Parameter] = {}
    for end in filter(None, (stage.embedding, stage.head)):
        for name in ("weight", "bias"):
            if (old := getattr(end, name, None)) is not None:
                by_id = distribute_tensor(old.detach(), mesh, [Shard(0)], src_data_rank=None)
                setattr(end, name, sharded.setdefault(old, nn.Parameter(by_id, old.requires_grad)))
    if stage.embedding is not None:
        stage.embedding.forward = partial(_embed, stage.embedding, embedded)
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


def _gather_tokens(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def gather(value: Any) -> Any:
        return value.redistribute(placements=[Replicate()]) if isinstance(value, DTensor) else value

    return tuple(gather(arg) for arg in args), {name: gather(arg) for name, arg in kwargs.items()}


def _first_id(weight: DTensor) -> int:
    mesh = weight.device_mesh
    return -(-weight.shape[0] // mesh.size()) * mesh.get_local_rank()


def _embed(embedding: Any, placement: Placement, ids: Tensor) -> Tensor:
    """Each rank looks up the ids that it holds, by the embedding's own forward, which may scale."""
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
