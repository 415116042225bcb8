"""Compilation, a block at a time: equal blocks share one compiled graph."""

from collections.abc import Callable
from functools import partial

import torch

from flame.config.schema import TrainingConfig

Compiler = Callable[[Callable], Callable]


def make_compiler(training: TrainingConfig) -> Compiler | None:
    if not training.compile:
        return None
    return partial(torch.compile, backend=training.compile_backend, dynamic=False)
