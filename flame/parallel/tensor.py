"""Tensor parallelism, with the sequence split wherever the matrices are not."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from flame.families.family import Family
from flame.kernels.loss import FusedLoss, VocabularyShard
from flame.models.staged import DecoderStage, TensorSplit
from flame.parallel.tensor_local import BY_TOKEN, run_on_own_part, split_block


class _SequenceSplit(TensorSplit):
    """Hidden states stay DTensors between blocks: compile drops gradients of pending tensors."""

    def __init__(self, mesh: DeviceMesh, splits_vocabulary: bool) -> None:
        self.mesh = mesh
        self.splits_vocabulary = splits_vocabulary

    def own(self, row_values: Tensor) -> Tensor:
        return row_values.chunk(self.mesh.size(), 1)[self.mesh.get_local_rank()]

    def enter(self, hidden: Tensor) -> Tensor:
        return DTensor.from_local(hidden, self.mesh, [BY_TOKEN], run_check=False)

    def leave(self, hidden: Any) -> Tensor:
        return hidden.to_local()

    def loss(self, fused: FusedLoss, hidden: Any, head: Any, labels: Tensor) -> Tensor:
        if self.splits_vocabulary:
            shard = VocabularyShard(_first_id(head), self.mesh.get_group())
            whole = hidden.full_tensor(grad_placements=[Partial()])
            return fused(whole, head.to_local(), labels, shard)
        whole_head = head.full_tensor(grad_placements=[Partial()])
        return fused(hidden.to_local(), whole_head, self.own(labels))


def split_tensors(
    stage: DecoderStage, family: Family, mesh: DeviceMesh, splits_vocabulary: bool
) -> None:
    frozen = [name for name, weight in stage.named_parameters() if not weight.requires_grad]
    stage.tensor_split = _SequenceSplit(mesh, splits_vocabulary)
    for block in stage.blocks:
        if family.own_kernels:
            split_block(block, family, mesh)
            continue
        parallelize_module(block, mesh, _block_plan(block, family))
        for name in family.mixers:
            block.get_submodule(name).register_forward_pre_hook(_gather_tokens, with_kwargs=True)
    if stage.norm is not None and family.own_kernels:
        run_on_own_part(stage.norm, mesh)
    elif stage.norm is not None:
        parallelize_module(stage.norm, mesh, SequenceParallel())
    # One new parameter for each old one, which keeps a tied pair tied.
    sharded: dict[Tensor, nn.Parameter] = {}
    ends: list[Any] = [end for end in (stage.embedding, stage.head) if end is not None]
    for end in ends:
        if end.weight not in sharded:
            by_id = distribute_tensor(end.weight.detach(), mesh, [Shard(0)], src_data_rank=None)
            sharded[end.weight] = nn.Parameter(by_id, end.weight.requires_grad)
        end.weight = sharded[end.weight]
    if stage.embedding is not None:
        stage.embedding.forward = partial(_embed, stage.embedding)
    # torch's styles make some of their new parameters trainable, whatever the old ones were.
    for name in frozen:
        stage.get_parameter(name).requires_grad_(False)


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


def _embed(embedding: Any, ids: Tensor) -> Tensor:
    """Each rank looks up the ids that it holds, and gets the sum for its own tokens."""
    rows, first = embedding.weight.to_local(), _first_id(embedding.weight)
    own_ids = ids - first
    is_here = (own_ids >= 0) & (own_ids < len(rows))
    padding = embedding.padding_idx
    if padding is not None:
        padding = padding - first if first <= padding < first + len(rows) else None
    found = F.embedding(own_ids * is_here, rows, padding) * is_here[..., None]
    summed = DTensor.from_local(found, embedding.weight.device_mesh, [Partial()], run_check=False)
    return summed.redistribute(placements=[BY_TOKEN]).to_local()
