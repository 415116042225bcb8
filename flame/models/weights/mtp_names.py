"""How publishers store the layers for multi-token prediction, to load and to export them.

No model class has these tensors, so nothing can be probed: each type's names are listed here, as
transformers' `MtpModel` and the serving tools read them.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from flame.checkpoint.matching import MTP_LAYERS, some
from flame.errors import UserError
from flame.models.weights.pretrained import PretrainedWeights, Readers, converted
from flame.models.weights.quantized import Found

_OWN_NAME = re.compile(rf"{MTP_LAYERS}\.(\d+)\.((?:join\.)?\w+)\.(.*)")
# DeepSeek's layers are numbered on from the last block, and only this tensor tells them from one.
_NUMBERED_ON = re.compile(r"(.*layers\.(\d+)\.)eh_proj\.weight")
_KIND_FIELDS = ("layer_types", "mlp_layer_types")

# The published path of each part of a layer, whose number is n if the blocks are counted too. The
# block comes last, as other parts may lie within its path.
DEEPSEEK = {
    **{f"join.{part}": f"model.layers.{{n}}.{part}" for part in ("enorm", "hnorm", "eh_proj")},
    "norm": "model.layers.{n}.shared_head.norm",
    "block": "model.layers.{n}",
}
# DeepSeek's layers also store the model's embedding and head, and some servers load these copies.
_COPIES = ("model.layers.{n}.embed_tokens.weight", "model.layers.{n}.shared_head.head.weight")
QWEN = {
    "join.enorm": "mtp.pre_fc_norm_embedding",
    "join.hnorm": "mtp.pre_fc_norm_hidden",
    "join.eh_proj": "mtp.fc",
    "norm": "mtp.norm",
    "block": "mtp.layers.0",
}
# The model's final norm ends this layer.
ERNIE = {
    "join.enorm": "model.mtp_emb_norm.0",
    "join.hnorm": "model.mtp_hidden_norm.0",
    "join.eh_proj": "model.mtp_linear_proj.0",
    "block": "model.mtp_block.0",
}
NAMINGS = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite"), DEEPSEEK),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "mellum"), QWEN),
    "ernie4_5_moe": ERNIE,
}


def naming_of(config: Any) -> dict[str, str]:
    return NAMINGS.get(config.get_text_config().model_type, {})


def split_name(name: str) -> tuple[int, str, str]:
    """Cut the name of an extra layer's tensor into that layer's index, its part, and the rest."""
    layer, part, leaf = _OWN_NAME.findall(name)[0]
    return int(layer), part, leaf


def template_index(config: Any, blocks: int) -> int:
    """Which of the model's blocks is of the kind that its type's extra layers have."""
    text, naming = config.get_text_config(), naming_of(config)
    if not naming:
        return blocks - 1
    if naming is ERNIE:
        return 0
    found = list(range(getattr(text, "first_k_dense_replace", 0), blocks))
    for name in _KIND_FIELDS:
        if kinds := getattr(text, name, None):
            wanted = getattr(text, f"mtp_{name}", None) or set(kinds) - {"linear_attention"}
            found = [index for index in found if kinds[index] in wanted]
    fields = "first_k_dense_replace"
    if text.model_type == "qwen3_next":
        # transformers builds the layer as block 0, so it has experts only if that has.
        fields, step = "mlp_only_layers, decoder_sparse_step", text.decoder_sparse_step
        is_dense = [n in text.mlp_only_layers or (n + 1) % step > 0 for n in range(blocks)]
        found = [index for index in found if is_dense[index] == is_dense[0]]
    if not found:
        raise UserError(
            f"mtp.layers needs a block of the kind that {text.model_type}'s prediction layers "
            "have, and this model has none. Add one with model.overrides: see "
            f"{fields}, layer_types and mtp_layer_types."
        )
    return found[-1]


def prediction_tensors(names: Collection[str]) -> set[str]:
    """The published names, among a base model's unused ones, that belong to such layers."""
    layers = tuple(found[1] for name in names if (found := _NUMBERED_ON.fullmatch(name)))
    return {name for name in names if name.startswith(layers) or re.search("mtp|nextn", name)}


def published_layers(
    source: str, weights: PretrainedWeights, model: Any, template: str, shapes: Mapping[str, Any]
) -> tuple[Readers, int]:
    """Readers of the tensors in `shapes` that `source` has, and how many layers it has in all.

    `shapes` are the extra layers' by flame's names, and `template` is the path of their like block.
    """
    left = prediction_tensors(weights.unused)
    numbers = sorted(int(match[2]) for name in left if (match := _NUMBERED_ON.fullmatch(name)))
    numbers = numbers or [0] * bool(left)
    found: Found = {}
    for k, n in enumerate(numbers):
        left -= {name.format(n=n) for name in _COPIES}
        for part, path in naming_of(model.config).items():
            prefix = f"{path.format(n=n)}."
            own = {name for name in left if name.startswith(prefix)}
            left -= own
            # In the template's place, they get its conversions, such as the fusing of experts.
            moved = {f"{template}.{name[len(prefix) :]}": weights.stored[name] for name in own}
            for name, entry in converted(moved, model).items():
                found[f"{MTP_LAYERS}.{k}.{part}{name.removeprefix(template)}"] = entry
    shared = {layer for layer, *_ in map(split_name, shapes) if layer < len(numbers)}
    names = [name for name in {*shapes, *found} if split_name(name)[0] in shared]
    if misfits := [*left, *(n for n in names if n not in found or found[n][0] != shapes.get(n))]:
        raise UserError(
            f"{source} has layers for multi-token prediction that flame cannot train: they differ "
            f"from its own in {some(sorted(misfits))}. Unset mtp.layers, and the export keeps them "
            "as they are."
        )
    return {name: found[name][1] for name in sorted(names)}, len(numbers)


def exported_layers(config: Any, layers: int) -> int:
    """How many of so many extra layers have a place in the type's export."""
    naming = naming_of(config)
    return layers if naming is DEEPSEEK else min(layers, 1 if naming else 0)


def export_notice(config: Any, layers: int) -> str:
    """A sentence on what the export does with so many extra layers."""
    kept, kind = exported_layers(config, layers), config.get_text_config().model_type
    start = "The layers for multi-token prediction"
    if not kept:
        return f"{start} only help training: the export leaves them out, as a {kind} has none."
    if kept < layers:
        return f"{start} train, but the export has only the first, as {kind} has no place for more."
    return f"{start} go into the export, if a step has trained them."


def declare_layers(exported: Any, config: Any, layers: int) -> None:
    """Have the `exported` copy of a config say how many extra layers it has, and of which kind."""
    text = exported.get_text_config()
    template = template_index(config, text.num_hidden_layers)
    text.num_mtp_layers = text.num_nextn_predict_layers = layers
    if naming_of(config) is QWEN:
        text.mtp_num_hidden_layers = layers
    for name in _KIND_FIELDS:
        if kinds := getattr(text, name, None):
            setattr(text, f"mtp_{name}", [kinds[template]] * layers)


def published_keys(config: Any, keys: Mapping[str, str], ends: Collection[str]) -> dict[str, str]:
    """The checkpoint's key for each tensor that an export has for the extra layers, by its name.

    `keys` are those layers' by flame's names, and `ends` those of the embedding and the head.
    """
    published, naming, blocks = {}, naming_of(config), config.get_text_config().num_hidden_layers
    copies = dict(zip(_COPIES, ends, strict=True)) if naming is DEEPSEEK else {}
    for name, key in keys.items():
        layer, part, leaf = split_name(name)
        for path, its_key in (copies | {f"{naming[part]}.{leaf}": key}).items():
            published[path.format(n=blocks + layer)] = its_key
    return published
