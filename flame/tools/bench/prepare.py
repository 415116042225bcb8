"""A group's first process. It measures the device, and stores flame's weights and rows.

Baselines read these files, so that their processes hold none of flame's training code.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from torch.nn.functional import linear

from flame.config.layout import plan_batch, resolve_layout
from flame.config.schema import JobConfig
from flame.engine.build import build_task
from flame.engine.task import Task
from flame.families.model_config import read_model_fields
from flame.families.shape import Shape, is_described
from flame.launch.cluster import processor_name, usable_cores
from flame.metrics.hardware import device_peak_flops
from flame.models.build import stored_tensors
from flame.optim.groups import is_decayed
from flame.optim.schedule import lr_factor
from flame.parallel.precision import Precision
from flame.tools.bench.case import Case, Timing, Workload

SIZES = (256, 512, 1024, 2048, 4096, 8192)
# A size is timed in bursts of this length. One that needs longer for one product is the last.
BURST_SECONDS = 0.05
BURSTS = 3


def prepare(
    channel: Connection, case: Case, timing: Timing, folder: Path, has_baselines: bool
) -> None:
    """Send the group's `Workload` over `channel`, and store its rows and weights in `folder`."""
    config, training = case.config, case.config.training
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = Precision.of(training, device).compute
    plan = plan_batch(training, config.parallelism, resolve_layout(config.parallelism, case.ranks))
    task = build_task(config)
    with closing(task.data.open_stream(task.data.plan(plan.global_rows, None))) as stream:
        steps = [next(stream).arrays for _ in range(timing.total_steps)]
    rows = {name: np.stack([arrays[name] for arrays in steps]) for name in steps[0]}
    model = task.model.reference().root
    obstacle = None
    if not all(parameter.requires_grad for parameter in model.parameters()):
        obstacle = "The job freezes weights, and a baseline would train them all."
    elif config.distill.teacher:
        obstacle = "The job has a teacher, and a baseline would train without one."
    elif plan.global_rows % case.ranks:
        obstacle = f"Data parallelism cannot share {plan.global_rows} rows on {case.ranks} ranks."
    elif has_baselines:
        save_file({k: torch.from_numpy(v) for k, v in rows.items()}, folder / "rows.safetensors")
        _store_model(config, task, model, device, folder)

    # The ranks on a CPU share the cores that this one process has.
    devices = case.ranks if device.type == "cuda" else 1
    positions, peak = rows.get("position_ids"), device_peak_flops(device)
    workload = Workload(
        folder=folder,
        device_type=device.type,
        device_name=_device_name(device),
        dtype=str(dtype).removeprefix("torch."),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        rows=plan.global_rows,
        microstep_rows=plan.microstep_rows,
        length=training.seq_len,
        mean_document=None if positions is None else float(1 / np.mean(positions == 0)),
        flops=[task.model.flops(arrays) for arrays in steps],
        learning_rates=[
            config.optimizer.lr * lr_factor(config.lr_scheduler, step + 1, training.steps)
            for step in range(timing.total_steps)
        ],
        ceiling=matmul_ceiling(device, dtype) * devices,
        peak_flops=peak and peak * devices,
        versions={"torch": str(torch.__version__), "transformers": transformers.__version__},
        obstacle=obstacle,
    )
    channel.send(workload)


def _store_model(
    config: JobConfig, task: Task, model: Any, device: torch.device, folder: Path
) -> None:
    weights = task.model.initial_weights(list(stored_tensors(model)), device)
    on_host = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in weights}
    save_file(on_host, folder / "weights.safetensors")
    model.config.save_pretrained(folder)
    facts = {
        "module": type(model).__module__,
        "padding_idx": getattr(model.get_input_embeddings(), "padding_idx", None),
        "decayed": [name for name, p in model.named_parameters() if is_decayed(name, p)],
        "is_plainly_causal": _is_plainly_causal(config),
    }
    (folder / "facts.json").write_text(json.dumps(facts))


def _is_plainly_causal(config: JobConfig) -> bool:
    """Whether every token sees all earlier ones in its row, so attention needs no mask."""
    fields, length = read_model_fields(config.model), config.training.seq_len
    if config.training.varlen or not is_described(fields):
        return False
    return all((window or length) >= length for window in Shape.from_fields(fields).windows)


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{usable_cores()} cores of {processor_name()} ({capability})"


def matmul_ceiling(device: torch.device, dtype: torch.dtype) -> float:
    """Return the device's best FLOP/s in a matmul, over square sizes and the libraries at hand."""
    best = 0.0
    for size in SIZES:
        seconds = min(_best_seconds(product, device) for product in _products(size, device, dtype))
        best = max(best, 2 * size**3 / seconds)
        if seconds > BURST_SECONDS:
            break
    return best


def _products(size: int, device: torch.device, dtype: torch.dtype) -> Iterator[Callable]:
    left, right, result = torch.randn(3, size, size, device=device, dtype=dtype)
    yield lambda: torch.mm(left, right.T, out=result)
    if device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # oneDNN beats the BLAS behind torch.mm on some processors.
        operands = left.to_mkldnn(), right.to_mkldnn()
        yield lambda: linear(*operands)


def _best_seconds(product: Callable, device: torch.device) -> float:
    def burst(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            product()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / count

    burst(1)  # The first call picks a kernel.
    count = max(1, round(BURST_SECONDS / burst(1)))
    return min(burst(count) for _ in range(BURSTS))
