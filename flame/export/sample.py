"""Text from an exported model, through plain transformers: proof that the export loads."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoTokenizer

from flame.models.build import auto_class


def sample_text(folder: Path, prompt: str, new_tokens: int = 200, seed: int = 0) -> str:
    """The prompt and its continuation, with no control character that could upset a terminal."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    config = AutoConfig.from_pretrained(folder)
    model = auto_class(config.model_type).from_pretrained(folder, dtype=torch.float32)
    config = config.get_text_config()
    ids = tokenizer(prompt, add_special_tokens=False).input_ids or [tokenizer.eos_token_id]
    room = getattr(config, "max_position_embeddings", None) or len(ids) + new_tokens
    new_tokens = max(1, min(new_tokens, room - len(ids)))
    inputs = torch.tensor([ids])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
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
