"""Every private torch API that profiling uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["TorchDispatchMode"]

# The most recent allocations and frees that a snapshot holds.
HISTORY_ENTRIES = 100_000
_COLLECTIVES = ("allreduce", "allgather", "alltoall", "reduce", "broadcast", "gather", "scatter")


@contextmanager
def recording_gpu_memory() -> Iterator[None]:
    torch.cuda.memory._record_memory_history(max_entries=HISTORY_ENTRIES)
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(None)


def dump_gpu_snapshot(path: Path) -> None:
    torch.cuda.memory._dump_snapshot(str(path))


def is_collective(operator: Any) -> bool:
    """Sends and receives are not: waiting for one alone would deadlock a pipeline."""
    if getattr(operator, "namespace", None) not in ("c10d", "_c10d_functional"):
        return False
    return operator.__name__.replace("_", "").startswith(_COLLECTIVES)


def wait_for(operator: Any, result: Any) -> None:
    for leaf in tree_leaves(result):
        if isinstance(leaf, torch.ScriptObject):
            # A blocking NCCL call has no handle.
            if work := dist.Work.unbox(leaf):
                work.wait()
        elif operator.namespace == "_c10d_functional":
            torch.ops._c10d_functional.wait_tensor(leaf)
