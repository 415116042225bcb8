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

from flame.kernels.logits import ALIGNED_IDS, BlockedLogits, Pointwise, Slopes, WholeLogits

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
        self._chunk_logits = chunk_logits
        self.z_loss, self.scale, self.softcap = z_loss, scale, softcap
        self._pointwise = Pointwise(*map(compiler, Pointwise())) if compiler else Pointwise()

    def __call__(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, shard: VocabularyShard | None = None
    ) -> Tensor:
        flat = hidden.flatten(0, -2) if self.scale == 1 else hidden.flatten(0, -2) * self.scale
        wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (flat, weight)]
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
        first_id, parts = (shard.first_id, shard.group.size()) if shard else (0, 1)
        # Ranks must cut the same chunks, and the last shard may be smaller than the others.
        widest = first_id // shard.group.rank() if shard and first_id else ids
        budget = self._chunk_logits or CHUNK_LOGITS.get(hidden.device.type, CHUNK_LOGITS["cuda"])
        chunk = min(tokens, max(FEWEST_CHUNK_TOKENS, budget // widest // 64 * 64))
        logits: BlockedLogits | WholeLogits
        if hidden.device.type == "cpu" and hidden.dtype == torch.float32 and not self.softcap:
            logits = BlockedLogits(weight, chunk)
        else:
            logits = WholeLogits(weight.to(hidden.dtype), self.softcap, self._pointwise)

        counted = labels != IGNORED_LABEL
        is_here = counted & (labels >= first_id) & (labels < first_id + ids)
        columns = (labels - first_id).clamp(0, ids - 1)
        losses = hidden.new_empty(tokens, dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden) if wants_hidden else None
        padded = (ids + -ids % ALIGNED_IDS, weight.shape[1])
        grad_weight = weight.new_zeros(padded, dtype=torch.float32) if wants_weight else None
        for start in range(0, tokens, chunk):
            span = slice(start, start + chunk)
            own, picked = logits.project(hidden[span], columns[span])
            normaliser = _across_shards(own, shard)
            losses[span] = normaliser / parts - picked * is_here[span]
            if wants_hidden or wants_weight:
                by_probability = counted[span] * (1 + 2 * self.z_loss * normaliser)
                slopes = Slopes(normaliser, by_probability, columns[span], is_here[span].float())
                into = None if grad_hidden is None else grad_hidden[span]
                logits.add_gradients(hidden[span], slopes, into, grad_weight)
        if grad_weight is not None:
            grad_weight = grad_weight[:ids].to(weight.dtype)
        return (losses * counted).sum(), grad_hidden, grad_weight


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
