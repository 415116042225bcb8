"""Muon for the blocks' matrices, and AdamW for the rest.

The method is from Jordan et al. (2024). The update is scaled to AdamW's size, as in Liu et al.
(2025), so that one learning rate and one weight decay serve both.
"""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor

from flame.config.schema import OptimizerConfig
from flame.dtensors import local, shaped_like
from flame.optim.adam import Adam
from flame.optim.base import Optimizer
from flame.optim.groups import Group, named, without
from flame.optim.owners import Owners

logger = logging.getLogger(__name__)

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
ADAMW_UPDATE_RMS = 0.2


def orthogonalise(matrix: Tensor) -> Tensor:
    """Move every singular value near to 1. A layer's experts are a stack of matrices."""
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    wide = matrix.mT if is_tall else matrix
    # Row by row, because a CPU adds up one long vector with too little care.
    rows = torch.linalg.vector_norm(wide, dim=-1, keepdim=True, dtype=torch.float32)
    size = torch.linalg.vector_norm(rows, dim=-2, keepdim=True)
    wide = wide / size.clamp(min=1e-7).to(wide.dtype)
    linear, cubic, quintic = NEWTON_SCHULZ
    add_product = torch.addmm if matrix.ndim == 2 else torch.baddbmm
    for _ in range(ITERATIONS):
        gram = wide @ wide.mT
        polynomial = add_product(gram, gram, gram, beta=cubic, alpha=quintic)
        wide = add_product(wide, polynomial, wide, beta=linear)
    return wide.mT if is_tall else wide


def _is_expert(name: str, parameter: Tensor) -> bool:
    return parameter.ndim == 3 and ".experts." in name


def _holds_whole_experts(parameter: Tensor) -> bool:
    cuts = getattr(parameter, "placements", ())
    return parameter.ndim == 3 and all(getattr(cut, "dim", 0) == 0 for cut in cuts)


class Muon(Optimizer):
    def __init__(self, groups: list[Group], config: OptimizerConfig) -> None:
        self._config, self._groups = config, groups
        self._group_of = {name: group for group in groups for name in group["param_names"]}
        self._divide(takes_experts=True)

    def _divide(self, takes_experts: bool) -> None:
        self._matrices = {
            name: parameter
            for name, parameter in named(self._groups).items()
            if self._group_of[name]["is_hidden"] or (takes_experts and _is_expert(name, parameter))
        }
        self._rest = Adam(without(self._groups, self._matrices), self._config)
        self._momenta = {name: torch.zeros_like(local(p)) for name, p in self._matrices.items()}

    def connect(
        self,
        new_group: Callable[[], dist.ProcessGroup | None],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._ranks, self._device, self._dtype = new_group(), device, dtype

    @cached_property
    def _owners(self) -> Owners:
        spread = {n: p for n, p in self._matrices.items() if not _holds_whole_experts(p)}
        return Owners(spread, self._ranks)

    @contextmanager
    def restoring(self, stored: Collection[str]) -> Iterator[dict[str, Tensor]]:
        if any(f"{name}.exp_avg" in stored for name in self._matrices):
            logger.info("The experts keep AdamW, which this run began them with.")
            self._divide(takes_experts=False)
        yield self.tensors()

    def tensors(self) -> dict[str, Tensor]:
        momenta = self._momenta.items()
        own = {f"{name}.momentum": shaped_like(self._matrices[name], m) for name, m in momenta}
        return self._rest.tensors() | own

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor | None, skip: Tensor) -> None:
        """As Adam's. A skipped step runs with every rate at 0, so the host need not know."""
        self._rest.step(lr, divisor, skip)
        if not self._matrices:
            return
        home = next(iter(self._momenta.values())).device
        skip = skip.to(home)
        divisor = None if divisor is None else divisor.to(home, torch.float32)
        rate, blend = lr * ~skip, (1 - self._config.momentum) * ~skip

        def direction(name: str) -> Tensor:
            gradient = self._matrices[name].grad
            own = torch.zeros_like(self._momenta[name]) if gradient is None else local(gradient)
            own = (own if divisor is None else own / divisor).masked_fill(skip, 0)
            momentum = self._momenta[name].lerp_(own, blend)
            return own.lerp_(momentum, self._config.momentum).to(self._device, self._dtype)

        held = (name for name, each in self._matrices.items() if _holds_whole_experts(each))
        at_home = ((name, orthogonalise(direction(name))) for name in held)
        for name, update in chain(self._owners.transform(direction, orthogonalise), at_home):
            parameter, group = self._matrices[name], self._group_of[name]
            multiple = group["lr_scale"]
            size = ADAMW_UPDATE_RMS * max(parameter.shape[-2:]) ** 0.5
            weight = local(parameter).mul_(1 - rate * (multiple * group["weight_decay"]))
            weight.addcmul_(update.to(weight), rate, value=-size * multiple)
