"""Keeping AutoTokenizer from swapping an exported tokenizer for the model family's own."""

import json
from pathlib import Path

PINNING_MODULE = "tokenization_exported"
_GENERIC_CLASSES = ("TokenizersBackend", "PreTrainedTokenizer")


def pin_tokenizer_class(folder: Path) -> None:
    """Call on a folder that holds both a model's config.json and its saved tokenizer.

    Beside a qwen2 config, for one, AutoTokenizer puts any vocabulary into Qwen2's tokenizer, which
    splits text in its own way and so gives other ids. It leaves a tokenizer with an auto_map
    alone. The module that the map names is loaded only with trust_remote_code.
    """
    from transformers import AutoTokenizer

    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
    if "auto_map" in settings or not (declared := settings.get("tokenizer_class")):
        return
    try:
        loaded = type(AutoTokenizer.from_pretrained(folder, trust_remote_code=False)).__name__
    except Exception:  # The other class may not take this kind of vocabulary at all.
        loaded = ""
    if loaded.removesuffix("Fast") in (declared.removesuffix("Fast"), *_GENERIC_CLASSES):
        return
    (folder / f"{PINNING_MODULE}.py").write_text(
        f"from transformers import {declared}\n\n\nclass ExportedTokenizer({declared}):\n    pass\n"
    )
    settings["auto_map"] = {"AutoTokenizer": [None, f"{PINNING_MODULE}.ExportedTokenizer"]}
    path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
