"""Taking over from a module, for a while, within a model's own forward."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn


class StandIn(nn.Module):
    """Has the attributes of `original`, but neither its forward nor, as its own, its weights."""

    def __init__(self, original: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(original=original, forward=forward)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("original"), name)


@contextmanager
def standing_in(model: nn.Module, forwards: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """By path. Each of `forwards` is called with the module that it stands in for, first."""
    originals = {path: model.get_submodule(path) for path in forwards}
    try:
        for path, forward in forwards.items():
            model.set_submodule(path, StandIn(originals[path], partial(forward, originals[path])))
        yield
    finally:
        for path, original in originals.items():
            model.set_submodule(path, original)


def split_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, dict[Any, Any]]:
    """A block's hidden states, and its other arguments by place or name."""
    others: dict[Any, Any] = dict(enumerate(args)) | kwargs
    return others.pop(0 if args else "hidden_states"), others


def call_block(block: nn.Module, hidden: Tensor, others: Mapping[Any, Any]) -> Any:
    named = {name: value for name, value in others.items() if isinstance(name, str)}
    return block(hidden, *(value for place, value in others.items() if place not in named), **named)


def pass_on(returned: int, *args: Any, **kwargs: Any) -> Any:
    """What a block that does nothing returns."""
    hidden, _ = split_call(args, kwargs)
    return (hidden, *[None] * (returned - 1)) if returned else hidden


def parts_outside(model: nn.Module, blocks: str) -> tuple[list[nn.Module], dict[str, nn.Module]]:
    """The modules that lead to the list of blocks, and by path their other children."""
    steps, ancestors = blocks.split("."), []
    parts: dict[str, nn.Module] = {}
    for depth, step in enumerate(steps):
        ancestors.append(model.get_submodule(".".join(steps[:depth])))
        children = ancestors[-1].named_children()
        parts |= {".".join([*steps[:depth], name]): part for name, part in children if name != step}
    return ancestors, parts
