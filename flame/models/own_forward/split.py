"""Splitting a model's own forward over ranks, by entering and leaving it at its blocks.

What comes before the first block runs on whole rows, on every rank, so masks and positions are the
model's own. From there on, each rank has its own tokens only.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from flame.families.family import DerivedFamily, Template
from flame.kernels.loss import FusedLoss
from flame.models.mtp import Call, Lookahead
from flame.models.own_forward.attention import Kernels
from flame.models.own_forward.whole import PackingInput, call_model
from flame.models.splits import ContextSplit, HeadLoss, TensorSplit
from flame.torch_compat import map_tensors


class StandIn(nn.Module):
    """Takes the place of `original`, with its attributes but with another forward.

    It does not count the original's weights as its own.
    """

    def __init__(self, original: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(original=original, forward=forward)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("original"), name)


@contextmanager
def standing_in(model: nn.Module, forwards: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """For a while, replace the modules at these paths by the given functions.

    Each function gets the module that it stands in for as its first argument.
    """
    originals = {path: model.get_submodule(path) for path in forwards}
    try:
        for path, forward in forwards.items():
            model.set_submodule(path, StandIn(originals[path], partial(forward, originals[path])))
        yield
    finally:
        for path, original in originals.items():
            model.set_submodule(path, original)


def split_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, dict[Any, Any]]:
    """Divide a block's arguments into its hidden states, and the others by place or name."""
    others: dict[Any, Any] = dict(enumerate(args)) | kwargs
    return others.pop(0 if args else "hidden_states"), others


def call_block(block: nn.Module, hidden: Tensor, others: Mapping[Any, Any]) -> Any:
    """Call a block with the arguments that `split_call` has divided."""
    named = {name: value for name, value in others.items() if isinstance(name, str)}
    return block(hidden, *(value for place, value in others.items() if place not in named), **named)


def pass_on(returned: int, *args: Any, **kwargs: Any) -> Any:
    """Stand in for a skipped block, returning its input hidden states unchanged.

    If the real block returns a tuple, `returned` is its length, and otherwise 0.
    """
    hidden, _ = split_call(args, kwargs)
    return (hidden, *[None] * (returned - 1)) if returned else hidden


def parts_outside(model: nn.Module, blocks: str) -> tuple[list[nn.Module], dict[str, nn.Module]]:
    """Return the ancestors of the block list at the path `blocks`, and their other children."""
    steps, ancestors = blocks.split("."), []
    parts: dict[str, nn.Module] = {}
    for depth, step in enumerate(steps):
        ancestors.append(model.get_submodule(".".join(steps[:depth])))
        children = ancestors[-1].named_children()
        parts |= {".".join([*steps[:depth], name]): part for name, part in children if name != step}
    return ancestors, parts


class _Reached(Exception):
    """Ends the model's forward. Its argument is the hidden states."""


class DerivedPart(nn.Module):
    """Runs some consecutive blocks from within the model's own forward, and skips the rest.

    It returns hidden states, or as the last part this rank's share of the summed loss.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        family: DerivedFamily,
        indices: range,
        packing: PackingInput,
        kernels: Kernels | None,
        fused_loss: FusedLoss,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.family, self._indices, self._dtype = family, indices, dtype
        self._call = partial(call_model, model, packing, kernels=kernels)
        self._stand_in = partial(standing_in, model)
        every_block: Any = model.get_submodule(family.blocks)
        # By their index in the whole model. The proof leaves most of them out.
        self.numbered = {n: every_block[n] for n in indices if type(every_block[n]) is not StandIn}
        self.blocks = nn.ModuleList(self.numbered.values())
        is_first, is_last = indices.start == 0, indices.stop == len(every_block)

        head = model.get_output_embeddings()
        self._head_path = next(path for path, module in model.named_modules() if module is head)
        self._ancestors, parts = parts_outside(model, family.blocks)
        self.outside = nn.ModuleList(
            part
            for path, part in parts.items()
            if part is not head
            if not list(part.parameters()) or (is_first if path in family.before else is_last)
        )
        self.head_loss = HeadLoss(head, fused_loss) if is_last else None
        self._embedding = [model.get_input_embeddings()] * is_first
        self.context_split = ContextSplit()
        self.tensor_split = TensorSplit()
        self.lookahead: Lookahead | None = None

    @property
    def embedding(self) -> Any:
        return next(iter(self._embedding), None)

    @property
    def head(self) -> Any:
        return self.head_loss and self.head_loss.head

    def move_loose_buffers(self, device: torch.device) -> None:
        """Move the buffers of the modules above the blocks, which no model part holds."""
        for module in self._ancestors:
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))

    def forward(
        self,
        hidden: Tensor | None = None,
        *,
        input_ids: Tensor,
        labels: Tensor,
        position_ids: Tensor | None = None,
        document_starts: np.ndarray | None = None,
    ) -> Tensor:
        """Run on `hidden` from the part before. The keywords hold whole rows on every rank."""
        for module in self._ancestors:
            module.training = self.training
        own_inputs: dict[int, tuple[Any, Any]] = {}
        calls: list[Call] = []
        forwards: dict[str, Callable[..., Any]] = {
            f"{self.family.blocks}.{n}": partial(self._at_block, n, hidden, own_inputs, calls)
            for n in range(min(self._indices.stop + 1, len(self.family.kinds)))
        }
        forwards[self._head_path] = _leave
        if self._indices.start:
            forwards |= {
                p: partial(self._blank, t, input_ids) for p, t in self.family.before.items()
            }
        try:
            with self._stand_in(forwards):
                self._call(input_ids, position_ids, None, document_starts, split=self.context_split)
        except _Reached as reached:
            (hidden,) = reached.args
        assert hidden is not None
        if self.head_loss is None:
            return hidden.flatten(2).to(self._dtype).contiguous()
        hidden = hidden.reshape(len(labels), -1, hidden.shape[-1]).to(self._dtype)
        loss = self.head_loss(hidden, self.context_split.own(labels), self.tensor_split)
        if self.lookahead is None:
            return loss
        rows, splits = (input_ids, labels, position_ids), (self.context_split, self.tensor_split)
        return self.lookahead(loss, hidden, calls[0], rows, *splits)

    def _blank(self, template: Template, input_ids: Tensor, /, *unused: Any, **also: Any) -> Tensor:
        """Zeros in place of an embedding that another part holds. Only the shape matters."""
        sizes: dict[Any, int] = dict(zip(("rows", "tokens"), input_ids.shape, strict=True))
        shape: Any = [sizes.get(size, size) for size in template]
        return input_ids.new_zeros(shape, dtype=self._dtype)

    def _at_block(
        self,
        index: int,
        received: Tensor | None,
        own_inputs: dict[int, tuple[Any, Any]],
        calls: list[Call],
        block: nn.Module,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        hidden, others = split_call(args, kwargs)
        if index == self._indices.stop:
            raise _Reached(hidden)
        # The extra layers take a block's arguments, even if another part holds that block.
        if self.lookahead and index == self.lookahead.plan.template:
            given = self._own_arguments(dict(others), own_inputs)
            named = {name: given.pop(name) for name in kwargs if name in given}
            calls.append(((hidden, *given.values()), named))
        if index < self._indices.start:
            return pass_on(self.family.kinds[index].returned, hidden)
        if index == 0:
            hidden = self.tensor_split.own(self.context_split.own(hidden)).contiguous()
        elif index == self._indices.start and received is not None:
            hidden = received.unflatten(2, hidden.shape[2:])
        return call_block(block, hidden, self._own_arguments(others, own_inputs))

    def _own_arguments(
        self, others: dict[Any, Any], own_inputs: dict[int, tuple[Any, Any]]
    ) -> dict[Any, Any]:
        """A block's other arguments, cut down in place to this context rank's tokens."""
        for name in others.keys() & self.family.token_axes if self.context_split.group else ():
            # Most blocks get the same ones. The whole is kept, so that no other takes its id.
            if id(whole := others[name]) not in own_inputs:
                own = partial(self.context_split.own, axis=self.family.token_axes[name])
                own_inputs[id(whole)] = whole, map_tensors(own, whole)
            others[name] = own_inputs[id(whole)][1]
        return others


def _leave(head: nn.Module, hidden: Tensor) -> None:
    raise _Reached(hidden)
