"""The config.json and generation_config.json of an export.

The config says what the exported tensors are, and transformers 4.57 and 5 read it as one model.
"""

import copy
import json
import logging
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel

from flame.export.assets import STOP, save_generation_settings
from flame.families.model_config import decoded
from flame.models.assets import GENERATION_CONFIG
from flame.models.build import build_on_meta
from flame.models.vocabulary import as_ids
from flame.models.weights.pretrained import read_json
from flame.models.weights.quantized import QUANTIZATION_FIELDS
from flame.models.weights.untrained import predicts_ahead
from flame.run_folder import CONFIG

logger = logging.getLogger(__name__)
# Each library and each publisher has its own name for the multi-token prediction layers.
_PREDICTION_FIELD = re.compile(r"use_mtp|(?=.*(mtp|nextn)).*(layers|modules|layer_types)")
# transformers 4 has these beside rope_scaling, and not in it.
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
_NEOX = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_MODERNBERT = {"rope_theta": "global_rope_theta", "rope_local_base_freq": "local_rope_theta"}
_OWN_NAMES = {"gpt_neox": _NEOX, "gpt_neox_japanese": _NEOX, "modernbert-decoder": _MODERNBERT}


def write_generation_config(
    folder: Path, config: PretrainedConfig, stops: Any, assets: Path | None
) -> None:
    """Write generation_config.json, so that the model stops at `stops` and where its base did."""
    own = json.loads(GenerationConfig.from_model_config(config).to_json_string())
    base = read_json(str(assets), GENERATION_CONFIG) if assets else None
    # With this mark, transformers may take the file for a mere copy of the model's config.
    settings = own if base is None else {**own, **base, "_from_model_config": False}
    ids = list(dict.fromkeys(as_ids((base or {}).get(STOP)) + as_ids(stops)))
    settings[STOP] = ids[0] if len(ids) == 1 else ids or own.get(STOP)
    save_generation_settings(folder, settings | {"bos_token_id": own.get("bos_token_id")})


def save_portable_config(folder: Path, config: PretrainedConfig) -> None:
    """Write config.json with the fields of both transformers 4 and 5.

    Version 4 keeps any field that it does not know, and takes its own default for a missing one.
    It would read a config with only `rope_parameters` as theta 10,000, with no scaling.
    """
    config.save_pretrained(folder)
    fields = decoded(json.loads((folder / CONFIG).read_bytes()))
    text = json.dumps(_for_both(fields, config), indent=2, sort_keys=True)
    (folder / CONFIG).write_text(f"{text}\n", encoding="utf-8")


def _for_both(fields: dict[str, Any], config: PretrainedConfig) -> dict[str, Any]:
    parts = {n: part for n, part in vars(config).items() if isinstance(part, PretrainedConfig)}
    fields |= {name: _for_both(fields[name], parts[name]) for name in parts if name in fields}
    # A renamed field answers to its old name too.
    fields |= {old: fields[new] for old, new in config.attribute_map.items() if new in fields}
    if "vocab_size" in fields:
        fields.setdefault("tie_word_embeddings", False)
    if not (rope := fields.get("rope_parameters")):
        return fields
    names = _OWN_NAMES.get(config.model_type, {})
    both = fields | {names.get(name, name): v for name, v in _older_rope(rope, fields).items()}
    if (read := _rope_as_read(both, config)) and read == _rope_as_read(fields, config):
        return both
    logger.warning("This model's RoPE has no form for transformers 4. Load it with 5 or later.")
    return fields


def _older_rope(rope: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """`rope_parameters` as the fields that transformers 4 has for them."""
    older = {}
    if "rope_theta" not in rope:  # One entry for each type of layer.
        local = rope.get("sliding_attention") or {}
        rope = rope.get("full_attention") or local
        older = {"rope_local_base_freq": local["rope_theta"]} if local else {}
    older |= {name: rope[name] for name in _BESIDE_SCALING if name in rope}
    scaling = {name: value for name, value in rope.items() if name not in _BESIDE_SCALING}
    if fields.get("model_type") == "phi3" and "long_factor" in rope:  # It takes just these three.
        scaling = {name: rope[name] for name in ("short_factor", "long_factor")}
        scaling["type"] = "longrope"
    return older | {"rope_scaling": None if scaling == {"rope_type": "default"} else scaling}


def _rope_as_read(fields: dict[str, Any], config: PretrainedConfig) -> dict[str, Any] | None:
    """The RoPE that version 5 makes of these fields. It reads the older ones too."""
    try:
        with warnings.catch_warnings(action="error", category=FutureWarning):
            rope: Any = type(config).from_dict(copy.deepcopy(fields)).rope_parameters
    except Exception:  # Config classes validate with many exception types.
        return None
    return {name: value for name, value in rope.items() if name != "type"}


def true_config(
    config: PretrainedConfig, model: PreTrainedModel, untrained: Collection[str], trusted: bool
) -> PretrainedConfig:
    """Copy `config`, without quantization or multi-token prediction layers that the export lacks.

    A server would read the weights as quantized, and llama.cpp's converter look for those layers.
    """
    config = copy.deepcopy(config)
    for fields in _tables(vars(config)):
        for name in QUANTIZATION_FIELDS:
            fields.pop(name, None)
    if any(predicts_ahead(name, config) for name in untrained):
        return config
    without = copy.deepcopy(config)
    declared = [
        (fields, name)
        for fields in _tables(vars(without))
        for name, value in fields.items()
        if isinstance(name, str) and _PREDICTION_FIELD.fullmatch(name) and value
    ]
    for fields, name in declared:
        fields[name] = type(fields[name])()
    if not declared:
        return config
    # A custom model may build such layers, which flame has then trained.
    is_same = build_on_meta(without, trusted).state_dict().keys() == model.state_dict().keys()
    return without if is_same else config


def _tables(fields: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
    """A config's own fields, and those of each config or table within it."""
    yield fields
    for value in list(fields.values()):
        if isinstance(value, PretrainedConfig | dict):
            yield from _tables(value if isinstance(value, dict) else vars(value))
