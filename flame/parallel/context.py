"""Context parallelism: each rank holds a part of every row, and only attention spans them."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from flame.kernels.attention import Attend
from flame.models.staged import ContextSplit

HEADS, TOKENS = 1, 2


class AllGatherSplit(ContextSplit):
    """Every rank gathers all keys and values.

    Late queries see more keys, so a rank takes one early and one late chunk of the row.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh
        self.ranks = mesh.size()
        self.rank = mesh.get_local_rank()

    def own(self, row_values: Tensor) -> Tensor:
        chunks = row_values.chunk(2 * self.ranks, 1)
        return torch.cat([chunks[self.rank], chunks[-1 - self.rank]], 1)

    def queries(self, row_values: Tensor) -> Tensor:
        return self.own(row_values)

    def attend(
        self, kernel: Attend, query: Tensor, key: Tensor, value: Tensor, **kw: Any
    ) -> Tensor:
        own = DTensor.from_local(torch.stack([key, value])[None], self.mesh, [Shard(0)])
        # Each rank's queries give every key a part of its gradient.
        # Not full_tensor, at which torch 2.11 breaks a compiled graph.
        whole = own.redistribute(placements=[Replicate()])
        by_rank = whole.to_local(grad_placements=[Partial()]).unbind()
        early, late = zip(*(part.chunk(2, 1 + TOKENS) for part in by_rank), strict=True)
        key, value = torch.cat([*early, *reversed(late)], 1 + TOKENS).unbind()
        return kernel(query, key, value, **kw)


class UlyssesSplit(ContextSplit):
    """For attention, ranks trade their part of the tokens for a part of the heads."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh
        self.ranks = mesh.size()
        self.rank = mesh.get_local_rank()

    def own(self, row_values: Tensor) -> Tensor:
        return row_values.chunk(self.ranks, 1)[self.rank]

    def attend(
        self, kernel: Attend, query: Tensor, key: Tensor, value: Tensor, **kw: Any
    ) -> Tensor:
        whole_rows = (self._trade(tensor, TOKENS, HEADS) for tensor in (query, key, value))
        return self._trade(kernel(*whole_rows, **kw), HEADS, TOKENS)

    def _trade(self, tensor: Tensor, split_now: int, split_next: int) -> Tensor:
        held = DTensor.from_local(tensor.contiguous(), self.mesh, [Shard(split_now)])
        return held.redistribute(placements=[Shard(split_next)]).to_local()


CONTEXT_SPLITS = {"allgather": AllGatherSplit, "ulysses": UlyssesSplit}
