"""What each training step asks of the null GPU and of the compiler."""

import ctypes
import traceback
from collections import Counter
from pathlib import Path

import torch
from torch._dynamo.utils import counters

from flame.engine.trainer import Trainer

# The process itself, which has the null GPU preloaded.
DEVICE = ctypes.CDLL(None)
TORCH = str(Path(torch.__file__).parent)
# Where the host has waited for the device since the current step began.
_syncs = []


@ctypes.CFUNCTYPE(None)
def _note_sync():
    frames = [frame for frame in traceback.extract_stack()[:-1] if TORCH not in frame.filename]
    _syncs.append(f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "the backward pass")


def _counter(name):
    return ctypes.c_long.in_dll(DEVICE, name)


def trace_to(path):
    """The device writes a line for each kernel, copy, matmul and NCCL call."""
    DEVICE.null_trace_to(bytes(path))


def _graph_breaks():
    """Every reason so far: code that broke its graph once runs in pieces at each later step."""
    return {reason.splitlines()[0]: count for reason, count in counters["graph_break"].items()}


def watch_steps():
    """Returns a list that gets an entry for each step that this process trains."""
    steps, seen = Trainer.steps, []
    hook = ctypes.c_void_p.in_dll(DEVICE, "null_on_sync")
    hook.value = ctypes.cast(_note_sync, ctypes.c_void_p).value

    def watched(trainer, *args):
        reports = steps(trainer, *args)
        while True:
            if seen:
                seen[-1].setdefault("syncs_before_next", list(_syncs))
            _syncs.clear()
            launches = _counter("null_earlier_launches").value = _counter("null_launches").value
            graphs = counters["stats"]["unique_graphs"]
            DEVICE.trace(b"step\n")
            if (report := next(reports, None)) is None:
                return
            DEVICE.trace(b"end\n")
            seen.append(
                {
                    "step": report.step,
                    "launches": _counter("null_launches").value - launches,
                    "host_syncs": len(_syncs),
                    "graph_breaks": sum(_graph_breaks().values()),
                    "recompiles": counters["stats"]["unique_graphs"] - graphs,
                    "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2),
                    "reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 2),
                    "graphs": counters["stats"]["unique_graphs"],
                    "synced_at": dict(Counter(_syncs)),
                    "broken_by": list(_graph_breaks()),
                }
            )
            _syncs.clear()
            yield report

    Trainer.steps = watched
    return seen
