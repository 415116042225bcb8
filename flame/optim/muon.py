"""Muon for the blocks' matrices, and AdamW for the rest.

The method is from Jordan et al. (2024). The update is scaled to AdamW's size, as in Liu et al.
(2025), so that one learning rate and one weight decay serve both.
"""

import logging
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from flame.config.schema import OptimizerConfig
from flame.dtensors import local, shaped_like
from flame.optim.adam import Adam
from flame.optim.base import Optimizer
from flame.optim.groups import Group, named
from flame.optim.owners import Owners

logger = logging.getLogger(__name__)

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
ADAMW_UPDATE_RMS = 0.2


def orthogonalise(matrix: Tensor) -> Tensor:
    """Move every singular value near to 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    # Row by row, because a CPU adds up one long vector with too little care.
    size = torch.linalg.vector_norm(torch.linalg.vector_norm(wide, dim=1, dtype=torch.float32))
    wide = wide / size.clamp(min=1e-7).to(wide.dtype)
    linear, cubic, quintic = NEWTON_SCHULZ
    for _ in range(ITERATIONS):
        gram = wide @ wide.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        wide = torch.addmm(wide, polynomial, wide, beta=linear)
    return wide.T if is_tall else wide


class Muon(Optimizer):
    def __init__(self, groups: list[Group], config: OptimizerConfig) -> None:
        self._config = config
        own, rest = ([g for g in groups if g["is_hidden"] == wanted] for wanted in (True, False))
        self._matrices, self._rest = named(own), Adam(rest, config)
        self._group_of = {name: group for group in own for name in group["param_names"]}
        self._momenta = {name: torch.zeros_like(local(p)) for name, p in self._matrices.items()}
        if any(p.ndim == 3 and ".experts." in name for name, p in named(rest).items()):
            logger.warning("Muon takes two-dimensional matrices only, so fused experts get AdamW.")

    def connect(
        self,
        new_group: Callable[[], dist.ProcessGroup | None],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._owners = Owners(self._matrices, new_group())
        self._device, self._dtype = device, dtype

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

        for name, update in self._owners.transform(direction, orthogonalise):
            parameter, group = self._matrices[name], self._group_of[name]
            multiple = group["lr_scale"]
            size = ADAMW_UPDATE_RMS * max(parameter.shape) ** 0.5
            weight = local(parameter).mul_(1 - rate * (multiple * group["weight_decay"]))
            weight.addcmul_(update.to(weight), rate, value=-size * multiple)
