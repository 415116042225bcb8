"""Muon for the blocks' matrices, and AdamW for the rest.

The method is from Jordan et al. (2024). The update is scaled to AdamW's size, as in Liu et al.
(2025), so that one learning rate and one weight decay serve both.

Muon works on whole matrices, so each sharded one is sent to one rank, its owner. Matrices of one
shape are stacked, so that one kernel serves many. In a round, each rank owns at most one stack,
which bounds the memory that it needs.
"""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from flame.config.schema import OptimizerConfig
from flame.dtensors import copies, local, regions, shaped_like
from flame.optim.adam import Adam
from flame.optim.groups import Group, is_expert, named, without
from flame.optim.optimizer import Optimizer
from flame.torch_compat import foreach_add, foreach_multiply

Region = tuple[slice, ...]

# The most values in a stack of several matrices. A few matmuls of this size fill any GPU.
STACK_VALUES = 2**26


@dataclass(frozen=True)
class Stack:
    """Matrices of one shape and sharding, which one rank orthogonalises together."""

    names: list[str]
    # One matrix's shape, and the region of it that each rank holds.
    shape: tuple[int, ...]
    held: list[Region]

    def part_shape(self, rank: int) -> tuple[int, ...]:
        return len(self.names), *(max(0, cut.stop - cut.start) for cut in self.held[rank])

    def values_on(self, rank: int) -> int:
        return math.prod(self.part_shape(rank))


class Round:
    """Stacks that are worked on at the same time: rank i owns stack i.

    Without a group there is one stack, and nothing is exchanged.
    """

    def __init__(self, stacks: list[Stack], group: dist.ProcessGroup | None) -> None:
        self.names = [name for stack in stacks for name in stack.names]
        self._stacks, self._group = stacks, group
        self._senders = [_nearest_holders(stack.held, owner) for owner, stack in enumerate(stacks)]

    def transform(self, parts: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Collective. This rank's parts of `function` of each whole stack.

        `parts` and the result are flat, with the matrices in the order of `names`.
        """
        if (group := self._group) is None:
            return function(parts.view(self._stacks[0].part_shape(0))).flatten()
        rank, ranks, nothing = group.rank(), range(group.size()), parts.new_empty(0)
        idle = [0] * (group.size() - len(self._stacks))
        own_sizes = [stack.values_on(rank) for stack in self._stacks]
        by_owner = zip(parts.split(own_sizes), self._senders, strict=True)
        sent = [part if rank in senders else nothing for part, senders in by_owner]
        sent += [nothing] * len(idle)
        if rank >= len(self._stacks):
            _exchange(sent, [0] * len(ranks), group)
            return _exchange([nothing] * len(ranks), own_sizes + idle, group)

        stack, senders = self._stacks[rank], self._senders[rank]
        sizes = [stack.values_on(sender) * (sender in senders) for sender in ranks]
        received = _exchange(sent, sizes, group).split(sizes)
        whole = nothing.new_empty(len(stack.names), *stack.shape)
        for sender in senders:
            whole[:, *stack.held[sender]] = received[sender].view(stack.part_shape(sender))
        del parts, by_owner, sent, received
        whole = function(whole)
        return _exchange([whole[:, *region] for region in stack.held], own_sizes + idle, group)


def plan_rounds(matrices: Mapping[str, Tensor], group: dist.ProcessGroup | None) -> list[Round]:
    """Divide matrices into stacks and rounds, in the same way on every rank of `group`.

    Without a group, a rank's own shard counts as the whole matrix.
    """
    ranks = dist.get_process_group_ranks(group) if group else [0]
    alike: dict[object, list[str]] = {}
    for name, matrix in sorted(matrices.items()):
        spread = getattr(matrix, "device_mesh", None), getattr(matrix, "placements", None)
        alike.setdefault((matrix.shape, spread), []).append(name)
    stacks = []
    for names in alike.values():
        matrix = matrices[names[0]] if group else local(matrices[names[0]])
        whole = tuple(slice(0, size) for size in matrix.shape)
        held = list(map(regions(matrix).__getitem__, ranks)) if group else [whole]
        # The owner answers each replica.
        most = max(1, STACK_VALUES // max(1, matrix.numel() * copies(matrix)))
        rounds = math.ceil(len(names) / (most * len(ranks)))
        size = math.ceil(len(names) / (rounds * len(ranks)))
        stacks += [
            Stack(names[i : i + size], matrix.shape, held) for i in range(0, len(names), size)
        ]
    # Stacks of like size go together, so that no rank waits long for another.
    stacks.sort(key=lambda stack: len(stack.names) * math.prod(stack.shape))
    return [Round(stacks[i : i + len(ranks)], group) for i in range(0, len(stacks), len(ranks))]


def _nearest_holders(held: Sequence[Region], owner: int) -> set[int]:
    """Return, for each distinct region in `held`, the rank nearest to `owner` that holds it."""
    farthest_first = sorted(range(len(held)), key=lambda rank: -abs(rank - owner))
    return set({repr(held[rank]): rank for rank in farthest_first}.values())


def _exchange(sent: list[Tensor], sizes: list[int], group: dist.ProcessGroup) -> Tensor:
    sent_sizes = [tensor.numel() for tensor in sent]
    flat = torch.cat([tensor.flatten() for tensor in sent])
    received = flat.new_empty(sum(sizes))
    dist.all_to_all_single(received, flat, sizes, sent_sizes, group)
    return received


logger = logging.getLogger(__name__)

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
ADAMW_UPDATE_RMS = 0.2


def orthogonalise(matrices: Tensor) -> Tensor:
    """Move every singular value of each matrix in a stack near to 1."""
    stack, is_tall = matrices.flatten(0, -3), matrices.shape[-2] > matrices.shape[-1]
    # Row by row, because a CPU adds up one long vector with too little care.
    rows = torch.linalg.vector_norm(stack, dim=-1, keepdim=True, dtype=torch.float32)
    size = torch.linalg.vector_norm(rows, dim=-2, keepdim=True)
    stack = stack / size.clamp(min=1e-7).to(stack.dtype)
    linear, cubic, quintic = NEWTON_SCHULZ
    for _ in range(ITERATIONS):
        # Of the two Gram matrices, the smaller.
        gram = stack.mT @ stack if is_tall else stack @ stack.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factors = (stack, polynomial) if is_tall else (polynomial, stack)
        stack = torch.baddbmm(stack, *factors, beta=linear)
    return stack.view_as(matrices)


def _holds_whole_experts(parameter: Tensor) -> bool:
    cuts = getattr(parameter, "placements", ())
    return parameter.ndim == 3 and all(getattr(cut, "dim", 0) == 0 for cut in cuts)


class Muon(Optimizer):
    """The Muon optimizer, whose state exists once it is connected.

    Each round's momenta are one flat tensor.
    """

    def __init__(self, groups: list[Group], config: OptimizerConfig) -> None:
        self._config, self._groups = config, groups
        self._group_of = {name: group for group in groups for name in group["param_names"]}

    def connect(
        self,
        new_group: Callable[[], dist.ProcessGroup | None],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._ranks, self._device, self._dtype = new_group(), device, dtype
        self._divide(takes_experts=True)

    def _divide(self, takes_experts: bool) -> None:
        self._matrices = {
            name: parameter
            for name, parameter in named(self._groups).items()
            if self._group_of[name]["is_hidden"] or (takes_experts and is_expert(name, parameter))
        }
        self._rest = Adam(without(self._groups, self._matrices), self._config)
        at_home = {n: p for n, p in self._matrices.items() if _holds_whole_experts(p)}
        spread = {n: p for n, p in self._matrices.items() if n not in at_home}
        self._momenta: dict[Round, Tensor] = {}
        for each in plan_rounds(spread, self._ranks) + plan_rounds(at_home, None):
            weights = self._weights(each)
            self._momenta[each] = weights[0].new_zeros(sum(map(Tensor.numel, weights)))

    def _weights(self, each: Round) -> list[Tensor]:
        return [local(self._matrices[name]) for name in each.names]

    @contextmanager
    def restoring(self, stored: Collection[str]) -> Iterator[dict[str, Tensor]]:
        if any(f"{name}.exp_avg" in stored for name in self._matrices):
            logger.info("The experts keep AdamW, which this run began them with.")
            self._divide(takes_experts=False)
        yield self.tensors()

    def tensors(self) -> dict[str, Tensor]:
        return self._rest.tensors() | {
            f"{name}.momentum": shaped_like(self._matrices[name], momentum)
            for each, flat in self._momenta.items()
            for name, momentum in zip(each.names, _views(flat, self._weights(each)), strict=True)
        }

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor | None, skip: Tensor) -> None:
        """Update the weights. A skipped step runs at rates of 0, so the host need not know."""
        self._rest.step(lr, divisor, skip)
        if not self._matrices:
            return
        home = next(iter(self._momenta.values())).device
        skip = skip.to(home)
        divisor = None if divisor is None else divisor.to(home, torch.float32)
        rate, blend = lr * ~skip, (1 - self._config.momentum) * ~skip

        def direction(each: Round) -> Tensor:
            own = torch.cat([_own_gradient(self._matrices[name]).flatten() for name in each.names])
            own = (own if divisor is None else own.div_(divisor)).masked_fill_(skip, 0)
            momentum = self._momenta[each].lerp_(own, blend)
            return own.lerp_(momentum, self._config.momentum).to(self._device, self._dtype)

        for each in self._momenta:
            self._update(each, each.transform(direction(each), orthogonalise), rate)

    def _update(self, each: Round, flat: Tensor, rate: Tensor) -> None:
        weights = self._weights(each)
        updates = _views(flat.to(weights[0]).mul_(rate), weights)
        # Matrices with the same decay and size of step share their kernels.
        alike: dict[tuple[float, float], list[int]] = {}
        for index, name in enumerate(each.names):
            group, width = self._group_of[name], max(self._matrices[name].shape[-2:])
            multiple, size = group["lr_scale"], ADAMW_UPDATE_RMS * width**0.5
            alike.setdefault((multiple * group["weight_decay"], multiple * size), []).append(index)
        for (decay, size), indices in alike.items():
            own = [weights[index] for index in indices]
            foreach_multiply(own, 1 - rate * decay)
            foreach_add(own, [updates[index] for index in indices], alpha=-size)


def _own_gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(local(parameter)) if parameter.grad is None else local(parameter.grad)


def _views(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view_as(tensor) for part, tensor in zip(parts, like, strict=True)]
