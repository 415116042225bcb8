"""What a model adds to the loss and the metrics, through `flame.api.report`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from flame.errors import UserError

# By name: each call's value, and its weight in the loss.
Reports = dict[str, list[tuple[Tensor, float]]]
_TAKEN = """step loss grad_norm lr tokens tokens_per_s mfu memory_gib data_hash data_wait_s
    rank_compute_s rank_data_wait_s skipped_steps source_tokens router_loss expert_load
    idle_experts source_totals teacher_kl mtp_loss""".split()  # noqa: SIM905

# Empty outside a forward pass of flame's, so that a recomputed block does not report twice.
_open: list[Reports] = []


@torch.compiler.disable
def report(name: str, value: Tensor, loss_weight: float) -> None:
    """Record a value for the metrics, and for the loss if `loss_weight` is not 0."""
    if _open:
        _open[-1].setdefault(name, []).append((torch.as_tensor(value), loss_weight))


@contextmanager
def collecting() -> Iterator[Reports]:
    """Gather what is reported within the block."""
    _open.append({})
    try:
        yield _open[-1]
    finally:
        _open.pop()


def with_term(
    loss: Tensor, scalars: dict[str, Any], name: str, total: Tensor, weight: float
) -> Tensor:
    """Log `total`, a sum over this rank's tokens, and add `weight` times it to the gradient.

    The value of `loss` stays as it is. `scalars` are the UnshardedModel's, and must list `name` on
    every rank from the start. The engine sums them over the ranks and divides by the step's weight.
    """
    scalars[name] = scalars[name] + total.detach()
    return loss + weight * (total - total.detach()) if weight else loss


class Reporting(nn.Module):
    """Wraps a module that returns a summed loss, and takes in what the model reports.

    `counted` gives, for a batch, which of its tokens or rows that loss is summed over.
    """

    def __init__(
        self,
        inner: nn.Module,
        names: Iterable[str],
        counted: Callable[[Mapping[str, Any]], Tensor],
        scalars: dict[str, Any],
    ) -> None:
        super().__init__()
        self.inner, self._counted, self._scalars = inner, counted, scalars
        for name in names:
            if name in _TAKEN or name.startswith("val_"):
                raise UserError(
                    f"The model reports {name}, a name that flame uses. Choose another."
                )
            scalars[name] = 0.0

    def forward(self, **batch: Any) -> Tensor:
        with collecting() as reports:
            loss = self.inner(**batch)
        if not torch.is_grad_enabled():
            return loss
        counted = self._counted(batch)
        for name, calls in reports.items():
            if name not in self._scalars:
                raise UserError(f"The model reports {name} only at times. It must at every call.")
            for value, weight in calls:
                total = _weighted_sum(name, value, counted) / len(calls)
                loss = with_term(loss, self._scalars, name, total, weight)
        return loss


def _weighted_sum(name: str, value: Tensor, counted: Tensor) -> Tensor:
    if value.numel() not in (1, counted.numel()):
        raise UserError(
            f"The model reports {name} with shape {list(value.shape)}. Give one number, or a "
            f"tensor of shape {list(counted.shape)}."
        )
    return (value.flatten().to(counted.device, torch.float32) * counted.flatten()).sum()
