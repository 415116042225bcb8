"""The output head and cross-entropy in one, a chunk of tokens at a time.

The logits are the largest tensor of a step. Making the gradients during the forward pass lets each
chunk of them be dropped at once, at no extra matmul.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

IGNORED_LABEL = -100
# Logits in a chunk. A GPU wants large matmuls; a CPU is as fast on small ones.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}
FEWEST_CHUNK_TOKENS = 128


def plain_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The summed cross-entropy, from whole logits."""
    return F.cross_entropy(
        logits.flatten(0, -2).float(), labels.flatten(), ignore_index=IGNORED_LABEL, reduction="sum"
    )


@dataclass(frozen=True)
class VocabularyShard:
    """The head's rows from `first_id` on; the other ranks of `group` hold the rest."""

    first_id: int
    group: dist.ProcessGroup


def _log_sum_exp(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(-1)


def _logit_gradient(logits: Tensor, normaliser: Tensor, targets: Tensor) -> Tensor:
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return ((logits.float() - normaliser[:, None]).exp() - is_target.float()).to(logits.dtype)


class FusedLoss:
    """The summed cross-entropy of `hidden @ weight.T`.

    On a vocabulary shard, it returns this rank's part of the loss and of hidden's gradient.
    """

    def __init__(self, compiler: Callable[[Callable], Callable] | None = None) -> None:
        self._compiled = compiler and (compiler(_log_sum_exp), compiler(_logit_gradient))

    def __call__(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, shard: VocabularyShard | None = None
    ) -> Tensor:
        wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (hidden, weight)]
        flat = hidden.flatten(0, -2)
        with torch.no_grad():
            results = self._run(flat, weight, labels.flatten(), shard, *wanted)
        return _KnownGradients.apply(flat, weight, *results)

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
        # Ranks must cut the same chunks, and the last shard may be smaller than the others.
        first_id, parts = (shard.first_id, shard.group.size()) if shard else (0, 1)
        widest = first_id // shard.group.rank() if shard and first_id else ids
        budget = CHUNK_LOGITS.get(hidden.device.type, CHUNK_LOGITS["cuda"])
        chunk = min(tokens, max(FEWEST_CHUNK_TOKENS, budget // widest // 64 * 64))

        counted = labels != IGNORED_LABEL
        targets = labels - first_id
        is_here = counted & (targets >= 0) & (targets < ids)
        losses = hidden.new_empty(tokens, dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden) if wants_hidden else None
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if wants_weight else None
        # One buffer for all chunks: fresh pages cost a CPU more than the softmax does.
        buffer = hidden.new_empty(chunk, ids)
        for start in range(0, tokens, chunk):
            span = slice(start, start + chunk)
            rows, here = hidden[span], is_here[span]
            logits = torch.mm(rows, weight.T, out=buffer[: len(rows)])
            columns = targets[span].clamp(0, ids - 1)[:, None]
            picked = logits.gather(1, columns)[:, 0].float() * here
            normaliser, gradient = self._softmax(logits, targets[span], columns, here, shard)
            losses[span] = normaliser / parts - picked
            # Unlabelled tokens are zeroed on the narrow side of each matmul.
            keep = counted[span, None]
            if grad_hidden is not None:
                torch.mm(gradient, weight, out=grad_hidden[span]).mul_(keep)
            if grad_weight is not None and gradient.dtype == grad_weight.dtype:
                grad_weight.addmm_(gradient.T, rows * keep)
            elif grad_weight is not None:
                grad_weight += gradient.T @ (rows * keep)
        if grad_weight is not None:
            grad_weight = grad_weight.to(weight.dtype)
        return (losses * counted).sum(), grad_hidden, grad_weight

    def _softmax(
        self,
        logits: Tensor,
        targets: Tensor,
        columns: Tensor,
        here: Tensor,
        shard: VocabularyShard | None,
    ) -> tuple[Tensor, Tensor]:
        """Each token's log-sum-exp, and the loss's gradient by the logits, which it may replace."""
        if self._compiled:
            log_sum_exp, logit_gradient = self._compiled
            normaliser = _across_shards(log_sum_exp(logits), shard)
            return normaliser, logit_gradient(logits, normaliser, targets)
        wide = logits.float()
        largest = wide.amax(-1)
        probabilities = torch.softmax(wide, -1, out=wide)
        # Taken at the largest logit, where the probability cannot underflow.
        own = largest - probabilities.amax(-1).log()
        normaliser = _across_shards(own, shard)
        if shard:
            probabilities.mul_((own - normaliser).exp()[:, None])
        probabilities.scatter_add_(1, columns, -here[:, None].float())
        return normaliser, logits.copy_(probabilities)


def _across_shards(own: Tensor, shard: VocabularyShard | None) -> Tensor:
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
