"""A config.json that transformers 4.57 and 5 read as the same model.

Version 4 keeps any field that it does not know, and takes its own default for one that is missing.
It would read a config with only `rope_parameters` as theta 10,000, with no scaling.
"""

import copy
import json
import logging
import warnings
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig

from flame.families.model_config import decoded
from flame.run_folder import CONFIG

logger = logging.getLogger(__name__)

# Version 4 has these beside rope_scaling, and not in it.
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
_NEOX = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_MODERNBERT = {"rope_theta": "global_rope_theta", "rope_local_base_freq": "local_rope_theta"}
_OWN_NAMES = {"gpt_neox": _NEOX, "gpt_neox_japanese": _NEOX, "modernbert-decoder": _MODERNBERT}


def save_portable_config(folder: Path, config: PretrainedConfig) -> None:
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
    """Version 5 reads the older fields too, each architecture in its own way."""
    try:
        with warnings.catch_warnings(action="error", category=FutureWarning):
            rope: Any = type(config).from_dict(copy.deepcopy(fields)).rope_parameters
    except Exception:  # Config classes validate with many exception types.
        return None
    return {name: value for name, value in rope.items() if name != "type"}
