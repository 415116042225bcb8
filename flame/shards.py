"""Working on a rank's own part of a tensor, whether it is sharded or not."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from flame.torch_compat import foreach_norm, with_local_tensor, without_float8_wrapper


def local(tensor: Tensor) -> Tensor:
    """This rank's values, as a plain tensor that shares their storage."""
    with torch.no_grad():
        part = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return without_float8_wrapper(part).detach()


def shaped_like(model: Tensor, part: Tensor) -> Tensor:
    """`part` as this rank's share of a tensor that is spread as `model` is."""
    return with_local_tensor(model, part) if isinstance(model, DTensor) else part


def fill(target: Tensor, whole: Tensor) -> None:
    """Keep this rank's part of `whole`, which every rank has."""
    if isinstance(target, DTensor):
        whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    local(target).copy_(local(whole))


def gather(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()


def copies(tensor: Tensor) -> int:
    """How many ranks of the tensor's mesh hold each of its values."""
    if not isinstance(tensor, DTensor):
        return 1
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in axes if placement.is_replicate())


def squared_norm(tensors: Sequence[Tensor]) -> Tensor:
    if tensors[0].device.type == "cpu":
        # A CPU adds up one long vector with too little care; row by row it is accurate.
        norms = torch.cat([torch.linalg.vector_norm(t, dim=-1).flatten() for t in tensors])
    else:
        norms = foreach_norm(list(tensors))
    return norms.double().square().sum()
