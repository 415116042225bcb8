"""What TorchTitan 0.3.0 needs to run as a baseline. docs/benchmarking.md lists each shim."""

import os
import sys
from importlib import metadata
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
import torch.distributed as dist

from flame.tools.bench.case import CaseError

VERSION = "0.3.0"
_UNUSED = ("datasets", "datasets.distributed", "torchtitan.distributed.minimal_async_ep.kernels")


def nothing(*arguments: Any, **options: Any) -> None:
    return None


def install(device: torch.device, ranks: int) -> None:
    """Before any other import of TorchTitan."""
    found = [each.version for each in metadata.distributions(name="torchtitan")]
    if found[:1] != [VERSION]:
        cure = "pip install --no-deps -r 3rdparty/torchtitan.txt"
        raise CaseError("refused", f"This baseline needs TorchTitan {VERSION}: {cure}")
    if torch.__version__ < "2.13":
        raise CaseError("refused", f"TorchTitan {VERSION} needs torch 2.13 or later.")
    for name in _UNUSED:
        sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None))
    from torchtitan.tools import utils

    if device.type == "cpu":
        utils.device_type, utils.get_local_device = "cpu", lambda: device
        utils.get_peak_flops = lambda name: 1e12
        calls = ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats")
        utils.device_module = SimpleNamespace(
            **dict.fromkeys(calls, nothing),
            current_device=lambda: 0,
            get_device_name=lambda device: "CPU",
            memory_stats=lambda device: {},
            get_device_properties=lambda device: SimpleNamespace(total_memory=2**40),
        )
    from torchtitan.components.tokenizer import HuggingFaceTokenizer
    from torchtitan.distributed import utils as distributed

    HuggingFaceTokenizer.Config.build = nothing
    distributed.set_pg_timeouts = nothing  # It calls what only torch's nightly builds have.
    alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    os.environ.setdefault("LOCAL_RANK", "0")
    backend = "gloo" if device.type == "cpu" else "nccl"
    dist.init_process_group(backend, **(alone if ranks == 1 else {}))
    # Its own start-up does this too, but returns early when it finds a process group.
    torch.autograd.set_multithreading_enabled(False)


def sum_without_premultiplying(model: torch.nn.Module) -> None:
    """gloo has no PREMUL_SUM, whose factor is 1 here."""
    for module in model.modules():
        if isinstance(module, torch.distributed.fsdp.FSDPModule):
            module.set_force_sum_reduction_for_comms(True)
