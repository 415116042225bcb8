"""Keeping experts evenly loaded: choosing how, and counting the tokens of the global batch.

Each layer's counts are gathered as the gradient of a vector of zeros. So they are summed once for
each backward pass, however a block is compiled, recomputed or pipelined, and never in validation.
Padding, and the rows that fill up a replica's share of the batch, count for nothing.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from flame.config.model import MoeConfig
from flame.config.schema import ParallelismConfig
from flame.errors import UserError
from flame.families.splitting import split_axes
from flame.log import ONCE_A_RUN
from flame.models.experts import ExpertLayer, expert_layers, has_experts
from flame.models.libraries import package_of
from flame.models.own_forward.whole import ROUTER_LOSS, Behaviour, Padding

logger = logging.getLogger(__name__)

# For a model whose config gives none. It is most configs' default.
AUX_LOSS_COEF = 1e-3


def plan_balancing(
    model: PreTrainedModel,
    behaviour: Behaviour,
    given: MoeConfig,
    parallelism: ParallelismConfig,
    padding: Padding,
    saved: Mapping[str, Any],
) -> tuple[Behaviour, MoeConfig | None]:
    """Decide how a model's experts are balanced. `saved` is a resumed run's state of the task.

    Returns the behaviour, which keeps a router's weight only if the model's own router loss is
    used, and the `[moe]` section with every value settled, or None if there are no experts.
    """
    config, layers, own_weight = given, expert_layers(model), behaviour.router_weight
    if own_weight is None and not has_experts(model):
        if config != MoeConfig():
            logger.info("No effect on a model without experts: [moe].", extra=ONCE_A_RUN)
        return behaviour, None
    has_routers = bool(layers) and all(layer.router for layer in layers)
    able = {
        # DeepSeek-V4's first layers route by a table, and have none.
        "bias": any(layer.bias for layer in layers),
        "global": has_routers,
        "microbatch": own_weight is not None,
        "none": True,
    }
    kinds = [kind for kind, is_able in able.items() if is_able]
    balance: Any = config.balance
    name = model.config.model_type
    # A custom model may balance its experts in its loss, or through flame.api.report.
    is_stock = package_of(type(model)) == "transformers"
    if balance == "auto" and kinds == ["none"] and is_stock and not saved:
        raise UserError(
            f"flame cannot balance the experts of this {name} model, so a few of them may "
            "come to take most tokens. To train it all the same, set moe.balance to none."
        )
    if balance == "auto":
        balance = saved.get("balance", kinds[0])
        balance = balance if balance in kinds else "none"
    if balance not in kinds:
        raise UserError(
            f"moe.balance is {balance}, but this {name} model takes only {' or '.join(kinds)}."
        )
    if config.z_loss and not has_routers:
        raise UserError(f"flame finds no router in this {name} model. Set moe.z_loss to 0.")
    # A type with no router loss of its own may still have a weight for it in its config.
    declared = getattr(model.config.get_text_config(), "router_aux_loss_coef", None)
    weights = (config.aux_loss_coef, own_weight, declared, AUX_LOSS_COEF)
    weight = next(weight for weight in weights if weight is not None)
    config = replace(config, balance=balance, aux_loss_coef=weight)
    _check_layout(config, kinds, parallelism)
    _announce(config, given)
    is_own = balance == "microbatch" and (weight or not split_axes(parallelism))
    return replace(behaviour, router_weight=weight if is_own else None, padding=padding), config


def _check_layout(config: MoeConfig, kinds: list[str], parallelism: ParallelismConfig) -> None:
    axes = [axis for axis in split_axes(parallelism) if axis != "expert"]
    if config.balance == "microbatch" and config.aux_loss_coef and axes:
        others = " or ".join(kind for kind in kinds if kind != "microbatch")
        raise UserError(
            "moe.balance microbatch takes the model's own router loss, which needs whole rows "
            f"and all layers on a rank. Set it to {others}, or set "
            f"parallelism.{axes[0]}_parallel_degree to 1."
        )
    needs_counts = config.balance in ("global", "bias") or config.z_loss
    if parallelism.splits_backward and needs_counts:
        raise UserError(
            "The InterleavedZeroBubble schedule's split backward passes the experts' token "
            "counts by. Use Interleaved1F1B, or set moe.balance to none and moe.z_loss to 0."
        )


def _announce(config: MoeConfig, given: MoeConfig) -> None:
    is_bias = config.balance == "bias"
    strength = config.bias_update_rate if is_bias else config.aux_loss_coef
    if config.balance == "none" or not strength:
        logger.warning("Nothing balances the model's experts, so a few may take most tokens.")
    elif is_bias:
        logger.info("The routing bias moves by %g a step to balance the experts.", strength)
    else:
        logger.info("The %s router loss is applied with weight %g.", config.balance, strength)
    if config.balance == "microbatch" and strength:
        logger.info(
            "That loss depends on the layout. moe.balance global does not.", extra=ONCE_A_RUN
        )
    if given.aux_loss_coef is not None and config.balance in ("bias", "none"):
        logger.info(
            "No effect under moe.balance %s: moe.aux_loss_coef.", config.balance, extra=ONCE_A_RUN
        )
    if given.bias_update_rate != MoeConfig.bias_update_rate and not is_bias:
        logger.info(
            "No effect under moe.balance %s: moe.bias_update_rate.",
            config.balance,
            extra=ONCE_A_RUN,
        )


@dataclass
class _Tokens:
    """What all layers need to know of the tokens that are passing through them."""

    # For each of this rank's tokens in the microbatch, False if it is padding.
    is_real: Tensor
    # The number of real tokens in the step's global batch.
    total: Tensor


@dataclass
class _Tally:
    """One MoE layer's token counts and router probabilities, shared by its router and experts."""

    counts: Tensor
    probabilities: Tensor
    # The balancing loss's gradient by each expert's probability, for any one token.
    slopes: Tensor
    tokens: _Tokens
    z_weight: float
    is_sigmoid: bool


class Balancer:
    """Counts each expert's tokens, and from that applies the router loss or moves the bias.

    `config` comes from `plan_balancing`, and `saved` from `state`.
    """

    def __init__(
        self,
        root: nn.Module,
        layers: Sequence[ExpertLayer],
        config: MoeConfig,
        padding: Padding,
        saved: Mapping[str, Any],
    ) -> None:
        self._root, self._layers, self._config = root, layers, config
        self._padding, self._saved_total = padding, saved.get("routed_tokens")
        self._experts = max(layer.experts.num_experts for layer in layers)
        even = [[1] * self._experts] * len(layers)
        # A branch may have more or fewer layers for multi-token prediction, which come last.
        counts = [*(saved.get("expert_counts") or ()), *even][: len(layers)]
        self._counts = torch.tensor(counts).double()
        self._held: dict[int, _Tally] = {}
        for name in (layer.bias for layer in layers if layer.bias and config.balance == "bias"):
            # As a parameter it would be sharded, and rounded to bfloat16, where it never moves.
            path, _, leaf = name.rpartition(".")
            holder = root.get_submodule(path)
            bias = getattr(holder, leaf).detach()
            delattr(holder, leaf)
            holder.register_buffer(leaf, bias)

    def attach(self, parts: Iterable[nn.Module], tokens: int, device: torch.device) -> None:
        """Hook into this rank's model parts. A full global batch has `tokens` tokens."""
        self._counts = self._counts.to(device)
        total = torch.tensor(float(self._saved_total or tokens), device=device)
        self._tokens = _Tokens(torch.ones(0, dtype=torch.bool), total)
        held: set[nn.Module] = set()
        for part in parts:
            held.update(part.modules())
            part.register_forward_pre_hook(self._find_padding, with_kwargs=True)
            part.register_forward_hook(self._recall_padding)
        for index, layer in enumerate(self._layers):
            if layer.experts not in held:
                continue
            counts, probabilities, slopes = (
                torch.zeros(self._experts, device=device, requires_grad=n < 2) for n in range(3)
            )
            z_weight = self._config.z_loss / len(self._layers)
            tally = _Tally(counts, probabilities, slopes, self._tokens, z_weight, bool(layer.bias))
            self._held[index] = layer.experts.tally = tally
            layer.experts.register_forward_pre_hook(_count_tokens, with_kwargs=True)
            if self._config.balance == "global" or self._config.z_loss:
                layer.router.tally = tally
                layer.router.register_forward_hook(_add_router_losses)

    def state(self) -> dict[str, Any]:
        """The last step's counts, which the next step's loss is made from."""
        counts = self._counts.long().tolist()
        return {"expert_counts": counts, "routed_tokens": int(self._tokens.total)}

    def carried(self) -> list[Tensor]:
        """The tensors behind `state`, which each step overwrites."""
        return [self._counts, self._tokens.total]

    def biases(self) -> dict[str, Tensor]:
        """The routing biases that this rank moves, by name."""
        names = [self._layers[index].bias for index in self._held if self._config.balance == "bias"]
        return {name: self._root.get_buffer(name) for name in names if name}

    @torch.no_grad()
    def begin_step(
        self, microsteps: Sequence[Mapping[str, Any]], sum_over_replicas: Callable[[Tensor], Tensor]
    ) -> None:
        """Collective: set the router loss's gradient, before a step's forward passes."""
        own = torch.stack([self._padding.real_tokens(**batch).sum() for batch in microsteps]).sum()
        total = sum_over_replicas(own.double()).clamp(min=1)
        # Only the differences between experts matter, as a token's probabilities add up to 1.
        excess = (self._counts - self._counts.mean(1, keepdim=True)) / self._tokens.total
        weight = (self._config.aux_loss_coef or 0) * (self._config.balance == "global")
        slopes = (excess * (weight * self._experts / len(self._layers)) / total).float()
        for index, tally in self._held.items():
            tally.slopes.copy_(slopes[index])
        self._tokens.total.copy_(total)

    @torch.no_grad()
    def update(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Collective: sum the step's counts, move the biases, and return the metrics."""
        sums = self._counts.new_zeros(2, *self._counts.shape)
        for index, tally in self._held.items():
            for row, vector in zip(sums, (tally.counts, tally.probabilities), strict=True):
                if vector.grad is not None:
                    row[index], vector.grad = vector.grad, None
        counts, probabilities = sum_over_ranks(sums)
        self._counts.copy_(counts)
        mean = self._counts.mean(1, keepdim=True)
        metrics = {
            "expert_load": (self._counts / mean).nan_to_num().max(),
            "idle_experts": (self._counts == 0).double().mean(),
        }
        if self._config.balance == "global":
            by_layer = (self._counts * probabilities).sum(1) * self._experts
            metrics[ROUTER_LOSS] = by_layer.mean() / self._tokens.total.double().square()
        if self._config.balance == "bias":
            changes = (mean - self._counts).sign().float() * self._config.bias_update_rate
            for index in self._held:
                layer = self._layers[index]
                # An adapter is exported without the bias.
                if layer.bias and any(p.requires_grad for p in layer.experts.parameters()):
                    self._root.get_buffer(layer.bias).view(-1)[: self._experts] += changes[index]
        return metrics

    def _find_padding(self, part: Any, args: Any, batch: dict[str, Any]) -> None:
        is_real = self._padding.real_tokens(**batch)
        if hasattr(part, "context_split"):
            is_real = part.tensor_split.own(part.context_split.own(is_real))
        self._tokens.is_real = is_real.flatten().contiguous()

    def _recall_padding(self, part: nn.Module, args: Any, output: Tensor) -> None:
        """Have the backward pass restore this microbatch's padding.

        A pipeline runs other microbatches before this one's blocks are recomputed.
        """
        tokens, is_real = self._tokens, self._tokens.is_real
        if output.requires_grad:
            output.register_hook(lambda _: setattr(tokens, "is_real", is_real))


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
    zeros, is_real = experts.tally.counts, experts.tally.tokens.is_real
    # A choice to skip the experts, as in LongCat, comes as some expert with a weight of 0.
    counted = (is_real[:, None] & (weights.flatten(0, -2) != 0)).flatten().long()
    counts = torch.zeros_like(zeros, dtype=torch.long)
    counts.scatter_add_(0, choices.flatten().long(), counted)
    return (hidden, choices, _WithLoss.apply(weights, (zeros * counts).sum())), {}


def _add_router_losses(router: Any, args: Any, output: Any) -> Any:
    """A router's hook, which adds the balancing loss and the z-loss to the gradient.

    A router returns its logits, alone or with the chosen experts and their weights.
    """
    tally, results = router.tally, [output] if isinstance(output, Tensor) else list(output)
    scores = [n for n, r in enumerate(results) if isinstance(r, Tensor) and r.is_floating_point()]
    first = next(n for n in scores if results[n].shape[-1] == len(tally.slopes))
    logits, is_real = results[first].flatten(0, -2).float(), tally.tokens.is_real
    probabilities = (F.logsigmoid(logits) if tally.is_sigmoid else logits).softmax(-1)
    term = ((probabilities * is_real[:, None]).sum(0) * (tally.slopes + tally.probabilities)).sum()
    if tally.z_weight:
        squares = (logits.logsumexp(-1).square() * is_real).sum()
        term = term + tally.z_weight * squares / tally.tokens.total
    used = next((n for n in scores if n != first), first)
    results[used] = _WithLoss.apply(results[used], term)
    return results[0] if isinstance(output, Tensor) else tuple(results)
