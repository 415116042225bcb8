"""Mixed precision on one device, which needs none of FSDP's buffers and copies.

Weights stay in float32. Each block gets a copy of its own in the compute dtype as it runs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flame.torch_compat import foreach_copy


class _CastAll(torch.autograd.Function):
    """One kernel each way, however many tensors there are."""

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
    """Replaces the forward and not the module, so parameter names stay as they are."""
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
