"""Importing this makes fla's real kernels run on a CPU, under Triton's interpreter.

TRITON_INTERPRET must be 1 before triton is first imported, which torch does.
"""

import builtins
import gc
import sys
import types
import warnings
from itertools import pairwise

import torch
import torch.nn.functional as F
import transformers.modeling_utils  # noqa: F401 (before flash_attn seems to exist)
import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import GridExecutor


def _attention(q, k, v, causal, window_size=(-1, -1)):
    assert causal
    assert window_size == (-1, -1)
    by_head = (tensor.transpose(-2, -3) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(
        -2, -3
    )


def _packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    spans = pairwise(cu_seqlens_q.tolist())
    return torch.cat([_attention(q[a:b], k[a:b], v[a:b], **options) for a, b in spans])


def _range(*bounds):
    """In a kernel, a loop variable has a tensor's methods if one of its bounds does."""
    if not any(isinstance(bound, tl.tensor) for bound in bounds):
        return builtins.range(*bounds)
    numbers = (b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds)
    return (tl.full((), number, tl.int32) for number in builtins.range(*numbers))


def _patch():
    # Only while fla is imported: transformers would take it for the real package.
    sys.modules["flash_attn"] = types.SimpleNamespace(
        __spec__=None, flash_attn_func=_attention, flash_attn_varlen_func=_packed_attention
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import fla.models  # noqa: F401
    del sys.modules["flash_attn"]
    for name, module in list(sys.modules.items()):
        if name.startswith(("fla.ops", "fla.modules")):
            module.range = _range
    for tuner in [thing for thing in gc.get_objects() if issubclass(type(thing), Autotuner)]:
        tuner.configs = tuner.configs[:1]
    # The compiler would trace the interpreter itself.
    GridExecutor.__call__ = torch.compiler.disable(GridExecutor.__call__)


_patch()
