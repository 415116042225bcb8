"""Running all of a causal language model through its own forward, and taking its summed loss."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from flame.kernels.loss import IGNORED_LABEL, FusedLoss, plain_loss
from flame.kernels.token_scores import open_scores
from flame.models.documents import KEYWORD, Documents, PackingInput, row_bounds
from flame.models.mtp import Lookahead
from flame.models.own_forward import l2warp
from flame.models.own_forward.attention import Kernels, unmasked
from flame.models.splits import ContextSplit, with_bias

ROUTER_LOSS = "router_loss"
WHOLE_ROWS = ContextSplit()


@dataclass(frozen=True)
class Padding:
    """What fills up a short row: EOS tokens at its end, which no label asks for."""

    eos_id: int
    # The tokens after which a packed document is cut.
    longest_document: int

    def real_tokens(
        self, input_ids: Tensor, labels: Tensor, position_ids: Tensor | None = None, **_: Any
    ) -> Tensor:
        """For each token of whole rows, whether it is text and not padding."""
        is_text = (input_ids != self.eos_id) | (labels != IGNORED_LABEL).roll(1, 1)
        if position_ids is not None and self.longest_document < input_ids.shape[1]:
            # A document may be cut just ahead of its own EOS, which then has no label either.
            was_cut = (position_ids[:, -2] == self.longest_document - 1) & (
                input_ids[:, -2] != self.eos_id
            )
            is_text[:, -1] |= was_cut
        return is_text.flip(1).cumsum(1).flip(1) > 0


@dataclass(frozen=True, kw_only=True)
class Behaviour:
    """What probes have shown of a model's loss and inputs.

    The defaults hold for the stock models of the described families.
    """

    # fused: the logits are softcap(scale * head(hidden)), and the loss is their cross-entropy.
    # logits: only the latter holds. own: the model's loss has other terms.
    loss: Literal["fused", "logits", "own"] = "fused"
    scale: float = 1.0
    softcap: float | None = None
    # None for a model that returns no router loss.
    router_weight: float | None = None
    # The model works its router loss out only when it is given labels.
    router_needs_labels: bool = False
    # What the router loss is to leave out.
    padding: Padding | None = None
    # Whether fla's penalty on each token's largest logit is part of the gradient.
    l2warp: bool = False
    packing: PackingInput = "position_ids"
    # The names that it gives to flame.api.report.
    reports: tuple[str, ...] = ()


def call_model(
    model: PreTrainedModel,
    packing: PackingInput,
    input_ids: Tensor,
    position_ids: Tensor | None = None,
    labels: Tensor | None = None,
    document_starts: np.ndarray | None = None,
    *,
    kernels: Kernels | None = None,
    split: ContextSplit = WHOLE_ROWS,
    router_loss: bool = False,
) -> Any:
    """Call the model's own forward, and tell it of packed documents as `packing` says.

    `labels` are in transformers' form: each token's own id, which the model shifts. `kernels`, by
    window, are for a model that was built with flame's attention.
    """
    given = {"input_ids": input_ids, "position_ids": position_ids, "labels": labels}
    inputs: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    is_packed = position_ids is not None
    if packing == "cu_seqlens" and position_ids is not None:
        inputs = {name: value.reshape(1, -1) for name, value in inputs.items()}
        inputs["cu_seqlens"] = row_bounds(input_ids, position_ids, document_starts)
    if packing == "documents" and (is_packed or split.group):
        bounds = row_bounds(input_ids, position_ids, document_starts)
        inputs[KEYWORD] = Documents(bounds, len(input_ids), split)
    if hasattr(model.config.get_text_config(), "output_router_logits"):
        inputs["output_router_logits"] = router_loss
    attention = unmasked(kernels, split, is_packed) if kernels else nullcontext()
    # With a cache, transformers would let packed documents see each other.
    with attention, _handed_down(model, inputs.get("cu_seqlens")):
        return model(**inputs, use_cache=False, return_dict=True)


@contextmanager
def _handed_down(model: Any, bounds: Tensor | None) -> Iterator[None]:
    """Give cu_seqlens to the blocks of fla's linear_attn, which does not pass them on."""

    def add(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"cu_seqlens": bounds}

    with ExitStack() as hooks:
        if bounds is not None and model.config.model_type == "linear_attn":
            for block in model.base_model.layers:
                hooks.enter_context(block.register_forward_pre_hook(add, with_kwargs=True))
        yield


@contextmanager
def _router_loss_over(model: nn.Module, is_real: Tensor) -> Iterator[None]:
    """Have the library's router loss leave padding out.

    It takes a mask for that, which would undo the packing if it were given to the model.
    """
    library: Any = inspect.getmodule(type(model))
    own = getattr(library, "load_balancing_loss_func", None)
    if own is None or "attention_mask" not in inspect.signature(own).parameters:
        yield
        return

    def masked(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(own).bind(*args, **kwargs).arguments
        # A mean over no tokens is NaN. Such rows have no weight anyway.
        return own(**given | {"attention_mask": (is_real | ~is_real.any()).long()})

    with patch.object(library, "load_balancing_loss_func", masked):
        yield


@contextmanager
def bypassed(head: Any, result: Callable[[Tensor], Tensor] | None = None) -> Iterator[list[Tensor]]:
    """Skip the head, and yield a list that gathers its inputs.

    The model goes on with `result` of them, by default one logit a token.
    """
    seen: list[Tensor] = []

    def forward(hidden: Tensor) -> Tensor:
        seen.append(hidden)
        return result(hidden) if result else hidden.new_zeros(*hidden.shape[:-1], 1)

    with patch.object(head, "forward", forward):
        yield seen


class WholeModel(nn.Module):
    """Runs the model's own forward, and returns the summed loss.

    With `fused`, the head is skipped and no whole logits are made. `behaviour` must allow that.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        behaviour: Behaviour,
        fused: FusedLoss | None,
        z_loss: float,
        kernels: Kernels | None = None,
    ) -> None:
        super().__init__()
        self.kernels = kernels
        self.model = model
        self.behaviour = behaviour
        self.fused = fused
        self.z_loss = z_loss
        # Sums that are weighted like the loss, for the metrics.
        self.scalars: dict[str, Any] = {} if behaviour.router_weight is None else {ROUTER_LOSS: 0.0}
        self.lookahead: Lookahead | None = None

    def forward(
        self,
        *,
        input_ids: Tensor,
        labels: Tensor,
        position_ids: Tensor | None = None,
        document_starts: np.ndarray | None = None,
    ) -> Tensor:
        rows = (input_ids, labels, position_ids)
        if self.lookahead is None:
            return self._loss(*rows, document_starts)
        with self.lookahead.watching() as seen:
            loss = self._loss(*rows, document_starts)
        return self.lookahead(loss, seen[1], seen[0], rows)

    def _loss(
        self,
        input_ids: Tensor,
        labels: Tensor,
        position_ids: Tensor | None,
        document_starts: np.ndarray | None,
    ) -> Tensor:
        inputs = (self.model, self.behaviour.packing, input_ids, position_ids)
        how: dict[str, Any] = {"kernels": self.kernels, "document_starts": document_starts}
        run: Callable[..., Any] = partial(
            call_model, *inputs, **how, router_loss=self.behaviour.router_weight is not None
        )
        if self.fused is None and (scores := open_scores()):
            scores.add(run(router_loss=False).logits.flatten(0, -2).float(), labels.flatten())
            return labels.new_zeros((), dtype=torch.float32)
        if self.behaviour.router_weight is not None and self.behaviour.padding:
            is_real = self.behaviour.padding.real_tokens(input_ids, labels, position_ids)
            run = _router_loss_over(self.model, is_real)(run)
        count = (labels != IGNORED_LABEL).sum()
        dummy_labels = torch.zeros_like(labels) if self.behaviour.router_needs_labels else None
        if self.behaviour.loss == "own":
            loss, output = self._own_loss(run, input_ids, labels, count)
        elif self.fused is None:
            output = run(dummy_labels)
            loss = plain_loss(output.logits, labels, self.z_loss)
            if self.behaviour.l2warp:
                loss = loss + l2warp.penalty(output.logits.amax(-1), labels, position_ids)
        else:
            head: Any = self.model.get_output_embeddings()
            with bypassed(head) as seen:
                output = run(dummy_labels)
            hidden, weight = with_bias(seen[0].to(head.weight.dtype), head.weight, head.bias)
            loss = self.fused(hidden, weight, labels)
            if self.behaviour.l2warp:
                peaks = l2warp.largest_logits(hidden, weight)
                loss = loss + l2warp.penalty(peaks, labels, position_ids)
        if self.behaviour.router_weight is None:
            return loss
        router_loss = output.aux_loss.float() * count
        if torch.is_grad_enabled():
            self.scalars[ROUTER_LOSS] = self.scalars[ROUTER_LOSS] + router_loss.detach()
        # It shapes the gradient, while the reported loss stays the tokens' own.
        applied = 0 if self.behaviour.loss == "own" else router_loss
        return loss + self.behaviour.router_weight * (applied - router_loss.detach())

    def _own_loss(
        self, run: Callable[[Tensor], Any], input_ids: Tensor, labels: Tensor, count: Tensor
    ) -> tuple[Tensor, Any]:
        # A mean over no labels is NaN, so rows that carry no weight get some, and count as none.
        output = run(torch.where(count > 0, labels.roll(1, 1), input_ids))
        return output.loss.float() * count, output
