"""flame's attention kernels inside a model's own forward, with no length-by-length mask.

transformers describes a mask by a function of a query's and a key's place. Under packing, windows
and chunks, a query sees one run of keys that ends at its own, so bisection finds the first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from flame.kernels.attention import Attend, Kernel, Visibility, prepare_attention

# What models hand down beside the mask, and needs no heed. Anything else, such as a soft cap or a
# sink, is more than the kernels do.
_HARMLESS = {
    *("position_ids", "cache_position", "position_embeddings", "sliding_window", "is_causal"),
    *("use_cache", "return_dict", "output_router_logits", "output_hidden_states"),
}


@dataclass(frozen=True)
class _Mask:
    """A model that does anything with its mask but hand it down fails on this, in the probe."""

    attend: Attend


def attention_name(kernel: Kernel) -> str:
    """For `attn_implementation`."""
    AttentionInterface.register(name := f"flame_{kernel.replace('-', '_')}_rows", _attention)
    AttentionMaskInterface.register(name, partial(_mask, kernel))
    return name


def _mask(kernel: Kernel, **given: Any) -> _Mask | Tensor | None:
    # A cache, padding or a mask of the model's own making: a user may call the model so.
    is_plain = given["q_length"] == given["kv_length"] and given.get("attention_mask") is None
    return (
        _without_mask(kernel, **given)
        if is_plain and not given.get("use_vmap")
        else sdpa_mask(**given)
    )


def _without_mask(
    kernel: Kernel,
    *,
    batch_size: int,
    kv_length: int,
    mask_function: Callable[..., Tensor],
    device: torch.device,
    local_size: int | None = None,
    **unused: Any,
) -> _Mask:
    rows = torch.arange(batch_size, device=device)[:, None]
    places = torch.arange(kv_length, device=device)
    first = places.repeat(batch_size, 1)
    for bit in reversed(range(kv_length.bit_length())):
        earlier = (first - (1 << bit)).clamp(min=0)
        first = torch.where(mask_function(rows, 0, places, earlier), earlier, first)
    if local_size:  # Where a window slides, the kernels want the start of the document.
        first = (first * (first > places - local_size + 1)).cummax(1).values
    return _Mask(prepare_attention(kernel, Visibility(first, places, kv_length, local_size)))


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask | Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    **others: Any,
) -> tuple[Tensor, None]:
    extras = [
        n for n, v in others.items() if n not in _HARMLESS and v is not None and v is not False
    ]
    if extras or dropout or value.shape[-1] != query.shape[-1]:
        raise NotImplementedError("This attention is more than flame's kernels do.")
    if not isinstance(attention_mask, _Mask):
        return sdpa_attention_forward(module, query, key, value, attention_mask, 0.0, scaling)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    output = attention_mask.attend(query, key, value, scale=scale, dropout=0.0)
    return output.transpose(1, 2).contiguous(), None
