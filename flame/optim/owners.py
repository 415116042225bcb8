"""Applying a function of a whole matrix to sharded matrices, each once and on one rank."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from flame.dtensors import regions

Region = tuple[slice, ...]


class Owners:
    """In each round, every rank owns at most one matrix, so one matrix is all that it holds."""

    def __init__(self, matrices: Mapping[str, Tensor], group: dist.ProcessGroup | None) -> None:
        self._group = group
        self._shapes = {name: matrix.shape for name, matrix in matrices.items()}
        self._held: dict[str, list[Region]] = {}
        self._senders: dict[str, set[int]] = {}
        ranks = dist.get_process_group_ranks(group) if group else [0]
        # Matrices of like size go together, so that no rank waits long for another.
        names = sorted(matrices, key=lambda name: (matrices[name].numel(), name))
        self._rounds = [names[i : i + len(ranks)] for i in range(0, len(names), len(ranks))]
        if group is None:
            return
        by_layout: dict[object, list[Region]] = {}
        for index, name in enumerate(names):
            matrix = matrices[name]
            layout = (matrix.shape, getattr(matrix, "placements", None))
            if layout not in by_layout:
                by_layout[layout] = list(map(regions(matrix).__getitem__, ranks))
            self._held[name] = by_layout[layout]
            self._senders[name] = _nearest_holders(by_layout[layout], index % len(ranks))

    def transform(
        self, own_part: Callable[[str], Tensor], function: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """Each matrix's name, with this rank's part of `function` of the whole. Collective."""
        for names in self._rounds:
            parts = [own_part(name) for name in names]
            if self._group is None:
                results = [function(part) for part in parts]
            else:
                results = self._round(self._group, names, parts, function)
            yield from zip(names, results, strict=True)

    def _round(
        self,
        group: dist.ProcessGroup,
        names: list[str],
        parts: list[Tensor],
        function: Callable[[Tensor], Tensor],
    ) -> list[Tensor]:
        rank, nothing = group.rank(), parts[0].new_empty(0)
        idle = [nothing] * (group.size() - len(names))
        owned = names[rank] if rank < len(names) else None
        held = self._held[owned] if owned else []

        named = zip(names, parts, strict=True)
        sent = [part if rank in self._senders[name] else nothing for name, part in named]
        sizes = [0] * group.size()
        for sender in self._senders[owned] if owned else ():
            sizes[sender] = math.prod(max(0, span.stop - span.start) for span in held[sender])
        received = _exchange([*sent, *idle], sizes, group)

        answers = [nothing] * group.size()
        if owned:
            whole = nothing.new_empty(self._shapes[owned])
            for sender in self._senders[owned]:
                whole[held[sender]] = received[sender].view_as(whole[held[sender]])
            result = function(whole)
            answers = [result[region] for region in held]
        returned = _exchange(answers, [part.numel() for part in [*parts, *idle]], group)
        return [flat.view_as(part) for flat, part in zip(returned, parts, strict=False)]


def _nearest_holders(held: Sequence[Region], owner: int) -> set[int]:
    """One rank for each distinct region: replicas hold the same ones."""
    farthest_first = sorted(range(len(held)), key=lambda rank: -abs(rank - owner))
    return set({repr(held[rank]): rank for rank in farthest_first}.values())


def _exchange(sent: list[Tensor], sizes: list[int], group: dist.ProcessGroup) -> tuple[Tensor, ...]:
    flat = torch.cat([tensor.flatten() for tensor in sent])
    received = flat.new_empty(sum(sizes))
    dist.all_to_all_single(received, flat, sizes, [tensor.numel() for tensor in sent], group)
    return received.split(sizes)
