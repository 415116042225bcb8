"""Compilation, a block at a time: equal blocks share one compiled graph."""

from collections.abc import Callable
from functools import partial

import torch

from flame.config.schema import TrainingConfig
from flame.torch_compat import recompute_pointwise_results

Compiler = Callable[[Callable], Callable]


def make_compiler(training: TrainingConfig) -> Compiler | None:
    if not training.compile:
        return None
    if not torch.cuda.is_available():
        # Beside a CPU's matmuls, pointwise work costs next to nothing.
        recompute_pointwise_results()
    return partial(torch.compile, backend=training.compile_backend, dynamic=False)
