"""One chunk of logits, from the head's matmul to the gradients: the two ways to hold it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Ids in a block. A chunk's block then fits a CPU's cache.
BLOCK_IDS = 1024
# cuBLAS has its fast kernels only for matrices whose rows are aligned.
ALIGNED_IDS = 64


class Slopes(NamedTuple):
    """A token's gradient by its logits: `by_probability` x softmax, less `by_label` at `column`."""

    normaliser: Tensor
    by_probability: Tensor
    column: Tensor
    by_label: Tensor


def aligned(weight: Tensor) -> Tensor:
    """A head with rows of zeros added. Their logits must be left out."""
    padding = -len(weight) % ALIGNED_IDS
    return F.pad(weight, (0, 0, 0, padding)) if padding else weight


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    return (logits.float() / softcap).tanh() * softcap if softcap else logits.float()


def log_sum_exp(logits: Tensor, softcap: float | None) -> Tensor:
    return _capped(logits, softcap).logsumexp(-1)


def into_gradient(logits: Tensor, ids: int, softcap: float | None, *slopes: Tensor) -> None:
    """Overwrites the logits with their gradient. Columns from `ids` on are padding."""
    normaliser, by_probability, column, by_label = (value[:, None] for value in slopes)
    capped, columns = _capped(logits, softcap), torch.arange(logits.shape[1], device=logits.device)
    gradient = (capped - normaliser).exp_().mul_(by_probability)
    # Where all real logits are far below 0, as GPT-2's are, the padding's gradient overflows.
    if torch.compiler.is_compiling():  # These fuse, while eagerly each is a pass over memory.
        gradient = torch.where(columns < ids, gradient - (columns == column) * by_label, 0)
    else:
        gradient.scatter_add_(1, column, -by_label)[:, ids:] = 0
    if softcap:
        gradient.mul_(1 - (capped / softcap).square())
    logits.copy_(gradient)


def add_to(total: Tensor, part: Tensor) -> None:
    """Compiled, it makes no wider copy of the part."""
    total.add_(part)


class Pointwise(NamedTuple):
    """The work between the matmuls, compiled or not."""

    log_sum_exp: Callable = log_sum_exp
    into_gradient: Callable = into_gradient
    add_to: Callable = add_to


class WholeLogits:
    """One matmul each way, and pointwise work that a compiler fuses. For GPUs and any dtype."""

    def __init__(self, weight: Tensor, softcap: float | None, pointwise: Pointwise) -> None:
        self._weight, self._ids = aligned(weight), len(weight)
        self._softcap, self._pointwise = softcap, pointwise

    def project(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's log-sum-exp, and its logit at `columns`."""
        self._logits = rows @ self._weight.T
        picked = _capped(self._logits.gather(1, columns[:, None])[:, 0], self._softcap)
        return self._pointwise.log_sum_exp(self._logits[:, : self._ids], self._softcap), picked

    def add_gradients(
        self, rows: Tensor, slopes: Slopes, grad_rows: Tensor | None, grad_weight: Tensor | None
    ) -> None:
        """Sets `grad_rows`, and adds to `grad_weight`, which has the rows of the aligned head."""
        gradient = self._logits
        del self._logits
        self._pointwise.into_gradient(gradient, self._ids, self._softcap, *slopes)
        if grad_rows is not None:
            torch.mm(gradient, self._weight, out=grad_rows)
        if grad_weight is None:
            return
        if gradient.is_cuda and gradient.dtype != torch.float32:
            # cuBLAS adds into float32 itself, with no temporary and no rounding in between.
            torch.addmm(grad_weight, gradient.T, rows, out_dtype=torch.float32, out=grad_weight)
        else:
            self._pointwise.add_to(grad_weight, gradient.T @ rows)


class BlockedLogits:
    """For a CPU in float32, where memory traffic costs more than arithmetic.

    Each block of ids is exponentiated while it is still in the cache, and never touched again: the
    factors that turn it into a gradient are applied to the narrow side of the matmuls.
    """

    def __init__(self, weight: Tensor, tokens: int) -> None:
        self._weight = weight
        self._heads = weight.split(BLOCK_IDS)
        self._buffers = [weight.new_empty(tokens, len(head)) for head in self._heads]

    def project(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        self._blocks = [buffer[: len(rows)] for buffer in self._buffers]
        self._peaks, sums = rows.new_empty(2, len(self._blocks), len(rows), 1)
        for head, block, peak, total in zip(
            self._heads, self._blocks, self._peaks, sums, strict=True
        ):
            torch.mm(rows, head.T, out=block)
            torch.amax(block, 1, keepdim=True, out=peak)
            torch.sum(block.sub_(peak).exp_(), 1, keepdim=True, out=total)
        normaliser = (self._peaks + sums.log()).logsumexp(0)[:, 0]
        return normaliser, (rows * self._weight[columns]).sum(1)

    def add_gradients(
        self, rows: Tensor, slopes: Slopes, grad_rows: Tensor | None, grad_weight: Tensor | None
    ) -> None:
        factors = (self._peaks - slopes.normaliser[:, None]).exp() * slopes.by_probability[:, None]
        by_label = -slopes.by_label[:, None]
        if grad_rows is not None:
            torch.mul(self._weight[slopes.column], by_label, out=grad_rows)
        if grad_weight is not None:
            grad_weight.index_add_(0, slopes.column, rows * by_label)
        for index, (head, block) in enumerate(zip(self._heads, self._blocks, strict=True)):
            if grad_rows is not None:
                grad_rows.addcmul_(block @ head, factors[index])
            if grad_weight is not None:
                own_ids = grad_weight.narrow(0, index * BLOCK_IDS, len(head))
                own_ids.addmm_(block.T, rows * factors[index])
