"""How publishers store the layers for multi-token prediction, to load and to export them.

No model class has these tensors, so nothing can be probed: each type's names are listed here, as
transformers' `MtpModel` and the serving tools read them.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from flame.checkpoint.matching import MTP_LAYERS, some
from flame.errors import UserError
from flame.models.weights.pretrained import PretrainedWeights, Readers, converted
from flame.models.weights.quantized import Found

_OWN_NAME = re.compile(rf"({MTP_LAYERS}\.\d+\.(?:join\.)?(\w+))\.(.*)")
# DeepSeek's layers are numbered on from the last block, and only this tensor tells them from one.
_NUMBERED_ON = re.compile(r"(.*layers\.(\d+)\.)eh_proj\.weight")
_KIND_FIELDS = ("layer_types", "mlp_layer_types")


@dataclass(frozen=True)
class Naming:
    """The published path of each part of layer k, which is layer n if the blocks are counted too.

    Without a path for `norm`, the model's final norm ends the layer.
    """

    parts: dict[str, str]
    most_layers: int | None = 1
    # Where copies of the model's embedding and head are stored, which some servers load.
    copies: tuple[str, ...] = ()
    # The config's fields that count the layers, beside those that every type gets.
    counts: tuple[str, ...] = ()


DEEPSEEK = Naming(
    {part: f"model.layers.{{n}}.{part}" for part in ("enorm", "hnorm", "eh_proj")}
    | {"block": "model.layers.{n}", "norm": "model.layers.{n}.shared_head.norm"},
    most_layers=None,
    copies=("model.layers.{n}.embed_tokens.weight", "model.layers.{n}.shared_head.head.weight"),
)
QWEN = Naming(
    {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden", "eh_proj": "mtp.fc"}
    | {"block": "mtp.layers.0", "norm": "mtp.norm"},
    counts=("mtp_num_hidden_layers",),
)
ERNIE = Naming(
    {"enorm": "model.mtp_emb_norm.0", "hnorm": "model.mtp_hidden_norm.0"}
    | {"eh_proj": "model.mtp_linear_proj.0", "block": "model.mtp_block.0"}
)
NAMINGS = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite"), DEEPSEEK),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "mellum"), QWEN),
    "ernie4_5_moe": ERNIE,
}


def naming_of(config: Any) -> Naming | None:
    return NAMINGS.get(config.get_text_config().model_type)


def template_index(config: Any, blocks: int) -> int:
    """Which of the model's blocks is of the kind that its type's extra layers have."""
    text, naming = config.get_text_config(), naming_of(config)
    if naming is None:
        return blocks - 1
    if naming is ERNIE:
        return 0
    found = list(range(getattr(text, "first_k_dense_replace", 0), blocks))
    for name in _KIND_FIELDS:
        if kinds := getattr(text, name, None):
            wanted = getattr(text, f"mtp_{name}", None) or set(kinds) - {"linear_attention"}
            found = [index for index in found if kinds[index] in wanted]
    if not found:
        raise UserError(
            f"mtp.layers needs a block of the kind that {text.model_type}'s prediction layers "
            "have, and this model has none. Add one with model.overrides: see "
            "first_k_dense_replace, layer_types and mtp_layer_types."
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
    naming, left = naming_of(model.config), prediction_tensors(weights.unused)
    numbers = sorted(int(match[2]) for name in left if (match := _NUMBERED_ON.fullmatch(name)))
    layers = (numbers or [0]) if naming and left else []
    found: Found = {}
    for k, n in enumerate(layers):
        assert naming is not None
        left -= {name.format(n=n) for name in naming.copies}
        # The block comes last, as DeepSeek's other parts lie within its path.
        for part, path in sorted(naming.parts.items(), key=lambda entry: entry[0] == "block"):
            prefix = f"{path.format(n=n)}."
            own = {name.removeprefix(prefix): name for name in left if name.startswith(prefix)}
            left -= set(own.values())
            # In the template's place, they get its conversions, such as the fusing of experts.
            moved = {f"{template}.{leaf}": weights.stored[name] for leaf, name in own.items()}
            home = f"{MTP_LAYERS}.{k}.{'join.' * (part not in ('block', 'norm'))}{part}"
            for name, entry in converted(moved, model).items():
                found[home + name.removeprefix(template)] = entry
    given = {name: shape for name, shape in shapes.items() if layer_of(name) < len(layers)}
    wanted = set(map(layer_of, shapes))
    found = {name: entry for name, entry in found.items() if layer_of(name) in wanted}
    misfits = [n for n in given | found if n not in found or found[n][0] != given.get(n)]
    if left or misfits:
        raise UserError(
            f"{source} has layers for multi-token prediction that flame cannot train: they differ "
            f"from its own in {some(sorted([*left, *misfits]))}. Unset mtp.layers, and the export "
            "keeps them as they are."
        )
    return {name: read for name, (_, read) in found.items()}, len(layers)


def layer_of(name: str) -> int:
    """The index of the extra layer that has the tensor of this name."""
    return int(name.split(".")[1])


def split_name(name: str) -> tuple[str, str, str]:
    """Cut a tensor's name into the path of its part, that part's key in a Naming, and the rest."""
    return _OWN_NAME.findall(name)[0]


def export_notice(config: Any, names: Collection[str]) -> str:
    """A sentence on what the export does with the extra layers that have these tensors."""
    kept, kind = exported_layers(config, names), config.get_text_config().model_type
    start = "The layers for multi-token prediction"
    if not kept:
        return f"{start} only help training: the export leaves them out, as a {kind} has none."
    if kept <= max(map(layer_of, names)):
        return f"{start} train, but the export has only the first, as {kind} has no place for more."
    return f"{start} go into the export."


def exported_layers(config: Any, names: Collection[str]) -> int:
    """How many of the extra layers with these tensors have a place in the type's export."""
    naming, trained = naming_of(config), len(set(map(layer_of, names)))
    return min(trained, naming.most_layers or trained) if naming else 0


def published_keys(config: Any, keys: Mapping[str, str], ends: Collection[str]) -> dict[str, str]:
    """The checkpoint's key for each tensor that an export has for the extra layers, by its name.

    `keys` are those layers' by flame's names, and `ends` those of the embedding and the head.
    """
    published, naming = {}, naming_of(config)
    for name, key in keys.items():
        if naming and layer_of(name) < exported_layers(config, keys):
            n = config.get_text_config().num_hidden_layers + layer_of(name)
            _, part, leaf = split_name(name)
            published[f"{naming.parts[part].format(n=n)}.{leaf}"] = key
            published |= dict(zip((c.format(n=n) for c in naming.copies), ends, strict=False))
    return published


def declare_layers(exported: Any, config: Any, layers: int) -> None:
    """Have the `exported` copy of a config say how many extra layers it has, and of which kind."""
    text, naming = exported.get_text_config(), naming_of(config)
    assert naming is not None
    template = template_index(config, text.num_hidden_layers)
    for name in ("num_mtp_layers", "num_nextn_predict_layers", *naming.counts):
        setattr(text, name, layers)
    for name in _KIND_FIELDS:
        if kinds := getattr(text, name, None):
            setattr(text, f"mtp_{name}", [kinds[template]] * layers)
