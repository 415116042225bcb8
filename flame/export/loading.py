"""Loading any export again: a stock model, fla's, a custom one or a LoRA adapter."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedModel

from flame.config.schema import ModelConfig
from flame.export.adapter import ADAPTER_CONFIG, BASE
from flame.export.source import RunSettings
from flame.families.model_config import read_model_fields
from flame.models.build import hf_config
from flame.models.libraries import without_idle_fla


def load_exported(folder: Path, trust_remote_code: bool = False, **options: Any) -> PreTrainedModel:
    """An adapter comes merged into its model. `options`, such as dtype, are from_pretrained's."""
    settings = RunSettings.read(folder)
    trusted = trust_remote_code or settings.trust_remote_code
    source, adapter = str(folder), folder / ADAPTER_CONFIG
    if adapter.is_file():
        source = json.loads(adapter.read_bytes())["base_model_name_or_path"]
        # The folder may have moved since it was written.
        source = str(folder / BASE) if (folder / BASE / "config.json").is_file() else source
    section = ModelConfig(config=source, trust_remote_code=trusted, library=settings.library)
    config = hf_config(read_model_fields(section), section)
    with without_idle_fla():
        load: Any = AutoModelForCausalLM.from_pretrained
        model = load(source, config=config, trust_remote_code=trusted, **options)
    if not adapter.is_file():
        return model
    import peft

    return peft.PeftModel.from_pretrained(model, str(folder)).merge_and_unload()
