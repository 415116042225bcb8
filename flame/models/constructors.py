"""Running a block's constructor again, for the values that it gave to matrices on meta."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from transformers import PreTrainedModel

from flame.models.build import block_names, matrices_on_meta
from flame.models.libraries import without_idle_fla


class Constructors:
    def __init__(self, blueprint: PreTrainedModel) -> None:
        self._blueprint = blueprint

    def run(self, block: str) -> nn.Module:
        """A new block on the CPU, with NaN where its constructor sets nothing."""
        with _empty_is_nan(), without_idle_fla():
            return self._by_block[block]().float()

    @cached_property
    def _by_block(self) -> dict[str, Callable[[], nn.Module]]:
        """No module keeps its arguments, so they are noted while the model is built once more."""
        blueprint = self._blueprint
        calls: dict[nn.Module, Callable[[], nn.Module]] = {}

        def noting(construct: Callable[..., None]) -> Callable[..., None]:
            def init(block: nn.Module, /, *args: Any, **kwargs: Any) -> None:
                # The first call is that of the block's own class, and later ones of its bases.
                calls.setdefault(block, partial(type(block), *args, **kwargs))
                construct(block, *args, **kwargs)

            return init

        names = block_names(blueprint)
        with ExitStack() as stack, matrices_on_meta(), without_idle_fla():
            stack.enter_context(torch.random.fork_rng(devices=[]))
            for kind in {type(blueprint.get_submodule(name)) for name in names}:
                stack.enter_context(patch.object(kind, "__init__", noting(kind.__init__)))
            twin = type(blueprint)(copy.deepcopy(blueprint.config))
        return {name: calls[twin.get_submodule(name)] for name in names}


@contextmanager
def _empty_is_nan() -> Iterator[None]:
    """In its deterministic mode, torch fills what it would leave unset."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
