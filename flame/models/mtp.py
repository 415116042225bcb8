"""Multi-token prediction, as in DeepSeek-V3: extra layers that predict the tokens after the next.

Layer k joins the hidden state that went into the head before it with the embedding of the token
that this head was to predict. It runs one more of the model's blocks on that, and then the model's
own head. The layers lie in the library's model as `mtp_layers`, where its forward never looks.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from flame.checkpoint.matching import MTP_LAYERS
from flame.kernels.loss import IGNORED_LABEL, FusedLoss
from flame.models.build import matrices_on_meta
from flame.models.reports import with_term
from flame.models.splits import ContextSplit, TensorSplit

MTP_LOSS = "mtp_loss"
# The positional and the keyword arguments that a block was called with.
Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class MtpPlan:
    """How many extra layers a model gets, and which of its modules they are copies of."""

    layers: int
    weight: float
    eos_id: int
    # The path of the list of blocks, and the index of the one that the extra blocks are like. They
    # also get its mask and its positions.
    blocks: str
    template: int
    # The path of the final norm, and whether it ends the extra layers too, in place of a copy.
    norm: str
    shares_norm: bool = False

    @property
    def block(self) -> str:
        return f"{self.blocks}.{self.template}"


class Join(nn.Module):
    """Makes a block's input from a token's embedding and the hidden state of the token before."""

    def __init__(self, norm: nn.Module, width: int) -> None:
        super().__init__()
        self.enorm, self.hnorm = _copy_of(norm), _copy_of(norm)
        with matrices_on_meta(), torch.random.fork_rng(devices=[]):
            self.eh_proj = nn.Linear(2 * width, width, bias=False)

    def forward(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        return self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], -1))


def extra_layers(root: Any, plan: MtpPlan) -> nn.ModuleList:
    """The extra layers of a model on meta, each with a `join`, a `block` and a `norm`."""
    block, norm = map(root.get_submodule, (plan.block, plan.norm))
    width = root.get_output_embeddings().weight.shape[1]
    return nn.ModuleList(
        nn.ModuleDict(
            {
                "join": Join(norm, width),
                "block": _copy_of(block),
                "norm": norm if plan.shares_norm else _copy_of(norm),
            }
        )
        for _ in range(plan.layers)
    )


def _copy_of(module: nn.Module) -> nn.Module:
    """A copy that still shares the model's config, where its kernels are chosen."""
    configs = [part.config for part in module.modules() if hasattr(part, "config")]
    return copy.deepcopy(module, {id(config): config for config in configs})


def shifted_rows(
    input_ids: Tensor, labels: Tensor, position_ids: Tensor | None, eos_id: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each layer's input ids and labels: those of the layer before, one token on.

    A place whose target lies in another document has no label. Without `position_ids`, documents
    end at an EOS.
    """
    places = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
    # Where attention starts anew after this token. Its id stays, as the next is not for it to see.
    is_cut = (places if position_ids is None else position_ids).roll(-1, 1) == 0
    is_last = is_cut | (input_ids == eos_id) if position_ids is None else is_cut
    labels = labels.masked_fill(is_last, IGNORED_LABEL)
    while True:
        input_ids = torch.where(is_cut, input_ids, input_ids.roll(-1, 1))
        labels = labels.roll(-1, 1).masked_fill(is_last, IGNORED_LABEL)
        yield input_ids, labels


class Lookahead(nn.Module):
    """Runs the extra layers at the end of a model's last part, and adds their loss.

    That part then holds the embedding too, also where a pipeline's first part has it.
    """

    def __init__(self, root: Any, plan: MtpPlan, fused: FusedLoss, scalars: dict[str, Any]) -> None:
        super().__init__()
        self.layers = root.get_submodule(MTP_LAYERS)
        self.embedding, self.head = root.get_input_embeddings(), root.get_output_embeddings()
        self.plan, self._fused, self._scalars = plan, fused, scalars
        self._model = [root]

    @property
    def blocks(self) -> list[nn.Module]:
        return [layer.block for layer in self.layers]

    def forward(
        self,
        loss: Tensor,
        hidden: Tensor,
        call: Call,
        rows: tuple[Tensor, Tensor, Tensor | None],
        context: ContextSplit = ContextSplit(),  # noqa: B008 (it has no state)
        tensor: TensorSplit = TensorSplit(),  # noqa: B008
    ) -> Tensor:
        """Return `loss` with the extra layers' in its gradient. Validation leaves them out.

        `hidden` has gone into the head, and `call` into the template block. `rows` are the whole
        rows' input ids, labels and positions.
        """
        if not torch.is_grad_enabled():
            return loss
        args, kwargs = call[0][1:], {n: v for n, v in call[1].items() if n != "hidden_states"}
        hidden, total = tensor.leave(hidden), torch.zeros_like(loss)
        for layer, whole in zip(self.layers, shifted_rows(*rows, self.plan.eos_id), strict=False):
            # fla's kernels take packed rows as a single one.
            ids, labels = (context.own(each.reshape(len(hidden), -1)) for each in whole)
            embedded = self.embedding(ids)
            if embedded.shape != hidden.shape:  # A derived family embeds all tensor ranks' tokens.
                embedded = tensor.own(embedded)
            joined = tensor.enter(layer.join(embedded, hidden.to(embedded.dtype)))
            output = layer.block(joined, *args, **kwargs)
            hidden = tensor.leave(output[0] if isinstance(output, tuple | list) else output)
            hidden = layer.norm(hidden).to(embedded.dtype)
            total = total + tensor.loss(self._fused, tensor.enter(hidden), self.head, labels)
        if not self.plan.weight:  # Ranks wait for each other's gradients, even if they are zero.
            loss = loss + 0 * total
        return with_term(loss, self._scalars, MTP_LOSS, total / len(self.layers), self.plan.weight)

    @contextmanager
    def watching(self) -> Iterator[list[Any]]:
        """Yield a list that gets the template block's `Call`, and then the head's input."""
        seen: list[Any] = []
        template = self._model[0].get_submodule(self.plan.block)
        with (
            # After the block has run, since other hooks add to its arguments.
            template.register_forward_hook(lambda *a: seen.append(a[1:3]), with_kwargs=True),
            self.head.register_forward_pre_hook(lambda _, args: seen.append(args[0])),
        ):
            yield seen
