"""Masked attention on a GPU, through torch's flex kernel."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from flame.torch_compat import AS_ONE_OPERATOR

BLOCK = 128


def block_mask(first_keys: Tensor, places: Tensor, keys: int) -> flex.BlockMask:
    """The mask for queries that see the keys from `first_keys` to `places`, both included.

    It is made from each block's extremes, so nothing here has an entry per query and key.
    """
    rows, queries = first_keys.shape
    # The kernel calls the mask on whole blocks, past the last query too.
    padding = -queries % BLOCK
    first = torch.cat([first_keys, first_keys[:, -1:].expand(rows, padding)], 1)
    last = torch.cat([places, places[-1:].expand(padding)])

    def is_seen(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first[row, query]) & (key <= last[query])

    earliest_first, latest_first = first.view(rows, 1, -1, BLOCK).aminmax(dim=-1, keepdim=True)
    earliest_last, latest_last = last.view(-1, BLOCK).aminmax(dim=-1, keepdim=True)
    begins = torch.arange(0, keys, BLOCK, device=places.device)
    ends = begins + BLOCK - 1
    touched = (ends >= earliest_first) & (begins <= latest_last)
    whole = (begins >= latest_first) & (ends <= earliest_last)
    if padding:
        whole = F.pad(whole[:, :, :-1], (0, 0, 0, 1))
    return flex.BlockMask.from_kv_blocks(
        *_listed(touched & ~whole),
        *_listed(whole),
        BLOCK_SIZE=BLOCK,
        mask_mod=is_seen,
        seq_lengths=(queries, keys),
    )


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    flags = chosen.int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _compiled() -> Callable[..., Tensor]:
    # Uncompiled, flex_attention builds the whole score matrix.
    return torch.compile(
        flex.flex_attention, dynamic=False, fullgraph=True, options=AS_ONE_OPERATOR
    )


def flex_attention(
    mask: flex.BlockMask,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    dropout: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    kernel: Any = flex.flex_attention if torch.compiler.is_compiling() else _compiled()
    options = {"block_mask": mask, "scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
    if softcap:
        options["score_mod"] = lambda score, *_: (score / softcap).tanh() * softcap
    if sinks is None:
        return kernel(query, key, value, **options)
    output, beside = kernel(query, key, value, **options, return_aux=flex.AuxRequest(lse=True))
    return output * (beside.lse - sinks[:, None]).sigmoid()[..., None].to(output.dtype)
