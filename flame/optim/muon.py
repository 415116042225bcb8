"""Muon for the blocks' matrices, and AdamW for the rest.

The method is from Jordan et al. (2024). The update is scaled to AdamW's size, as in Liu et al.
(2025), so that one learning rate and one weight decay serve both.
"""

from collections.abc import Collection, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from flame.config.schema import OptimizerConfig
from flame.optim.adam import Adam, lr_scale
from flame.optim.owners import Owners
from flame.shards import local, shaped_like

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


class Muon:
    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        matrices: Collection[str],
        config: OptimizerConfig,
        group: dist.ProcessGroup | None,
        device: torch.device,
        dtype: torch.dtype,
        lr_scales: Mapping[str, float] | None = None,
    ) -> None:
        """`group` is the ranks that share these parameters. `dtype` is that of the iteration."""
        self._config = config
        self._matrices = {n: p for n, p in parameters.items() if n in matrices and p.requires_grad}
        self._momenta = {name: torch.zeros_like(local(p)) for name, p in self._matrices.items()}
        self._rest = Adam(
            {n: p for n, p in parameters.items() if n not in matrices}, config, lr_scales
        )
        self._multiples = {name: lr_scale(name, lr_scales) for name in self._matrices}
        self._owners = Owners(self._matrices, group)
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
            parameter, multiple = self._matrices[name], self._multiples[name]
            size = ADAMW_UPDATE_RMS * max(parameter.shape) ** 0.5
            weight = local(parameter).mul_(1 - rate * (multiple * self._config.weight_decay))
            weight.addcmul_(update.to(weight), rate, value=-size * multiple)
