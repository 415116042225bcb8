"""Compilation, a block at a time: equal blocks share one compiled graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from flame.config.schema import TrainingConfig
from flame.models.torch_private import let_length_vary
from flame.torch_compat import recompute_pointwise_results

Compiler = Callable[[Callable], Callable]


def make_compiler(training: TrainingConfig) -> Compiler | None:
    if not training.compile:
        return None
    # The backward pass reads their inputs anyway, so this costs one write of each.
    recompute_pointwise_results()
    return partial(torch.compile, backend=training.compile_backend, dynamic=False)


def for_any_row_count(compiled: Callable) -> Callable:
    """One graph serves every size of the first argument's first dimension."""

    def forward(hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return compiled(let_length_vary(hidden), *args, **kwargs)

    return forward
