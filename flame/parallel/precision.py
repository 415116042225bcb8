"""The dtype that a job computes in, and mixed precision on one device without FSDP.

There, weights stay in float32, and each block gets a copy in the compute dtype as it runs. That
needs none of FSDP's buffers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flame.config.layout import casts_directly
from flame.config.schema import OffloadConfig, TrainingConfig
from flame.errors import UserError
from flame.models.plan import ModelPart, ModelPlan
from flame.parallel.mesh import Mesh
from flame.torch_compat import foreach_copy

Cast = Callable[[nn.Module], None]

# The names of all ranks' GPUs that lack bfloat16. `World` gathers them, so that ranks choose alike.
gpus_without_bfloat16: set[str] = set()


def without_bfloat16(device: torch.device) -> set[str]:
    """The device's name, if it is a GPU that would emulate bfloat16, slowly and uncompiled."""
    if device.type != "cuda" or torch.version.hip:
        return set()
    is_old = torch.cuda.get_device_capability(device) < (8, 0)
    return {torch.cuda.get_device_name(device)} if is_old else set()


@dataclass(frozen=True)
class Precision:
    """The dtypes that a job computes in, and sums its gradients in."""

    compute: torch.dtype
    reduce: torch.dtype

    @classmethod
    def of(cls, training: TrainingConfig, device: torch.device) -> "Precision":
        """The job's precision on this device, with `auto` resolved alike on all ranks."""
        name: str = training.mixed_precision_param
        old = gpus_without_bfloat16 | without_bfloat16(device)
        if name == "auto":
            name = "float32" if device.type == "cpu" or old else "bfloat16"
        if name == "bfloat16" and old:
            raise UserError(
                "training.mixed_precision_param is bfloat16, which needs GPUs of compute "
                f"capability 8.0 or later (A100, RTX 30), and this job has a {min(old)}. "
                "Set it to auto or float32."
            )
        return cls(getattr(torch, name), getattr(torch, training.mixed_precision_reduce))


def direct_cast(
    plan: ModelPlan, parameters: int, mesh: Mesh, training: TrainingConfig, offload: OffloadConfig
) -> Cast | None:
    """Return a function that makes a module compute in mixed precision, or None to use FSDP."""
    dtype = Precision.of(training, mesh.device).compute
    facts = {"is_mixed_precision": dtype != torch.float32, "is_described": plan.may_cast_directly}
    is_direct = casts_directly(parameters, mesh.layout, training, offload, **facts)
    return partial(compute_in, dtype) if is_direct else None


def cast_ends(part: ModelPart, cast: Cast) -> None:
    """Cast the embedding and the last norm too. The fused loss casts the head itself."""
    cast(part.decoder.embedding)
    cast(part.decoder.norm)
    for layer in part.decoder.lookahead.layers if part.decoder.lookahead else ():
        cast(layer.join)
        cast(layer.norm)


class _CastAll(torch.autograd.Function):
    """Casts many weights in one kernel, and their gradients back in another."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        copies = _cast(list(weights), dtype)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(
                copy
                for copy, weight in zip(copies, weights, strict=True)
                if not weight.requires_grad
            )
        )
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        copies = iter(_cast([each for each in gradients if each is not None], torch.float32))
        return None, *(None if each is None else next(copies) for each in gradients)


def _cast(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    if copies:
        foreach_copy(copies, tensors)
    return copies


def compute_in(dtype: torch.dtype, module: nn.Module) -> None:
    """Have a module run on copies of its weights in `dtype`. Their names stay as they are."""
    forward: Callable[..., Any] = module.forward
    if type(module) is nn.Embedding:  # A few rows are fewer to cast than the table.
        module.forward = lambda input: forward(input).to(dtype)  # type: ignore[method-assign]
        return
    slots = [
        (part._parameters, name)
        for part in module.modules()
        for name, _ in part.named_parameters(recurse=False)
    ]

    def with_copies(*args: Any, **kwargs: Any) -> Any:
        weights = [held[name] for held, name in slots]
        try:
            for (held, name), copy in zip(slots, _CastAll.apply(dtype, *weights), strict=True):
                held[name] = copy
            return forward(*args, **kwargs)
        finally:
            for (held, name), weight in zip(slots, weights, strict=True):
                held[name] = weight

    module.forward = with_copies
