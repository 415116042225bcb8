"""Block-scaled FP8 and MXFP4 weights, presented as the plain tensors that they stand for."""

import math
import re
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from flame.checkpoint.matching import some
from flame.errors import UserError

Shape = tuple[int, ...]
# A tensor's shape, and what reads it.
Entry = tuple[Shape, Callable[[], torch.Tensor]]
Found = dict[str, Entry]

# transformers', compressed-tensors' and MLX's.
QUANTIZATION_FIELDS = ("quantization_config", "compression_config", "quantization")
_FP8_METHODS = ("fp8", "mxfp8")
# Four-bit values come two to a byte, and a row's 32 share a scale.
_FP4_BLOCK = (1, 32)
_SCALES = re.compile(r"(_scale_inv|_proj_scales|_proj_blocks)$")
_CURE = "flame reads unquantized weights, block-scaled FP8 and MXFP4."


def quantization(source: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """The quantization settings in a config.json, or {}. A method that flame lacks is refused."""
    for part in (fields, fields.get("text_config") or {}):
        for name in filter(part.get, QUANTIZATION_FIELDS):
            method = part[name].get("quant_method") if isinstance(part[name], dict) else None
            if method not in (*_FP8_METHODS, "mxfp4"):
                kind = method or f"{name} = {part[name]}"
                raise UserError(f"{source} is quantized with {kind}. {_CURE} Start from those.")
            block = part[name].get("weight_block_size") or [128, 128]
            if not isinstance(block, list) or [type(n) is int and n > 0 for n in block] != [1, 1]:
                raise UserError(
                    f"{source} is quantized with a weight_block_size of {block}. In its "
                    "config.json, give a block's rows and columns, such as [128, 128]."
                )
            return part[name] | {"weight_block_size": tuple(block)}
    return {}


def dequantized(
    source: str,
    settings: Mapping[str, Any],
    stored: Found,
    kinds: Mapping[str, str],
    dtype: torch.dtype,
) -> Found:
    """`stored`, with each quantized tensor and its scales as one tensor of `dtype`.

    `kinds` has safetensors' names of the stored dtypes. Nothing is read until it is asked for.
    """
    found, method, unscaled = dict(stored), settings.get("quant_method"), set()
    for key, kind in kinds.items():
        if method == "mxfp4" and key.endswith("_blocks"):
            name = key.removesuffix("_blocks")
            if f"{name}_scales" in found:
                found[name] = _mxfp4(key, found.pop(key), found.pop(f"{name}_scales"), dtype)
        elif kind.startswith(("F8_E4", "F8_E5")) or (kind == "I8" and key.endswith(".weight")):
            # The second name is DeepSeek-V4's.
            names = (f"{key}_scale_inv", re.sub(r"\.weight$|$", ".scale", key, count=1))
            scales = next((name for name in names if name in found), None)
            if scales is None or method not in _FP8_METHODS:
                unscaled.add(key)
                continue
            block = _FP4_BLOCK if kind == "I8" else settings["weight_block_size"]
            found[key] = _fp8(key, found[key], found.pop(scales), block, kind, dtype)
    if left := sorted({*unscaled, *filter(_SCALES.search, found)}):
        cause = "cannot be paired with scales" if method else "config.json does not declare"
        raise UserError(
            f"{source} has {len(left)} quantized tensors that {cause}: {some(left)}. {_CURE} "
            "If it is one of these, download it again, with its own quantization_config."
        )
    # Those scale a layer's input, which training does not quantize.
    return {k: v for k, v in found.items() if not (method and k.endswith("activation_scale"))}


def _misfit(key: str, values: Shape, scales: Shape, block: Shape) -> ValueError:
    return ValueError(
        f"{key} is {list(values)}, and its scales are {list(scales)}, which is not one "
        f"for each block of {list(block)}. Check quantization_config, or download the model again."
    )


def _fp8(
    key: str, values: Entry, scales: Entry, block: Shape, kind: str, dtype: torch.dtype
) -> Entry:
    """The shape and the reader of a matrix, or a stack of them, that has a scale for each block."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    *stack, rows, columns = values[0]
    columns *= 2 if kind == "I8" else 1
    if is_per_matrix := math.prod(scales[0]) == math.prod(stack):
        block = (rows, columns)
    grid = (*stack, math.ceil(rows / block[0]), math.ceil(columns / block[1]))
    if scales[0] != grid and not is_per_matrix:
        raise _misfit(key, values[0], scales[0], block)

    def read() -> torch.Tensor:
        weight, factors = values[1](), scales[1]().reshape(grid)
        if factors.dtype == torch.uint8:  # Exponents alone, which some publishers save as bytes.
            factors = factors.view(torch.float8_e8m0fnu)
        # transformers takes whole blocks only: it raises on others, or guesses a smaller size.
        if any(padding := (0, -columns % block[1], 0, -rows % block[0])):
            weight = F.pad(weight.view(torch.uint8), padding).view(weight.dtype)
        quantizer = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block))
        # Its releases differ in their name for the values.
        parts: Any = {"weight": [weight], "weight$": [weight]}
        parts["weight_scale_inv"] = [factors.float()]
        whole: Any = Fp8Dequantize(quantizer).convert(parts, full_layer_name=key)[key]
        return whole[..., :rows, :columns].to(dtype).contiguous()

    return (*stack, rows, columns), read


def _mxfp4(key: str, values: Entry, scales: Entry, dtype: torch.dtype) -> Entry:
    """The shape and the reader of a layer's experts, whose matrices are stored transposed."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if len(scales[0]) != 3 or values[0] != (*scales[0], _FP4_BLOCK[1] // 2):
        raise _misfit(key, values[0], scales[0], _FP4_BLOCK)
    experts, rows, blocks = scales[0]

    def read() -> torch.Tensor:
        # It gives bfloat16, which holds every such value exactly.
        return convert_moe_packed_tensors(values[1](), scales[1]()).to(dtype)

    return (experts, blocks * _FP4_BLOCK[1], rows), read
