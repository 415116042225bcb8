"""Keeping packed documents apart outside of attention: in recurrences, convolutions and RoPE.

fla's kernels take the documents' bounds as `cu_seqlens`, which are made here with no host sync.
Neither library's layers pass on all that their kernels need, for documents or for rows that ranks
share. So the functions that they call are wrapped, and do as before unless they get `Documents`.
"""

import copy
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from itertools import pairwise
from types import ModuleType
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from flame.models.splits import ContextSplit
from flame.torch_compat import let_length_vary


def row_bounds(
    input_ids: Tensor, position_ids: Tensor | None, document_starts: np.ndarray | None
) -> Tensor:
    """The `cu_seqlens` of rows laid end to end: where each document starts, and the last stops.

    Without `position_ids`, each row is one document. `document_starts` is `position_ids == 0`, from
    the loader. Without it, the device is asked.
    """
    if position_ids is None:
        rows, length = input_ids.shape
        return with_host_copy(np.arange(rows + 1) * length, input_ids.device)
    if document_starts is None:
        document_starts = (position_ids == 0).cpu().numpy()
    return with_host_copy(np.flatnonzero(np.append(document_starts, True)), position_ids.device)


def with_host_copy(places: np.ndarray, device: torch.device) -> Any:
    """`places` on the device, with a copy as `.on_host` so that nothing reads it back."""
    on_host = torch.from_numpy(places).int()
    bounds: Any = _copy_to(device, on_host)
    bounds.on_host = on_host
    if "fla.ops.utils" in sys.modules:
        _index_chunks_on_host()
    return let_length_vary(bounds)


def _copy_to(device: torch.device, values: Tensor) -> Tensor:
    source = values.pin_memory() if device.type == "cuda" else values
    return source.to(device, non_blocking=True, copy=True)


@cache
def _index_chunks_on_host() -> None:
    """Have fla cut documents into chunks by the host's copy of `cu_seqlens`.

    It would read them back from the device, and its layers take no host copy.
    """
    from fla.ops.utils import prepare_chunk_indices as original
    from fla.utils import tensor_cache

    @torch.compiler.disable
    @tensor_cache
    def from_host_copy(cu_seqlens: Any, chunk_size: int, cu_seqlens_cpu: Any = None) -> Tensor:
        if not hasattr(cu_seqlens, "on_host"):
            return original(cu_seqlens, chunk_size, cu_seqlens_cpu)
        return _copy_to(cu_seqlens.device, original(cu_seqlens.on_host, chunk_size))

    for name, module in list(sys.modules.items()):
        if name.startswith("fla.") and vars(module).get("prepare_chunk_indices") is original:
            vars(module)["prepare_chunk_indices"] = from_host_copy


# How a model is told where packed documents begin. Documents go with position_ids.
PackingInput = Literal["position_ids", "cu_seqlens", "documents"]
# The keyword that takes Documents from a transformers model's forward down to its kernels.
KEYWORD = "flame_documents"
FLA_KERNELS = {
    "fla.layers.gated_deltanet": "chunk_gated_delta_rule",
    "fla.layers.kda": "chunk_kda",
    "fla.modules.causal_conv1d.ops": "causal_conv1d",
}


class Documents:
    """Where a microbatch's documents lie. `bounds` are the cu_seqlens of its whole rows."""

    def __init__(self, bounds: Any, rows: int, split: ContextSplit) -> None:
        self.bounds, self.split = bounds, split
        self.starts: np.ndarray = bounds.on_host.numpy()
        self.length = int(self.starts[-1]) // rows
        has_kernels = bounds.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"
        self.uses_fla = has_kernels and find_spec("fla") is not None
        self._contexts: dict[tuple[int, int | None], Any] = {}

    def through_fla(
        self, kernel: Callable[..., Any], tensors: dict[str, Tensor], taps: int | None = None
    ) -> Tensor:
        """Run one of fla's kernels so that no document sees another.

        `tensors` are [rows, own tokens, ...], and `taps` is a convolution's width.
        """
        rows = len(next(iter(tensors.values())))
        if self.split.group is None:
            flat = {name: tensor.flatten(0, 1)[None] for name, tensor in tensors.items()}
            return kernel(**flat, cu_seqlens=self.bounds)[0][0].unflatten(0, (rows, -1))
        # fla shares one sequence out among the ranks, and here each row is shared out.
        outputs = [
            kernel(
                **{n: t[row, None] for n, t in tensors.items()}, cp_context=self.context(row, taps)
            )
            for row in range(rows)
        ]
        return torch.cat([output for output, _ in outputs])

    def context(self, row: int, taps: int | None) -> Any:
        """fla's description of a row that context ranks share."""
        from fla.ops.cp import build_cp_context

        if (row, taps) not in self._contexts:
            starts = self.starts - row * self.length
            own = starts[(starts >= 0) & (starts <= self.length)]
            bounds, split = with_host_copy(own, self.bounds.device), self.split
            self._contexts[row, taps] = build_cp_context(
                bounds, split.group, taps, bounds.on_host, layout=split.layout
            )
        return self._contexts[row, taps]

    def one_by_one(self, kernel: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Run a plain kernel on each document alone, where fla's kernels cannot run.

        Each rank works on whole rows, and keeps its own tokens.
        """
        flat = [self.split.whole(tensor).flatten(0, 1)[None] for tensor in tensors]
        bounds = pairwise(self.starts.tolist())
        joined = torch.cat([kernel(*(t[:, start:stop] for t in flat)) for start, stop in bounds], 1)
        return self.split.own(joined[0].unflatten(0, (-1, self.length)))


def takes_documents(model: nn.Module) -> bool:
    """Whether the model has recurrent layers of transformers', which it then wraps."""
    names = {type(module).__module__ for module in model.modules()}
    stock = [sys.modules[name] for name in names if name.startswith("transformers.models.")]
    return any([_wrap_transformers(module) for module in stock])  # noqa: C419 (each is wrapped)


@cache
def _wrap_transformers(module: ModuleType) -> bool:
    ours: dict[str, Callable[..., Any]] = {
        "causal_conv1d_fn": _convolution,
        "torch_chunk_gated_delta_rule": partial(_delta_rule, "chunk_gated_delta_rule"),
        "chunk_kimi_delta_attention": partial(_delta_rule, "chunk_kda"),
    }
    found = ours.keys() & vars(module).keys()
    for name in found:
        setattr(module, name, _given_documents(getattr(module, name), ours[name]))
    return bool(found)


def _given_documents(original: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
    def either(*args: Any, **kwargs: Any) -> Any:
        documents = kwargs.pop(KEYWORD, None)
        return own(original, documents, *args, **kwargs) if documents else original(*args, **kwargs)

    return either


@torch.compiler.disable
def _convolution(
    original: Callable[..., Tensor],
    documents: Documents,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **unused: Any,
) -> Tensor:
    """A short causal convolution within each document of [rows, channels, tokens]."""
    taps = weight.shape[1]

    def alone(tokens: Tensor) -> Tensor:
        return F.conv1d(
            F.pad(tokens.mT, (taps - 1, 0)), weight[:, None], bias, groups=len(weight)
        ).mT

    if documents.uses_fla:
        from fla.modules.causal_conv1d import causal_conv1d

        kernel = partial(causal_conv1d, weight=weight, bias=bias)
        output = documents.through_fla(kernel, {"x": hidden.mT.contiguous()}, taps)
    else:
        output = documents.one_by_one(alone, hidden.mT)
    return (ACT2FN[activation](output) if activation else output).mT


@torch.compiler.disable
def _delta_rule(
    flas_name: str,
    original: Callable[..., Any],
    documents: Documents,
    *tensors: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **unused: Any,
) -> tuple[Tensor, None]:
    options = {"use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
    if not documents.uses_fla:
        return documents.one_by_one(
            lambda *ts: original(*ts, **options)[0], *tensors, g, beta
        ), None
    from fla import ops

    named = dict(zip("qkv", tensors, strict=True), g=g, beta=beta)
    return documents.through_fla(partial(getattr(ops, flas_name), **options), named), None


def spanning_ranks(bounds: Any, split: ContextSplit) -> Tensor:
    """Attach the context split to the tensor `bounds`, so that it reaches fla's kernels.

    fla's layers hand their kernels `cu_seqlens`, which is `bounds`, and nothing else.
    """
    if split.group is not None:
        _wrap_fla()
        bounds.documents = Documents(
            with_host_copy(bounds.on_host.numpy(), bounds.device), 1, split
        )
    return bounds


@cache
def _wrap_fla() -> None:
    for path, name in FLA_KERNELS.items():
        module = sys.modules[path]
        chunked = getattr(module, name)
        # Without gradients a layer may choose its recurrent kernel, which cannot span ranks.
        for each in {name, name.replace("chunk", "fused_recurrent")}:
            wrapped = partial(_fla_kernel, getattr(module, each), chunked)
            setattr(module, each, torch.compiler.disable(wrapped))


def _fla_kernel(original: Callable[..., Any], chunked: Callable[..., Any], **kwargs: Any) -> Any:
    documents = getattr(kwargs.get("cu_seqlens"), "documents", None)
    if documents is None:
        return original(**kwargs)
    taps = kwargs["weight"].shape[1] if "weight" in kwargs else None
    return chunked(**kwargs | {"cu_seqlens": None, "cp_context": documents.context(0, taps)})


def scale_rope_by_document(model: nn.Module, longest: int) -> None:
    """Have any RoPE that scales by length go by each document's own length.

    Dynamic RoPE and LongRoPE scale by the largest position, which may be another document's.
    """
    for module in model.modules():
        is_rotary = list(module.buffers(recurse=False)) and not list(module.parameters())
        if is_rotary and _scales_by_length(copy.deepcopy(module), longest):
            module.forward = partial(_angles_by_document, module)


def _scales_by_length(rotary: nn.Module, longest: int) -> bool:
    if "position_ids" not in inspect.signature(rotary.forward).parameters:
        return False
    for kind in [[each] for each in getattr(rotary, "layer_types", ())] or [[]]:
        with suppress(Exception):  # It takes other arguments, so it is no RoPE that we can wrap.
            alone, beside = (
                rotary(torch.zeros(1), torch.tensor([[1, last]]), *kind)[-1][..., 0, :]
                for last in (1, longest - 1)
            )
            if not torch.allclose(alone, beside, rtol=1e-6, atol=0):
                return True
    return False


def _angles_by_document(
    rotary: nn.Module, hidden: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Each document gets the angles that it would get alone."""

    def angles(length: int) -> Any:
        places = torch.arange(length, device=position_ids.device)[None]
        return type(rotary).forward(rotary, hidden, places, *args, **kwargs)

    # Multimodal RoPE has a first axis, along which the positions of text are equal.
    positions = position_ids if position_ids.ndim == 2 else position_ids[0]
    documents = (positions.flatten() == 0).cumsum(0) - 1
    lengths, of_document = documents.bincount().unique(return_inverse=True)
    # Dynamic RoPE keeps the scale of its longest call until a short one, so these ascend.
    angles(1)
    tables = [angles(length) for length in lengths.tolist()]
    rows = (lengths.cumsum(0) - lengths)[of_document][documents].view_as(positions) + positions
    if isinstance(tables[0], Tensor):  # Complex numbers, in place of cosines and sines.
        return torch.cat(tables, 1)[0, rows]
    return tuple(torch.cat(parts, 1)[0, rows] for parts in zip(*tables, strict=True))


def stock_packing(model: PreTrainedModel) -> PackingInput:
    """Return which input tells a transformers model where packed documents begin."""
    return "documents" if takes_documents(model) else "position_ids"
