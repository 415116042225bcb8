"""One step's gradients on the job's layout and in one process, and the verdict on the two."""

import math
from contextlib import closing
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from flame.checkpoint.frozen import row_names
from flame.config.layout import plan_batch, resolve_layout
from flame.config.schema import JobConfig
from flame.data.stream.batch import is_ragged
from flame.dtensors import gather
from flame.engine.build import build_trainer
from flame.engine.lora import WithAdapters, choose_rows
from flame.engine.task import Task
from flame.engine.world import World
from flame.models.build import stored_names
from flame.models.check.compare import gradient_error, norm_of
from flame.parallel.float8 import convert_blocks
from flame.parallel.precision import Precision
from flame.parallel.sharded import allocate
from flame.seeds import derive_seed, seeded

FLOAT32_TOLERANCE = 1e-5
ALLOWED_RATIO = 3


@dataclass(frozen=True)
class StepResult:
    """The loss, the gradient norm and the gradients of one step."""

    loss: float
    norm: float
    gradients: dict[str, Tensor]  # whole, in CPU memory, and only on rank 0


def on_layout(config: JobConfig, world: World, task: Task) -> StepResult:
    """Collective: one step of the job's own trainer, with the gradients gathered on rank 0."""
    trainer = build_trainer(config, world, task)
    with closing(trainer.dataloader):
        (report,) = trainer.steps(1)
    is_first_of_part = world.rank % (world.size // config.parallelism.pipeline_parallel_degree) == 0
    gradients = {}
    for name, parameter in trainer.model.parameters.items():
        if parameter.grad is not None:
            whole = gather(parameter.grad)
            if is_first_of_part:
                gradients[name] = whole.to("cpu", torch.float32).contiguous()

    for rank, shapes in enumerate(world.share({n: g.shape for n, g in gradients.items()})):
        for name, shape in shapes.items():
            if world.rank == rank != 0:
                dist.send(gradients.pop(name), 0, group=world.host)
            elif world.rank == 0 != rank:
                gradients[name] = torch.empty(shape)
                dist.recv(gradients[name], rank, group=world.host)
    return StepResult(report.loss.item(), report.grad_norm.item(), gradients)


def in_one_process(config: JobConfig, world: World, task: Task, nudged: bool = False) -> StepResult:
    """The same step at the config's precision, through the library's own forward alone.

    If `nudged`, each weight is moved in its last bit, so that every sum is rounded differently.
    """
    if isinstance(task.model, WithAdapters):
        task.model.row_ids = choose_rows(task, None)
    device, model = world.device, task.model.reference()
    part = model.parts[0]
    if config.uses_float8:
        tensor_degree = config.parallelism.tensor_parallel_degree
        convert_blocks(list(part.blocks.values()), config.float8, tensor_degree, gathers=False)
    tensors = allocate(model.root, [part.module], stored_names(model.root), device, device)
    for name, value in task.model.initial_weights(list(tensors), device):
        if nudged:
            with seeded(derive_seed(config.training.seed, name, "nudge"), value.device):
                value = value.nextafter(torch.randn_like(value) * math.inf).where(value != 0, 0)
        # Not model.to(dtype), which would round RoPE's frequencies too.
        tensors[name].data = value.to(device, Precision.of(config.training, device).compute)

    layout = resolve_layout(config.parallelism, world.size)
    plan = plan_batch(config.training, config.parallelism, layout)
    with closing(task.data.open_stream(task.data.plan(plan.global_rows, None))) as stream:
        batch = next(stream)
    loss = 0.0
    gradients: dict[str, Tensor] = {}
    for start in range(0, plan.global_rows, plan.microstep_rows):
        rows = slice(start, start + plan.microstep_rows)
        inputs = {name: _on_device(array[rows], device) for name, array in batch.arrays.items()}
        share = part.module(**inputs) / batch.weight
        share.backward()
        loss += share.item()
        for name, tensor in tensors.items():
            if tensor.grad is not None:
                gradients[name] = tensor.grad.to("cpu", torch.float32) + gradients.get(name, 0)
                tensor.grad = None
    for table in model.row_widths:
        gradients[row_names(table)[0]] = gradients.pop(table)[list(model.row_ids)]
    return StepResult(loss, norm_of(*gradients.values()), gradients)


def _on_device(array: np.ndarray, device: torch.device) -> Any:
    if is_ragged(array):
        return [_on_device(row, device) for row in array]
    return torch.from_numpy(array).to(device)


@dataclass(frozen=True)
class Check:
    """One gradient's errors, in float32 and with the job's real settings.

    A noise is the error that rounding alone gives one process, at that precision.
    """

    name: str
    float32_error: float
    float32_noise: float
    real_error: float
    real_noise: float
    real_limit: float

    @property
    def passed(self) -> bool:
        return self.float32_error <= FLOAT32_TOLERANCE and self.real_error <= self.real_limit

    @property
    def is_within_noise(self) -> bool:
        limit = max(FLOAT32_TOLERANCE, ALLOWED_RATIO * self.float32_noise)
        return self.float32_error <= limit and self.real_error <= max(self.real_limit, limit)


def errors(found: StepResult, exact: StepResult) -> dict[str, float]:
    """Each gradient's relative error. One that is missing on either side has an infinite one."""
    result = dict.fromkeys([*exact.gradients, *found.gradients], math.inf)
    for name in exact.gradients.keys() & found.gradients.keys():
        expected = exact.gradients[name]
        result[name] = gradient_error(found.gradients[name] - expected, expected, exact.norm)
    result["(loss)"] = abs(found.loss / (exact.loss or math.nan) - 1)
    # The norm that clipping uses, against that of the gradients which it would clip.
    result["(gradient norm)"] = abs(
        found.norm / (norm_of(*found.gradients.values()) or math.nan) - 1
    )
    return result


def judge(
    in_float32: dict[str, float],
    float32_noise: dict[str, float],
    as_real: dict[str, float],
    real_noise: dict[str, float],
) -> list[Check]:
    """Give each gradient its limit, from the errors and the noise at both precisions."""
    limits = {n: max(FLOAT32_TOLERANCE, ALLOWED_RATIO * error) for n, error in real_noise.items()}
    # One number's rounding can cancel by luck, so the loss gets the gradients' typical limit.
    limits["(loss)"] = sorted(limits.values())[len(limits) // 2]
    return [
        Check(
            name,
            float32_error=error,
            float32_noise=float32_noise.get(name, 0.0),
            real_error=as_real.get(name, math.inf),
            real_noise=real_noise.get(name, 0.0),
            real_limit=limits.get(name, 0.0),
        )
        for name, error in in_float32.items()
    ]


def render(checks: list[Check]) -> str:
    """The table that `flame verify` prints, with the verdict as its last line."""
    width = max(len(check.name) for check in checks)
    lines = [
        "Error against one float32 process. Beside each is the noise: what rounding does to one",
        f"process. The limit in float32 is {FLOAT32_TOLERANCE:.0e}; as set, it is {ALLOWED_RATIO} "
        "x the noise.",
        f"{'':{width}}  float32    noise   as set    noise    limit",
    ]
    for check in checks:
        numbers = "  ".join(f"{number:7.1e}" for number in astuple(check)[1:])
        lines.append(f"{check.name:{width}}  {numbers}{'' if check.passed else '  FAIL'}")
    return "\n".join([*lines, _verdict(checks)])


def _verdict(checks: list[Check]) -> str:
    failed = [check for check in checks if not check.passed]
    if not failed:
        return "PASS: this layout computes the gradients of one process."
    count = f"FAIL: {len(failed)} of {len(checks)} differ"
    if faults := [check for check in failed if not check.is_within_noise]:
        return f"{count}, and rounding does not explain {faults[0].name}."
    return f"{count}, but all by under {ALLOWED_RATIO} x the noise: this may be only rounding."
