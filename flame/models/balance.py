"""Keeping experts evenly loaded, by token counts of the whole global batch.

Each layer's counts are gathered as the gradient of a vector of zeros. So they are summed once for
each backward pass, however a block is compiled, recomputed or pipelined, and never in validation.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flame.config.moe import MoeConfig
from flame.models.experts import ROUTING_BIAS, ExpertLayer
from flame.models.general import ROUTER_LOSS


@dataclass
class _Tally:
    """Of one layer. Its router and its experts hold it as `tally`."""

    counts: Tensor
    probabilities: Tensor
    # The balancing loss's gradient by each expert's probability, for any one token.
    slopes: Tensor
    z_weight: float
    is_sigmoid: bool


class Balancer:
    """`config.balance` is not auto, and `aux_loss_coef` is set. `counts` are the last step's."""

    def __init__(
        self, layers: Sequence[ExpertLayer], config: MoeConfig, counts: list[list[int]] | None
    ) -> None:
        self._layers, self._config = layers, config
        self._experts = max(layer.experts.num_experts for layer in layers)
        self._counts = torch.tensor(counts or [[1] * self._experts] * len(layers)).double()
        self._held: dict[int, _Tally] = {}
        for holder in (layer.bias_holder for layer in layers if config.balance == "bias"):
            # As a parameter it would be sharded, and rounded to bfloat16, where it never moves.
            bias = getattr(holder, ROUTING_BIAS).detach()
            delattr(holder, ROUTING_BIAS)
            holder.register_buffer(ROUTING_BIAS, bias)

    def attach(self, held: Collection[nn.Module], tokens: int, device: torch.device) -> None:
        """`held` are this rank's modules, and `tokens` those of a global batch."""
        self._tokens, self._counts = tokens, self._counts.to(device)
        for index, layer in enumerate(self._layers):
            if layer.experts not in held:
                continue
            counts, probabilities, slopes = (
                torch.zeros(self._experts, device=device, requires_grad=n < 2) for n in range(3)
            )
            z_weight = self._config.z_loss / (tokens * len(self._layers))
            tally = _Tally(counts, probabilities, slopes, z_weight, layer.bias_holder is not None)
            self._held[index] = layer.experts.tally = layer.router.tally = tally
            layer.experts.register_forward_pre_hook(_count_tokens, with_kwargs=True)
            if self._config.balance == "global" or self._config.z_loss:
                layer.router.register_forward_hook(_add_router_losses)
        self._set_slopes()

    def counts(self) -> list[list[int]]:
        return self._counts.long().tolist()

    @torch.no_grad()
    def update(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Collective: after a step's backward passes. Returns its metrics."""
        sums = self._counts.new_zeros(2, *self._counts.shape)
        for index, tally in self._held.items():
            for row, vector in zip(sums, (tally.counts, tally.probabilities), strict=True):
                if vector.grad is not None:
                    row[index], vector.grad = vector.grad, None
        self._counts, probabilities = sum_over_ranks(sums)
        mean = self._counts.mean(1, keepdim=True)
        metrics = {
            "expert_load": (self._counts / mean).max(),
            "idle_experts": (self._counts == 0).double().mean(),
        }
        if self._config.balance == "global":
            self._set_slopes()
            by_layer = (self._counts * probabilities).sum(1) * self._experts / self._tokens**2
            metrics[ROUTER_LOSS] = by_layer.mean()
        if self._config.balance == "bias":
            changes = (mean - self._counts).sign().float() * self._config.bias_update_rate
            for index in self._held:
                layer = self._layers[index]
                if layer.router.weight.requires_grad:  # An adapter is exported without the bias.
                    getattr(layer.bias_holder, ROUTING_BIAS).add_(changes[index])
        return metrics

    def _set_slopes(self) -> None:
        """Only the differences between experts matter, as a token's probabilities add up to 1."""
        weight = (self._config.aux_loss_coef or 0) * (self._config.balance == "global")
        excess = (self._counts - self._counts.mean(1, keepdim=True)) / self._tokens
        slopes = (excess * (weight * self._experts / (self._tokens * len(self._layers)))).float()
        for index, tally in self._held.items():
            tally.slopes.copy_(slopes[index])


class _WithLoss(torch.autograd.Function):
    """Adds a term to whatever loss `carrier` goes into, in the gradient alone."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, term: Tensor) -> Tensor:
        return carrier.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float32)


def _count_tokens(experts: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    hidden, choices, weights = args + tuple(kwargs.values())
    zeros, flat = experts.tally.counts, choices.flatten().long()
    counts = torch.zeros_like(zeros, dtype=torch.long).scatter_add_(0, flat, torch.ones_like(flat))
    return (hidden, choices, _WithLoss.apply(weights, (zeros * counts).sum())), {}


def _add_router_losses(router: Any, args: Any, output: Any) -> Any:
    """A router returns its logits, alone or with the chosen experts and their weights."""
    tally, results = router.tally, [output] if isinstance(output, Tensor) else list(output)
    scores = [n for n, r in enumerate(results) if isinstance(r, Tensor) and r.is_floating_point()]
    first = next(n for n in scores if results[n].shape[-1] == len(tally.slopes))
    logits = results[first].flatten(0, -2).float()
    probabilities = (F.logsigmoid(logits) if tally.is_sigmoid else logits).softmax(-1)
    term = (probabilities.sum(0) * (tally.slopes + tally.probabilities)).sum()
    if tally.z_weight:
        term = term + tally.z_weight * logits.logsumexp(-1).square().sum()
    used = next((n for n in scores if n != first), first)
    results[used] = _WithLoss.apply(results[used], term)
    return results[0] if isinstance(output, Tensor) else tuple(results)
