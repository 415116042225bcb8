"""What every baseline starts from: its rank's device and rows."""

import os

import torch
from safetensors.torch import load_file
from torch import Tensor

from flame.config.layout import divisors
from flame.tools.bench.case import Case, Workload

IGNORED_LABEL = -100
Microsteps = list[dict[str, Tensor]]


def own_device(workload: Workload) -> torch.device:
    if workload.device_type != "cuda":
        return torch.device("cpu")
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    return device


def own_microsteps(
    case: Case, workload: Workload, device: torch.device, shifts_labels: bool = False
) -> tuple[list[Microsteps], list[Tensor]]:
    """This rank's microsteps of each step, ready in memory, and each step's label count."""
    rows = load_file(workload.folder / "rows.safetensors")
    weights = (rows["labels"] != IGNORED_LABEL).sum(dim=(1, 2)).to(device)
    if shifts_labels:  # flame's are shifted already.
        rows["labels"] = rows["labels"].roll(1, dims=-1)
    if device.type == "cuda":
        rows = {name: tensor.pin_memory() for name, tensor in rows.items()}
    share = workload.rows // case.ranks
    size = max(n for n in divisors(share) if n <= workload.microstep_rows)
    first = share * int(os.environ.get("RANK", 0))
    steps = [
        [
            {name: tensor[step, row : row + size] for name, tensor in rows.items()}
            for row in range(first, first + share, size)
        ]
        for step in range(len(weights))
    ]
    return steps, list(weights)
