"""Smaller models with the proportions of a given one, as changes to the fields of its config.

Fields are known by their names, since every type of model spells them its own way. Whether the
changes give a sound model shows only when it is built.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from flame.config.layout import divisors
from flame.config.settings import merge_tables
from flame.errors import UserError

Fields = dict[str, Any]

# Widths are multiples of this, as fast kernels need, and no head is narrower.
UNIT = 8
# A model without heads narrows in steps of this many columns.
_HEADLESS_STEP = 32
_WIDTH = ("hidden_size", "d_model", "n_embd")
_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_blocks")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
_OTHER_WIDTH = re.compile(
    r"intermediate_size|(hidden|embedding|latent|feed_forward)_size$|(ffn|embedding|proj)_dim$"
    r"|_rank$|^(d_model|n_embd|[nd]_inner|d_?ff|dim_ff|lru_width|mamba_d_ssm)$"
)
_HEAD_COUNT = re.compile(r"_heads?$|(^|_)n_?groups$")
# Counts of what several heads share.
_SHARED_COUNT = re.compile(r"(key|key_value|kv)_heads$|groups$")
_HEAD_SIZE = re.compile(r"head_(dim|size)$|(d|dim)_head$|^(kv_channels|rotary_dim|query_pre_attn)")
_LISTED_LAYERS = re.compile(r"(?<!no_rope_)layers$|(layer_ind\w+|layer_ids|_idxs)$")
_FIRST_LAYERS = re.compile(r"first_k_dense|num_dense_|max_window_layers|layer_start_index")
_PERIOD = re.compile(r"layer_(period|step|interval)$|sparse_step$")


@dataclass(frozen=True)
class SmallModel:
    """A smaller copy of a model."""

    width: int
    depth: int
    # The model.overrides that make it.
    overrides: dict[str, Any]


def width_and_depth(fields: Fields) -> tuple[int, int]:
    """A decoder's hidden size and its number of layers."""
    text = fields.get("text_config") or fields
    width = _first(text, _WIDTH)
    depth = _first(text, _DEPTH) or len(text.get("layers_block_type") or ())
    if not width or not depth:
        raise UserError(
            f"This {fields['model_type']} model cannot be shrunk: its config has no "
            f"{' or '.join(_DEPTH[:2] if width else _WIDTH)}. Train some sizes with flame sweep, "
            "and give their losses to flame ladder --fit."
        )
    return width, depth


def small_models(fields: Fields) -> list[SmallModel]:
    """Each narrower copy of the model that has all these fields, from the smallest."""
    width, depth = width_and_depth(fields)
    text = fields.get("text_config") or fields
    heads = _first(text, _HEADS) or max(width // _HEADLESS_STEP, 1)
    group = heads // (_first(text, ("num_key_value_heads", "num_kv_heads")) or heads)
    head_size = _first(text, ("head_dim",)) or width // heads
    models = {}
    for count, cut in _heads(heads, group, head_size):
        share = Fraction(count, heads * cut)
        layers = _kept_layers(text, depth, max(round(depth * share), min(depth, 2)))
        changes = _shallower(text, depth, layers)
        changes = merge_tables(changes, _narrower(merge_tables(text, changes), width, share, cut))
        own = width_and_depth({**text, **changes})
        models[own[0]] = SmallModel(*own, changes if text is fields else {"text_config": changes})
    return [models[own] for own in sorted(models) if 2 * UNIT <= own < width]


def _first(fields: Fields, names: tuple[str, ...]) -> int:
    return next((fields[name] for name in names if type(fields.get(name)) is int), 0)


def _heads(heads: int, group: int, size: int) -> Iterator[tuple[int, int]]:
    """Yield each number of heads, and by what factor they are narrower than the model's own.

    Heads narrow only where there would be fewer than two. `group` heads share a key.
    """
    cut = 2
    while size % (4 * cut) == 0 and size >= UNIT * cut:
        yield from ((count, cut) for count in (2, 3))
        cut *= 2
    yield from ((n, 1) for n in range(2, heads) if n < 2 * group or n % max(group, 1) == 0)


def _narrower(fields: Fields, width: int, share: Fraction, cut: int) -> dict[str, Any]:
    """The changes that leave `share` of every width, with heads that are `cut` times narrower."""
    changes: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, dict) and re.search("attn|ffn", name):
            changes |= {name: inner} if (inner := _narrower(value, width, share, cut)) else {}
        elif isinstance(value, list) and name.endswith("intermediate_size"):
            changes[name] = [_scaled(entry, width, share) for entry in value]
        elif type(value) is not int or value < 1:
            continue
        elif _OTHER_WIDTH.search(name):
            changes[name] = _scaled(value, width, share)
        elif _HEAD_SIZE.search(name):
            changes[name] = value // cut
        elif _HEAD_COUNT.search(name):
            changes[name] = max(round(value * share * cut), 1)
    counts = [name for name in changes if _HEAD_COUNT.search(name)]
    for name in filter(_SHARED_COUNT.search, counts):
        # Its partner is a count that it divides, such as linear_num_value_heads for ..._key_heads.
        larger = [n for n in counts if n != name and fields[n] % fields[name] == 0]
        if partner := max(larger, key=lambda n: n[:4] == name[:4], default=""):
            wanted = changes[partner] * fields[name] / fields[partner]
            changes[name] = min(divisors(changes[partner]), key=lambda n: abs(math.log(n / wanted)))
    return changes


def _scaled(value: int, width: int, share: Fraction) -> int:
    """A share of a size. A multiple of the hidden size stays that multiple."""
    if value != width and value % width == 0:
        return value // width * _scaled(width, width, share)
    if value == width and (value * share).denominator == 1 and value * share % 4 == 0:
        return int(value * share)  # The heads may have to divide it.
    return max(round(value * share / UNIT), 1) * UNIT


def _is_listed(name: str, value: Any) -> bool:
    return isinstance(value, list) and bool(_LISTED_LAYERS.search(name))


def _is_by_layer(name: str, value: Any, depth: int) -> bool:
    is_named = re.search("layer|pattern|types|list|intermediate", name) and "mtp" not in name
    return isinstance(value, list) and len(value) == depth and bool(is_named)


def _kept_layers(fields: Fields, depth: int, wanted: int) -> list[int]:
    """About `wanted` of the model's layers, with each kind in its share and at least once."""
    traits: list[list[Any]] = [[] for _ in range(depth)]
    for name, value in {**fields, **(fields.get("attn") or {})}.items():  # As fla's hybrids have.
        for layer, own in enumerate(traits):
            if _is_listed(name, value):
                own.append(layer in value)
            elif _is_by_layer(name, value, depth):
                own.append(repr(value[layer]))
            elif type(value) is int and _FIRST_LAYERS.search(name) and "window" not in name:
                own.append(layer < value)
        if type(value) is int and _PERIOD.search(name) and "no_rope" not in name:
            wanted = min(depth, max(wanted, value))
    kinds: dict[tuple[Any, ...], list[int]] = {}
    for layer, own in enumerate(traits):
        kinds.setdefault(tuple(own), []).append(layer)
    kept = []
    for layers in kinds.values():
        count = max(round(wanted * len(layers) / depth), 1)
        kept += [layers[(n + 1) * len(layers) // count - 1] for n in range(count)]
    return sorted(kept)


def _shallower(fields: Fields, depth: int, kept: list[int]) -> dict[str, Any]:
    """The changes that leave only the layers `kept`."""
    changes: dict[str, Any] = {}
    for name, value in fields.items():
        if name in _DEPTH and value == depth:
            changes[name] = len(kept)
        elif name == "attn" and value:
            changes[name] = _shallower(value, depth, kept)
        elif _is_listed(name, value):
            changes[name] = [place for place, layer in enumerate(kept) if layer in value]
        elif _is_by_layer(name, value, depth):
            changes[name] = [value[layer] for layer in kept]
        elif type(value) is int and _FIRST_LAYERS.search(name):
            changes[name] = sum(layer < value for layer in kept)
        elif type(value) is int and name.endswith("layer_end_index") and value >= 0:
            changes[name] = sum(layer <= value for layer in kept) - 1
        elif name == "num_kv_shared_layers" and value:
            changes[name] = 0 if len(kept) < 4 else value * len(kept) // depth
    return changes
