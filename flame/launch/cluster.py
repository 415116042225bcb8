"""The shape of a launch, read from the environment."""

import math
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from flame.errors import UserError
from flame.log import log_ranks

DEFAULT_PORT = 29500
MOST_RANKS_ON_A_NODE = 256


@dataclass(frozen=True)
class Cluster:
    nodes: int
    ranks_per_node: int
    node_rank: int | None  # None: the launchers number themselves when they meet
    address: str
    port: int

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node

    @classmethod
    def from_environment(cls) -> "Cluster":
        nodes = whole_number("NNODE", 1) or 1
        ranks = whole_number("NGPU", 1, MOST_RANKS_ON_A_NODE) or visible_gpus() or 1
        address = os.environ.get("MASTER_ADDR", "").strip()
        port = whole_number("MASTER_PORT", 0, 65535)
        if nodes > 1 and not address:
            raise UserError(
                f"NNODE is {nodes}, but MASTER_ADDR is not set. "
                "Set it on every node to the name of the first."
            )
        if nodes > 1 and port == 0:
            raise UserError(
                "MASTER_PORT=0 picks a free port, which the other nodes cannot know. "
                f"Set it on every node to one port, such as {DEFAULT_PORT}."
            )
        check_log_ranks(nodes * ranks)
        if nodes == 1:
            return cls(1, ranks, 0, address or "127.0.0.1", port or 0)
        node_rank = whole_number("NODE_RANK", 0, nodes - 1)
        return cls(nodes, ranks, node_rank, address, port or DEFAULT_PORT)


def check_log_ranks(world_size: int) -> None:
    if max(log_ranks()) >= world_size:
        raise UserError(
            f"LOG_RANK names rank {max(log_ranks())}, but the ranks of this launch are "
            f"0 to {world_size - 1}. Set it to one of them."
        )


def whole_number(name: str, lowest: int, highest: float = math.inf) -> int | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if not (text.isdecimal() and lowest <= int(text) <= highest):
        limits = f"of {lowest} or more" if highest == math.inf else f"from {lowest} to {highest}"
        raise UserError(f"{name} is {text!r}. Set it to a whole number {limits}.")
    return int(text)


def _output_of(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout


def visible_gpus() -> int:
    """Count GPUs. NVIDIA's are counted without torch, which takes seconds to import."""
    listed = _output_of("nvidia-smi", "--list-gpus").splitlines()
    present = sum(line.startswith("GPU ") for line in listed)
    if not present and any(Path(device).exists() for device in ("/dev/kfd", "/dev/nvidiactl")):
        count = _output_of(sys.executable, "-c", "import torch; print(torch.cuda.device_count())")
        return int(count.split()[-1]) if count else 0
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not present:
        return present
    visible = 0
    # CUDA reads the list up to its first invalid entry.
    for entry in map(str.strip, chosen.split(",")):
        if not (entry.startswith(("GPU-", "MIG-")) or (entry.isdecimal() and int(entry) < present)):
            break
        visible += 1
    return visible


def describe_gpus() -> list[str]:
    query = "--query-gpu=name,memory.total,driver_version"
    listed = _output_of("nvidia-smi", query, "--format=csv,noheader")
    return (listed or _output_of("rocm-smi", "--showproductname", "--csv")).strip().splitlines()


def allocator_environment() -> dict[str, str]:
    """What a rank on a CPU must start with, as glibc reads it only then.

    Aligning a tensor leaves a scrap beside it. Held in a thread's cache, the scraps keep freed
    tensors from merging, which costs a twentieth of a run's memory.
    """
    if "GLIBC_TUNABLES" in os.environ or visible_gpus():
        return {}
    return {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}


def usable_cores() -> int:
    """The cores that this process may use, within its container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cores
