"""The Shape of a derived family's model, counted on the model itself."""

import math
import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from flame.families.family import Attention, BlockKind, DerivedFamily
from flame.families.shape import Shape, join_parameters
from flame.models.experts import fused_experts, has_experts
from flame.models.weights.mtp_names import template_index

LINEAR = nn.Linear | Conv1D


# A mixer's attributes that count heads.
HEAD_COUNT = re.compile(r"(n|num)_(?!.*per_)\w*heads?")


def measure(model: Any, family: DerivedFamily, mtp_layers: int = 0) -> Shape:
    """Count a model's sizes. Its `family` must have found the kinds of its blocks."""
    blocks: Any = model.get_submodule(family.blocks)
    pairs = list(zip(blocks, family.kinds, strict=True))
    pairs += [pairs[template_index(model.config, len(blocks))] for _ in range(mtp_layers)]
    layers, embedding = len(pairs), model.get_input_embeddings()
    calls = [call for _, kind in pairs for call in kind.attention]
    calls = calls or _assumed_attention(model, family) * layers
    call = max(calls, key=lambda call: call.heads * call.head_dim, default=None)
    call = call or Attention(heads=1, kv_heads=1, head_dim=family.width, value_dim=family.width)
    experts = [(part, kind) for block, kind in pairs for part in fused_experts(block).values()]
    routed = sum(_count(part) for part, _ in experts)
    used = sum(
        weight.numel() * kind.experts_per_token // part.num_experts
        for part, kind in experts
        for weight in part.parameters()
        if weight.ndim == 3
    )
    dense = sum(_matrices(block) for block, _ in pairs)
    extra = sum(_count(block) for block, _ in pairs[len(blocks) :])
    # As a gated MLP of as many weights has it.
    mixing = 2 * family.width * call.head_dim * (call.heads + call.kv_heads)
    sizes = {"attention heads": call.heads, "key-value heads": call.kv_heads} if calls else {}
    for block, kind in {kind: (block, kind) for block, kind in pairs}.values():
        sizes |= _split_sizes(block, kind)
    return Shape(
        layers=len(blocks),
        mtp_layers=mtp_layers,
        hidden=family.width,
        heads=call.heads,
        kv_heads=call.kv_heads,
        head_dim=call.head_dim,
        value_dim=call.value_dim,
        mlp=max((dense + used) // layers - mixing, 0) // (3 * family.width),
        vocab=len(embedding.weight),
        tied=getattr(model.get_output_embeddings(), "weight", None) is embedding.weight,
        windows=tuple(call.window for call in calls),
        parameters=_count(model) + extra + mtp_layers * join_parameters(family.width),
        block_parameters=(_count(blocks) + extra) // layers,
        block_matrix_parameters=(dense + used) // layers,
        qk_norm=any("q_norm" in name for name, _ in blocks.named_modules()),
        split_sizes=tuple(sizes.items()),
        is_described=False,
        experts=experts[0][0].num_experts if experts else 0,
        experts_per_token=experts[0][1].experts_per_token if experts else 0,
        expert_parameters=routed // layers,
    )


def is_measurable(model: PreTrainedModel, family: DerivedFamily) -> bool:
    """Whether the model's FLOPs are known.

    They are not if it has experts outside transformers' interface, as a token passes only some.
    """
    return bool(family.kinds) and (bool(fused_experts(model)) or not has_experts(model))


def _assumed_attention(model: PreTrainedModel, family: DerivedFamily) -> list[Attention]:
    """The attention that the config implies, for a model that flame cannot trace it in."""
    heads = getattr(model.config.get_text_config(), "num_attention_heads", None)
    if not family.attention_fault or not isinstance(heads, int):
        return []
    width = family.width // heads
    return [Attention(heads=heads, kv_heads=heads, head_dim=width, value_dim=width)]


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _matrices(block: Any) -> int:
    """How many of a block's weights every token is multiplied by, a router's included."""
    return sum(
        part.weight.numel()
        for part in block.modules()
        if isinstance(part, LINEAR) or ("Router" in type(part).__name__ and hasattr(part, "weight"))
    )


def _split_sizes(block: nn.Module, kind: BlockKind) -> dict[str, int]:
    sizes = {}
    for mixer in kind.mixers:
        for name, value in vars(block.get_submodule(mixer.path)).items():
            if HEAD_COUNT.fullmatch(name) and type(value) is int:
                sizes[f"as {mixer.path}.{name}"] = value
        for name, cut in mixer.cuts.items():
            width = block.get_parameter(name).shape[cut.dimension]
            sizes[f"columns of {name}"] = math.gcd(*cut.sections(width))
    return sizes
