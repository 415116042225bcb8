"""Loading any export again (stock, fla's, custom or a LoRA adapter), and sampling text from one."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from flame.config.model import ModelConfig
from flame.errors import UserError
from flame.export.adapter import ADAPTER_CONFIG, BASE
from flame.families import fla
from flame.families.model_config import read_model_fields
from flame.models.build import auto_class, build_on_meta, hf_config
from flame.models.libraries import without_idle_fla
from flame.models.weights.pretrained import open_pretrained, read_json
from flame.models.weights.quantized import quantization
from flame.seeds import seeded


def load_exported(folder: Path, trust_remote_code: bool = False, **options: Any) -> PreTrainedModel:
    """The model in an export, with any adapter merged. `options` go to from_pretrained."""
    source, adapter = str(folder), folder / ADAPTER_CONFIG
    if adapter.is_file():
        source = json.loads(adapter.read_bytes())["base_model_name_or_path"]
        # The folder may have moved since it was written.
        source = str(folder / BASE) if (folder / BASE / "config.json").is_file() else source
    try:
        stored = read_json(source, "config.json") or {}
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read the model {source}: {error} Put it back, or export again with "
            "--lora merged."
        ) from None
    # Saved under this type, the weights have fla's names.
    is_flas = stored.get("model_type") == fla.MODEL_TYPE
    # Trust is never read from the folder's job.toml, which may have come with a download.
    section = ModelConfig(
        config=source, trust_remote_code=trust_remote_code, library="fla" if is_flas else "auto"
    )
    try:
        config = hf_config(read_model_fields(section), section)
    except UserError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise UserError(
            f"The model in {source} has code of its own. Add --trust_remote_code to run it."
        ) from None
    path: str | None = source
    load = auto_class(config.model_type).from_pretrained
    if quantization(source, stored):
        # On a GPU transformers would leave it quantized, and no adapter could be merged in.
        blank = build_on_meta(config, trust_remote_code)
        weights = dict(open_pretrained(source, blank, trust_remote_code))
        load, path, config = type(blank).from_pretrained, None, blank.config
        options = {"state_dict": weights, "dtype": torch.float32} | options
    with without_idle_fla():
        model = load(path, config=config, trust_remote_code=trust_remote_code, **options)
    if not adapter.is_file():
        return model
    import peft

    return peft.PeftModel.from_pretrained(model, str(folder)).merge_and_unload()


def sample_text(folder: Path, prompt: str, new_tokens: int = 200, seed: int = 0) -> str:
    """A prompt and its continuation by plain transformers, which proves that the export loads.

    Control characters, which could upset a terminal, are replaced.
    """
    tokenizer = AutoTokenizer.from_pretrained(folder)
    config = AutoConfig.from_pretrained(folder)
    model = auto_class(config.model_type).from_pretrained(folder, dtype=torch.float32)
    config = config.get_text_config()
    ids = tokenizer(prompt, add_special_tokens=False).input_ids or [tokenizer.eos_token_id]
    room = getattr(config, "max_position_embeddings", None) or len(ids) + new_tokens
    new_tokens = max(1, min(new_tokens, room - len(ids)))
    inputs = torch.tensor([ids])
    with seeded(seed):
        output = model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            do_sample=True,
            temperature=0.7,
            top_k=40,
            min_new_tokens=new_tokens,
            max_new_tokens=new_tokens,
            use_cache=True,
            pad_token_id=tokenizer.eos_token_id,
            # A model's vocabulary may be padded past the tokenizer's.
            suppress_tokens=list(range(len(tokenizer), config.vocab_size)) or None,
        )
    text = tokenizer.decode(output[0], skip_special_tokens=True)
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)
