"""An exported tokenizer that gives the trained ids, whichever transformers loads it."""

import json
from pathlib import Path
from typing import Any

PINNING_MODULE = "tokenization_exported"
# It takes tokenizer.json as it is. A family's class rebuilds parts of it, in each version its way.
GENERIC_CLASS = "PreTrainedTokenizerFast"
_PIPELINE = ("normalizer", "pre_tokenizer", "model", "post_processor", "added_tokens")


def make_tokenizer_portable(folder: Path) -> None:
    """Call on a folder that holds both a model's config.json and its saved tokenizer.

    Beside a qwen2 config, for one, AutoTokenizer puts any vocabulary into Qwen2's tokenizer, which
    splits text in its own way and so gives other ids. It leaves a tokenizer with an auto_map
    alone. The module that the map names is loaded only with trust_remote_code.
    """
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes()) if path.is_file() else {}
    if "auto_map" in settings or not settings.get("tokenizer_class"):
        return
    if (folder / "tokenizer.json").is_file():
        settings = _generic(settings, folder)
        _write(path, settings)
    if _is_swapped(folder, declared := settings["tokenizer_class"]):
        code = f"from transformers import {declared}\n\n\nclass ExportedTokenizer({declared}):\n"
        (folder / f"{PINNING_MODULE}.py").write_text(f"{code}    pass\n")
        pin = {"AutoTokenizer": [None, f"{PINNING_MODULE}.ExportedTokenizer"]}
        _write(path, settings | {"auto_map": pin})


def _generic(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """In the spellings of transformers 4, which version 5 reads too."""
    import transformers

    family = getattr(transformers, settings["tokenizer_class"], None)
    inputs = getattr(family, "model_input_names", ["input_ids", "attention_mask"])
    settings = {"model_input_names": inputs} | settings | {"tokenizer_class": GENERIC_CLASS}
    settings.setdefault("padding_side", getattr(family, "padding_side", "right"))
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := settings.pop("model_specific_special_tokens", None):
        settings["extra_special_tokens"] = named
    # Version 4 sets the pre-tokenizer's to this, which is false if it is missing.
    split = json.loads((folder / "tokenizer.json").read_bytes())["pre_tokenizer"] or {}
    settings["add_prefix_space"] = split.get("add_prefix_space", settings.get("add_prefix_space"))
    return settings


def _is_swapped(folder: Path, declared: str) -> bool:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # The other class may not take this kind of vocabulary at all.
        return True
    if type(loaded).__name__ in (declared, "TokenizersBackend"):
        return False
    if declared != GENERIC_CLASS or not hasattr(loaded, "backend_tokenizer"):
        return True
    own = json.loads((folder / "tokenizer.json").read_bytes())
    rebuilt = json.loads(loaded.backend_tokenizer.to_str())
    return any(own[part] != rebuilt[part] for part in _PIPELINE)


def _write(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
