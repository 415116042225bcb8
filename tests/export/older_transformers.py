"""Run under transformers 4 and 5 alike: what each export given as an argument computes."""

import sys
from pathlib import Path

import torch
import transformers
from PIL import Image

TEXTS = ["Hello, wörld! 1234567  x\n\n\tdon't", " a leading space", "<|endoftext|><s> 中文"]


# Version 4's SDPA leaves out Gemma 2's soft cap.
OPTIONS = {"attn_implementation": "eager"}


def number_patches_in_order(embeddings):
    """Version 4.57's Idefics3 gives patches wrong positions, whoever saved the model."""

    def forward(pixel_values, patch_attention_mask):
        patches = embeddings.patch_embedding(pixel_values).flatten(2).transpose(1, 2)
        return patches + embeddings.position_embedding.weight

    embeddings.forward = forward


def outputs(folder):
    if (folder / "adapter_config.json").is_file():
        import peft

        model = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    elif (folder / "processor_config.json").is_file():
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        if transformers.__version__ < "5" and hasattr(model.model, "vision_model"):
            number_patches_in_order(model.model.vision_model.embeddings)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **OPTIONS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer(text)["input_ids"] for text in TEXTS]
    inputs = {"input_ids": (torch.arange(48) * 5 % 251)[None]}
    if (folder / "processor_config.json").is_file():
        processor = transformers.AutoProcessor.from_pretrained(folder)
        text, image = f"{processor.image_token}a cat", Image.radial_gradient("L").convert("RGB")
        inputs = processor(images=[image], text=[text], return_tensors="pt")
        ids.append(inputs["input_ids"].tolist())
    generation = transformers.GenerationConfig.from_pretrained(
        folder / "base" if (folder / "base").is_dir() else folder
    )
    with torch.no_grad():
        logits = model.eval()(**inputs).logits
    tokens = [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id]
    return {
        "logits": logits,
        "ids": ids,
        "texts": tokenizer.batch_decode(ids[: len(TEXTS)]),
        "inputs": sorted(tokenizer("a")),
        "special": [*tokens, generation.eos_token_id, len(tokenizer)],
    }


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        try:
            found = outputs(folder)
        except Exception as error:
            found = {"error": repr(error)}
        torch.save(found | {"version": transformers.__version__}, folder / "outputs.pt")
