"""Tiny models in the files that DeepSeek, Qwen and OpenAI publish their quantized ones in."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from flame.data.tokenizers.tokenizer import load_tokenizer
from tests.models.architectures import MIXTURES
from tests.support.jobs import TINY

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
FP8 |= {"weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "mxfp4"}
MXFP4["modules_to_not_convert"] = [
    *("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")
]
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
_WIDE |= {"initializer_range": 0.03}
QWEN = TINY | _WIDE | {"model_type": "qwen3", "head_dim": 32}
DEEPSEEK = MIXTURES["deepseek_v3"] | _WIDE | {"moe_intermediate_size": 128, "n_routed_experts": 4}
DEEPSEEK |= {"num_nextn_predict_layers": 1}
# kv_a_proj_with_mqa has 192 rows here and 576 in DeepSeek-V3: its last block is half empty.
RAGGED = DEEPSEEK | {"kv_lora_rank": 128, "qk_rope_head_dim": 64, "moe_intermediate_size": 144}
GPT_OSS = MIXTURES["gpt_oss"] | {"hidden_size": 64, "intermediate_size": 96}
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _spread(scales, block, shape):
    rows, columns = (
        torch.arange(size) // step for size, step in zip(shape[-2:], block, strict=True)
    )
    return scales[..., rows[:, None], columns]


def _grid(shape, block):
    return (*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], block, strict=True)))


def fp8(weight, block=(128, 128), scale_dtype=torch.float32):
    """Values, scales that differ widely from block to block, and what the two stand for."""
    scales = weight.abs().max().float() / 448 * (1 + 7 * torch.rand(_grid(weight.shape, block)))
    if scale_dtype.itemsize == 1:
        exponents = scales.log2().ceil()
        stored, scales = (exponents + 127).to(torch.uint8).view(scale_dtype), exponents.exp2()
    else:
        stored = scales.to(scale_dtype)
        scales = stored.float()
    scales = _spread(scales, block, weight.shape)
    values = (weight / scales).to(torch.float8_e4m3fn)
    return values, stored, values.float() * scales


def fp4(shape):
    """Random values, two to a byte with the first in the low half; exponents; and their meaning."""
    codes, exponents = torch.randint(16, shape), torch.randint(119, 123, _grid(shape, (1, 32)))
    meant = _FP4[codes] * _spread(2.0 ** (exponents - 127), (1, 32), shape)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), exponents.byte(), meant


def as_fp8(name, tensor, **options):
    if re.search(r"_proj(_with_mqa)?\.weight$", name) and "eh_proj" not in name:
        values, scales, meant = fp8(tensor, **options)
        return {name: values, f"{name}_scale_inv": scales}, meant
    return {name: tensor}, tensor


def as_mxfp4(name, tensor):
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        values, exponents, meant = fp4(tensor.mT.shape)
        return {
            f"{name}_blocks": values.unflatten(-1, (-1, 16)),
            f"{name}_scales": exponents,
        }, meant.mT
    return {name: tensor}, tensor


def publish(folder, fields, settings=None, quantize=None):
    """Write a quantized model, and beside it, as `plain`, the weights that it stands for.

    Scales lie in another shard than their values, as some of DeepSeek-V3's do.
    """
    is_gpt_oss = fields["model_type"] == "gpt_oss"
    settings = settings or (MXFP4 if is_gpt_oss else FP8)
    quantize = quantize or (as_mxfp4 if is_gpt_oss else as_fp8)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields), dtype=torch.bfloat16)
    model.save_pretrained(plain := folder.with_name("plain"))
    tensors = load_file(plain / "model.safetensors")
    if fields.get("num_nextn_predict_layers"):
        last = {n: t for n, t in tensors.items() if ".layers.1." in n}
        tensors |= {n.replace(".layers.1.", ".layers.2."): t.flip(0) for n, t in last.items()}
        tensors["model.layers.2.eh_proj.weight"] = torch.randn(256, 512).bfloat16()
    shards, meant = [{}, {}], {}
    for name, tensor in tensors.items():
        parts, value = quantize(name, tensor.bfloat16() if name.endswith(".weight") else tensor)
        meant[name] = value.contiguous().clone()
        for number, (key, part) in enumerate(parts.items()):
            shards[number > 0][key] = part.contiguous().clone()
    save_file(meant, plain / "model.safetensors", metadata={"format": "pt"})
    folder.mkdir()
    files = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    for file, shard in zip(files, shards, strict=True):
        save_file(shard, folder / file, metadata={"format": "pt"})
    places = {key: file for file, shard in zip(files, shards, strict=True) for key in shard}
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    load_tokenizer("bytes").save(folder)
    return meant
