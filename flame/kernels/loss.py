"""The output head and cross-entropy in one, a chunk of tokens at a time.

The logits are the largest tensor of a step. Making the gradients during the forward pass lets each
chunk of them be dropped at once, at no extra matmul.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from flame.kernels.token_scores import TokenScores, open_scores

# Ids in a block. A chunk's block then fits a CPU's cache.
BLOCK_IDS = 1024
# cuBLAS has its fast kernels only for matrices whose rows are aligned.
ALIGNED_IDS = 64


class Slopes(NamedTuple):
    """The terms of each token's gradient with respect to its logits.

    That gradient is `by_probability` x softmax, less `by_label` in the label's `column`.
    """

    normaliser: Tensor
    by_probability: Tensor
    column: Tensor
    by_label: Tensor


def aligned(weight: Tensor) -> Tensor:
    """The head, padded with rows of zeros for cuBLAS. Their logits must be left out."""
    padding = -len(weight) % ALIGNED_IDS
    return F.pad(weight, (0, 0, 0, padding)) if padding else weight


def soft_capped(logits: Tensor, softcap: float | None) -> Tensor:
    """The logits in float32, under the soft cap if there is one."""
    return (logits.float() / softcap).tanh() * softcap if softcap else logits.float()


def log_sum_exp(logits: Tensor, softcap: float | None) -> Tensor:
    return soft_capped(logits, softcap).logsumexp(-1)


def into_gradient(logits: Tensor, ids: int, softcap: float | None, *slopes: Tensor) -> None:
    """Overwrites the logits with their gradient. Columns from `ids` on are padding."""
    normaliser, by_probability, column, by_label = (value[:, None] for value in slopes)
    capped = soft_capped(logits, softcap)
    gradient = (capped - normaliser).exp_().mul_(by_probability)
    logits.copy_(uncapped(less_labels(gradient, column, by_label, ids), capped, softcap))


def less_labels(gradient: Tensor, column: Tensor, by_label: Tensor, ids: int) -> Tensor:
    """The gradient less `by_label` in each row's `column`, and with zeros from column `ids` on."""
    # Where all real logits are far below 0, as GPT-2's are, the padding's gradient overflows.
    if torch.compiler.is_compiling():  # These fuse, while eagerly each is a pass over memory.
        columns = torch.arange(gradient.shape[1], device=gradient.device)
        return torch.where(columns < ids, gradient - (columns == column) * by_label, 0)
    gradient.scatter_add_(1, column, -by_label)[:, ids:] = 0
    return gradient


def uncapped(gradient: Tensor, capped: Tensor, softcap: float | None) -> Tensor:
    """The gradient of the logits before their soft cap, from that of the `capped` ones."""
    return gradient.mul_(1 - (capped / softcap).square()) if softcap else gradient


def add_to(total: Tensor, part: Tensor) -> None:
    """Add `part` into `total`. Once compiled, this makes no wider copy of the part."""
    total.add_(part)


class Pointwise(NamedTuple):
    """The fused loss's elementwise functions, which may be replaced by compiled ones."""

    log_sum_exp: Callable = log_sum_exp
    into_gradient: Callable = into_gradient
    add_to: Callable = add_to


class WholeLogits:
    """A chunk's logits as one matrix, for GPUs and for any dtype.

    It takes one matmul each way, and pointwise work that a compiler fuses.
    """

    def __init__(self, weight: Tensor, softcap: float | None, pointwise: Pointwise) -> None:
        self._weight, self._ids = aligned(weight), len(weight)
        self._softcap, self._pointwise = softcap, pointwise

    def project(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's log-sum-exp, and its logit at `columns`."""
        self._logits = rows @ self._weight.T
        picked = soft_capped(self._logits.gather(1, columns[:, None])[:, 0], self._softcap)
        return self._pointwise.log_sum_exp(self._logits[:, : self._ids], self._softcap), picked

    def add_gradients(
        self, rows: Tensor, slopes: Slopes, grad_rows: Tensor | None, grad_weight: Tensor | None
    ) -> None:
        """Sets `grad_rows`, and adds to `grad_weight`, which has the rows of the aligned head."""
        gradient = self._logits
        del self._logits
        self._into_gradient(gradient, slopes)
        if grad_rows is not None:
            torch.mm(gradient, self._weight, out=grad_rows)
        if grad_weight is None:
            return
        if gradient.is_cuda and gradient.dtype != torch.float32:
            # cuBLAS adds into float32 itself, with no temporary and no rounding in between.
            torch.addmm(grad_weight, gradient.T, rows, out_dtype=torch.float32, out=grad_weight)
        else:
            self._pointwise.add_to(grad_weight, gradient.T @ rows)

    def _into_gradient(self, logits: Tensor, slopes: Slopes) -> None:
        self._pointwise.into_gradient(logits, self._ids, self._softcap, *slopes)


class BlockedLogits:
    """A chunk's logits in blocks of ids, for a CPU in float32.

    There, memory traffic costs more than arithmetic. Each block is exponentiated while it is still
    in the cache, and never touched again: the factors that turn it into a gradient are applied to
    the narrow side of the matmuls.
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


IGNORED_LABEL = -100
# Logits in a chunk. A GPU wants large matmuls; a CPU is as fast on small ones.
CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**28}
FEWEST_CHUNK_TOKENS = 256


def plain_loss(logits: Tensor, labels: Tensor, z_loss: float = 0.0) -> Tensor:
    """The summed cross-entropy, from whole logits. The z-loss enters the gradient alone."""
    logits, labels = logits.flatten(0, -2).float(), labels.flatten()
    loss = F.cross_entropy(logits, labels, ignore_index=IGNORED_LABEL, reduction="sum")
    if not z_loss:
        return loss
    penalty = z_loss * (logits.logsumexp(-1).square() * (labels != IGNORED_LABEL)).sum()
    return loss + (penalty - penalty.detach())


@dataclass(frozen=True)
class VocabularyShard:
    """The head's rows from `first_id` on; the other ranks of `group` hold the rest."""

    first_id: int
    group: dist.ProcessGroup


class FusedLoss:
    """`plain_loss` of the logits `softcap(scale * hidden @ weight.T)`.

    The weight may be in float32 beside narrower hidden states, and gets its gradient so.
    On a vocabulary shard, it returns this rank's part of the loss and of hidden's gradient.
    """

    def __init__(
        self,
        compiler: Callable[[Callable], Callable] | None = None,
        z_loss: float = 0.0,
        scale: float = 1.0,
        softcap: float | None = None,
        chunk_logits: int | None = None,
    ) -> None:
        self.compiler, self._chunk_logits = compiler, chunk_logits
        self.z_loss, self.scale, self.softcap = z_loss, scale, softcap
        self.pointwise = Pointwise(*map(compiler, Pointwise())) if compiler else Pointwise()

    def __call__(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, shard: VocabularyShard | None = None
    ) -> Tensor:
        flat = hidden.flatten(0, -2) if self.scale == 1 else hidden.flatten(0, -2) * self.scale
        if scores := open_scores():
            return self._score(flat, weight.to(flat.dtype), labels.flatten(), shard, scores)
        wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (flat, weight)]
        with torch.no_grad():
            results = self._run(flat, weight, labels.flatten(), shard, *wanted)
        return _KnownGradients.apply(flat, weight, *results)

    def _chunk_tokens(self, hidden: Tensor, weight: Tensor, shard: VocabularyShard | None) -> int:
        # Ranks must cut the same chunks, and the last shard may be smaller than the others.
        widest = shard.first_id // shard.group.rank() if shard and shard.first_id else len(weight)
        budget = self._chunk_logits or CHUNK_LOGITS.get(hidden.device.type, CHUNK_LOGITS["cuda"])
        return min(len(hidden), max(FEWEST_CHUNK_TOKENS, budget // widest // 64 * 64))

    def _score(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        shard: VocabularyShard | None,
        scores: TokenScores,
    ) -> Tensor:
        """Give `scores` the logits, a chunk at a time, and return a loss of 0."""
        chunk, head = self._chunk_tokens(hidden, weight, shard), aligned(weight)
        for rows, own_labels in zip(hidden.split(chunk), labels.split(chunk), strict=True):
            logits = soft_capped((rows @ head.T)[:, : len(weight)], self.softcap)
            scores.add(logits, own_labels, *((shard.first_id, shard.group) if shard else ()))
        return hidden.new_zeros((), dtype=torch.float32)

    def _logits(
        self,
        hidden: Tensor,
        weight: Tensor,
        counted: Sequence[Tensor],
        shard: VocabularyShard | None,
    ) -> BlockedLogits | WholeLogits:
        """What makes each chunk's logits. `counted` says, by chunk, which tokens carry loss."""
        if hidden.device.type == "cpu" and hidden.dtype == torch.float32 and not self.softcap:
            return BlockedLogits(weight, len(counted[0]))
        return WholeLogits(weight.to(hidden.dtype), self.softcap, self.pointwise)

    def _run(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        shard: VocabularyShard | None,
        wants_hidden: bool,
        wants_weight: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        tokens, ids = len(hidden), len(weight)
        first_id, parts = (shard.first_id, shard.group.size()) if shard else (0, 1)
        chunk = self._chunk_tokens(hidden, weight, shard)
        counted = labels != IGNORED_LABEL
        logits = self._logits(hidden, weight, counted.split(chunk), shard)
        is_here = counted & (labels >= first_id) & (labels < first_id + ids)
        columns = (labels - first_id).clamp(0, ids - 1)
        losses = hidden.new_empty(tokens, dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden) if wants_hidden else None
        padded = (ids + -ids % ALIGNED_IDS, weight.shape[1])
        grad_weight = weight.new_zeros(padded, dtype=torch.float32) if wants_weight else None
        for start in range(0, tokens, chunk):
            rows = slice(start, start + chunk)
            own, picked = logits.project(hidden[rows], columns[rows])
            normaliser = across_shards(own, shard)
            losses[rows] = normaliser / parts - picked * is_here[rows]
            if wants_hidden or wants_weight:
                by_probability = counted[rows] * (1 + 2 * self.z_loss * normaliser)
                slopes = Slopes(normaliser, by_probability, columns[rows], is_here[rows].float())
                into = None if grad_hidden is None else grad_hidden[rows]
                logits.add_gradients(hidden[rows], slopes, into, grad_weight)
        if grad_weight is not None:
            grad_weight = grad_weight[:ids].to(weight.dtype)
        return (losses * counted).sum(), grad_hidden, grad_weight


def across_shards(own: Tensor, shard: VocabularyShard | None) -> Tensor:
    """Collective: log-sum-exps over the whole vocabulary, from those over this rank's shard."""
    if shard is None:
        return own
    parts = [torch.empty_like(own) for _ in range(shard.group.size())]
    dist.all_gather(parts, own, group=shard.group)
    return torch.stack(parts).logsumexp(0)


class _KnownGradients(torch.autograd.Function):
    """Joins a loss and its finished gradients to the graph."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, loss: Tensor, *gradients: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Not in place: a zero-bubble schedule runs this twice. A product with a float32 scalar
        # tensor would round the scale to the gradient's dtype first, so it is made one-dimensional.
        hidden, weight = (
            None if g is None else torch.mul(g, scale.reshape(1), out=torch.empty_like(g))
            for g in ctx.saved_tensors
        )
        return hidden, weight, None, None, None
