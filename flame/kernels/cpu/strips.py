"""A faster backward pass for causal attention on a CPU.

torch's kernel takes 512 keys at a time, and multiplies those that causality hides as well. A
narrower strip of keys, with the queries from its first key on, is plainly causal again.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flame.torch_compat import cpu_attention, cpu_attention_backward

STRIP_KEYS = 192
# In longer rows, little of the work is hidden.
LONGEST_IN_STRIPS = 1024


def key_strips(length: int, dtype: torch.dtype) -> list[tuple[int, int]]:
    # In 16 bits, adding up the strips' gradients would lose precision.
    if not 2 * STRIP_KEYS < length <= LONGEST_IN_STRIPS or dtype != torch.float32:
        return [(0, length)]
    return list(pairwise([*range(0, length - STRIP_KEYS // 2, STRIP_KEYS), length]))


class CausalInStrips(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        output, normalisers = cpu_attention(query, key, value, 0.0, True, scale=scale)
        ctx.save_for_backward(query, key, value, output, normalisers)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *results = ctx.saved_tensors
        by_query, by_key, by_value = [], [], []
        for low, high in key_strips(query.shape[2], query.dtype):
            later = [tensor[:, :, low:] for tensor in (grad_output, query, *results)]
            strip = [tensor[:, :, low:high] for tensor in (key, value)]
            found = cpu_attention_backward(
                *later[:2], *strip, *later[2:], 0.0, True, scale=ctx.scale
            )
            by_query.append(F.pad(found[0], (0, 0, low, 0)) if low else found[0])
            by_key.append(found[1])
            by_value.append(found[2])
        grad_query = sum(by_query[1:], by_query[0])
        return grad_query, _joined(by_key), _joined(by_value), None


def _joined(strips: list[Tensor]) -> Tensor:
    """Tokens before heads in memory, as the projections want them."""
    return torch.cat([strip.transpose(1, 2) for strip in strips], 1).transpose(1, 2)
