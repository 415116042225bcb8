"""The divergence from a teacher, fused with the head and the cross-entropy.

The gradient is that of `(1 - weight) * CE + weight * T^2 * KL(teacher || student)`, and the loss
that is returned stays the cross-entropy. Both models' logits are made a chunk of tokens at a time.

The teacher's softmax is over the tokenizer's ids. The student's is over all rows of its head, as
in the cross-entropy, so that it learns to give its padding no probability even at a weight of 1.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flame.kernels.loss import (
    BlockedLogits,
    FusedLoss,
    Slopes,
    VocabularyShard,
    WholeLogits,
    across_shards,
    aligned,
    less_labels,
    soft_capped,
    uncapped,
)

# Uncompiled pointwise work is done on so many logits at a time. On a CPU they then stay in the
# cache, and on a GPU their float32 copies are small.
PIECE_LOGITS = {"cpu": 2**17, "cuda": 2**25}


class Targets(NamedTuple):
    """A teacher's logits for this rank's tokens, as `softcap(hidden @ head.T)`."""

    hidden: Tensor
    # Split among the ranks as the student's is. None if `hidden` holds the logits themselves.
    head: Tensor | None
    softcap: float | None


class Blend(NamedTuple):
    """The constants of the loss."""

    weight: float
    temperature: float
    student_softcap: float | None
    teacher_softcap: float | None


def _cooled(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits / temperature


def soft_normalisers(student: Tensor, teacher: Tensor, blend: Blend) -> Tensor:
    """Each token's log-sum-exp at the temperature: the teacher's, and the student's unless at 1."""
    both = [(teacher, blend.teacher_softcap), (student, blend.student_softcap)]
    needed = both[:1] if blend.temperature == 1 else both
    return torch.stack(
        [_cooled(soft_capped(*each), blend.temperature).logsumexp(-1) for each in needed], 1
    )


def into_gradient(
    student: Tensor, teacher: Tensor, normalisers: Tensor, *by_token: Tensor, blend: Blend
) -> Tensor:
    """Overwrite the student's logits with their gradient, and return each token's divergence.

    `by_token` are whether it carries loss, and the cross-entropy's `Slopes`.
    """
    counted, normaliser, by_probability, column, by_label = (each[:, None] for each in by_token)
    weight, temperature, ids = blend.weight, blend.temperature, teacher.shape[1]
    pull = counted * (weight * temperature)
    logits = soft_capped(student, blend.student_softcap)
    log_p = _cooled(soft_capped(teacher, blend.teacher_softcap), temperature) - normalisers[:, :1]
    p = log_p.exp()
    log_q = logits - normaliser if temperature == 1 else logits / temperature - normalisers[:, 1:]
    divergence = log_p.sub_(log_q[:, :ids]).mul_(p).sum(1)
    if temperature == 1:  # The two terms share the student's softmax.
        gradient = log_q.exp_().mul_(by_probability)
    else:
        gradient = (logits - normaliser).exp_().mul_(by_probability - counted * weight)
        gradient.addcmul_(log_q.exp_(), pull)
    gradient[:, :ids].addcmul_(p, -pull)
    gradient = less_labels(gradient, column, by_label * (1 - weight), student.shape[1])
    student.copy_(uncapped(gradient, logits, blend.student_softcap))
    return divergence * counted[:, 0]


class _TaughtLogits(WholeLogits):
    """The student's logits, whose gradient also pulls them towards the teacher's."""

    def __init__(
        self,
        weight: Tensor,
        loss: "DistilledLoss",
        targets: Targets,
        counted: Sequence[Tensor],
        shard: VocabularyShard | None,
    ) -> None:
        super().__init__(weight, loss.softcap, loss.pointwise)
        self._loss, self._shard = loss, shard
        self._blend = Blend(loss.weight, loss.temperature, loss.softcap, targets.softcap)
        self._teacher_head = None if targets.head is None else aligned(targets.head)
        self._teacher_ids = max(loss.ids - (shard.first_id if shard else 0), 0)
        chunks = targets.hidden.flatten(0, -2).split(len(counted[0]))
        self._chunks = zip(chunks, counted, strict=True)

    def _into_gradient(self, logits: Tensor, slopes: Slopes) -> None:
        teacher, counted = next(self._chunks)
        if self._teacher_head is not None:
            teacher = teacher @ self._teacher_head.T
        student, teacher = logits[:, : self._ids], teacher[:, : min(self._teacher_ids, self._ids)]
        loss, most = self._loss, PIECE_LOGITS.get(logits.device.type, PIECE_LOGITS["cuda"])
        size = len(logits) if loss.compiler else max(most // self._ids, 1)

        def in_pieces(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
            pieces = zip(*(each.split(size) for each in (student, teacher, *tensors)), strict=True)
            return torch.cat([function(*piece, blend=self._blend) for piece in pieces])

        normalisers = across_shards(in_pieces(loss.soft_normalisers), self._shard)
        loss.divergence += in_pieces(loss.into_gradient, normalisers, counted, *slopes).sum()
        logits[:, self._ids :] = 0


class DistilledLoss(FusedLoss):
    """A `FusedLoss` whose next call, once `targets` are set, also learns from a teacher.

    That call leaves this rank's share of the summed divergence in `divergence`. Any other call is
    the plain cross-entropy. The teacher's softmax is over the first `ids`.
    """

    def __init__(self, plain: FusedLoss, weight: float, temperature: float, ids: int) -> None:
        super().__init__(plain.compiler, plain.z_loss, plain.scale, plain.softcap)
        self.weight, self.temperature, self.ids = weight, temperature, ids
        compiler = plain.compiler or (lambda function: function)
        self.soft_normalisers = compiler(soft_normalisers)
        self.into_gradient = compiler(into_gradient)
        self.targets: Targets | None = None
        self.divergence = torch.zeros(())

    def _logits(
        self,
        hidden: Tensor,
        weight: Tensor,
        counted: Sequence[Tensor],
        shard: VocabularyShard | None,
    ) -> BlockedLogits | WholeLogits:
        targets, self.targets = self.targets, None
        if targets is None:
            return super()._logits(hidden, weight, counted, shard)
        self.divergence = hidden.new_zeros((), dtype=torch.float32)
        return _TaughtLogits(weight.to(hidden.dtype), self, targets, counted, shard)
