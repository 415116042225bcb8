"""Quantized weights, against transformers' own load and against the formats' definitions."""

import json
import re
from functools import partial

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from flame.checkpoint.reading import StoredTensors
from flame.errors import UserError
from flame.export.from_hf import import_model
from flame.export.loading import load_exported
from flame.export.run import export_run
from flame.models.build import build_on_meta
from flame.models.weights.pretrained import open_available, open_pretrained
from tests.export.support import tensors_on_disk
from tests.models.shrink import tiny_fields
from tests.support.jobs import assert_same_curve, read_metrics, run_tiny, tiny_job
from tests.support.marks import exhaustive
from tests.support.quantized import (
    DEEPSEEK,
    FP8,
    GPT_OSS,
    QWEN,
    RAGGED,
    as_fp8,
    as_mxfp4,
    fp4,
    fp8,
    publish,
)
from tests.support.reference import documents_of_steps, stock_loss

IDS = torch.arange(12)[None]


def opened(folder):
    return open_pretrained(str(folder), build_on_meta(AutoConfig.from_pretrained(folder)))


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder.with_name("plain"), dtype=torch.float32)


def dequantized_by_transformers(folder, adapter=None):
    method = AutoConfig.from_pretrained(folder).quantization_config["quant_method"]
    settings = (Mxfp4Config if method == "mxfp4" else FineGrainedFP8Config)(dequantize=True)
    loader = AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM
    return loader.from_pretrained(
        adapter or folder, dtype=torch.float32, quantization_config=settings
    )


def assert_holds(weights, model):
    assert weights.keys() == model.state_dict().keys()
    for name, tensor in model.state_dict().items():
        assert weights[name].to(tensor.dtype).equal(tensor), name


def tuning(folder, **settings):
    source = {"model__pretrained": folder / "base", "model__config": None}
    sizes = {"training__steps": 2, "training__global_batch_size": 2, "training__batch_size": 1}
    return tiny_job(folder, **source | sizes | settings)


def by_matrix(name, tensor):
    """As in Ministral 3: one scale for a matrix, and one for its input."""
    parts, meant = as_fp8(name, tensor, block=tensor.shape)
    if len(parts) > 1:
        parts[f"{name}_scale_inv"] = parts[f"{name}_scale_inv"].squeeze()
        parts[name.replace(".weight", ".activation_scale")] = torch.tensor(0.1)
    return parts, meant


def but_for_attention(name, tensor):
    return ({name: tensor}, tensor) if "self_attn" in name else as_fp8(name, tensor)


UE8M0 = FP8 | {"scale_fmt": "ue8m0"}
LAYOUTS = {
    "partial blocks": (RAGGED, FP8, as_fp8),
    "bfloat16 scales": (QWEN, FP8, partial(as_fp8, scale_dtype=torch.bfloat16)),
    "exponents": (QWEN, UE8M0, partial(as_fp8, scale_dtype=torch.float8_e8m0fnu)),
    "mxfp8": (
        QWEN,
        UE8M0 | {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        partial(as_fp8, block=(1, 32), scale_dtype=torch.uint8),
    ),
    "by matrix": (
        QWEN,
        FP8 | {"weight_block_size": None, "activation_scheme": "static"},
        by_matrix,
    ),
    "unconverted": (QWEN, FP8 | {"modules_to_not_convert": ["self_attn"]}, but_for_attention),
    "mxfp4": (GPT_OSS, None, as_mxfp4),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_value_is_multiplied_by_its_own_blocks_scale(tmp_path, layout):
    meant = publish(base := tmp_path / "base", *LAYOUTS[layout])
    weights = opened(base)
    assert_holds(weights, plain_model(base))
    assert weights.unused.keys() == {name for name in meant if ".layers.2." in name}
    for name, read in weights.unused.items():
        assert read().dtype != torch.float32 or name.endswith("correction_bias")
        assert read().equal(meant[name].to(read().dtype))


def test_stacked_experts_have_a_grid_of_scales_each(tmp_path):
    def quantize(name, tensor):
        if tensor.ndim < 3:
            return {name: tensor}, tensor
        values, scales, meant = fp8(tensor)
        return {name: values, f"{name}_scale_inv": scales}, meant

    publish(base := tmp_path / "base", GPT_OSS, FP8, quantize)
    assert_holds(opened(base), plain_model(base))


@pytest.mark.exhaustive
def test_deepseek_v4s_names_and_four_bit_experts(tmp_path):
    def quantize(name, tensor):
        if re.search(r"\.experts\.\d+\.w\d\.weight", name):
            values, scales, meant = fp4(tensor.shape)
            values, scales = values.view(torch.int8), scales.view(torch.float8_e8m0fnu)
        elif re.search(r"\.(wq_[ab]|wo_b|w\d)\.weight", name):
            values, scales, meant = fp8(tensor, scale_dtype=torch.float8_e8m0fnu)
        else:
            return {name: tensor}, tensor
        return {name: values, name.replace(".weight", ".scale"): scales}, meant

    fields = tiny_fields("deepseek_v4") | {"num_nextn_predict_layers": 0}
    publish(base := tmp_path / "base", fields, UE8M0 | {"expert_dtype": "fp4"}, quantize)
    assert torch.int8 in {tensor.dtype for tensor in tensors_on_disk(base).values()}
    assert_holds(opened(base), dequantized_by_transformers(base))


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields", [exhaustive(QWEN), DEEPSEEK, GPT_OSS], ids=lambda fields: fields["model_type"]
)
def test_a_run_starts_at_transformers_loss_and_exports_plain_weights(tmp_path, fields):
    meant, run = publish(tmp_path / "base", fields), tmp_path / "run"
    argv = tuning(tmp_path, checkpoint__export_dtype="bfloat16")
    assert run_tiny(argv) == 0
    model = dequantized_by_transformers(tmp_path / "base")
    expected = stock_loss(model, next(documents_of_steps(argv, 1))).item()
    assert read_metrics(run)[0]["loss"] == pytest.approx(expected, abs=1e-5)
    assert_holds(opened(tmp_path / "base"), model)

    assert not [file for file in run.rglob("*.json") if "quantization_c" in file.read_text()]
    exported = tensors_on_disk(run)
    assert exported.keys() == meant.keys()
    for name, tensor in exported.items():
        assert tensor.dtype == torch.bfloat16 or name.endswith("correction_bias")
        assert ".layers.2." not in name or tensor.equal(meant[name].to(tensor.dtype))
    assert AutoModelForCausalLM.from_pretrained(run).dtype == torch.bfloat16


@pytest.mark.exhaustive
@pytest.mark.parametrize("fields", [RAGGED, GPT_OSS], ids=lambda fields: fields["model_type"])
def test_a_run_resumes_on_another_layout_without_its_base(tmp_path, fields):
    publish(tmp_path / "base", fields)
    assert run_tiny(tuning(tmp_path, job__dump_folder=tmp_path / "whole")) == 0
    split = tuning(tmp_path, parallelism__expert_parallel_degree=2, training__stop_at_step=1)
    assert run_tiny(split, 2) == 0
    for file in (tmp_path / "base").glob("*.safetensors"):
        file.unlink()
    assert run_tiny(tuning(tmp_path, parallelism__tensor_parallel_degree=2), 2) == 0
    assert_same_curve(tmp_path / "run", tmp_path / "whole")
    assert tensors_on_disk(tmp_path / "run").keys() == tensors_on_disk(tmp_path / "whole").keys()


@pytest.mark.slow
@pytest.mark.parametrize("fields", [QWEN, exhaustive(GPT_OSS)], ids=lambda f: f["model_type"])
def test_an_adapter_names_its_quantized_base_and_merges_into_plain_weights(tmp_path, fields):
    publish(base := tmp_path / "base", fields)
    assert run_tiny(tuning(tmp_path, lora__rank=2, optimizer__lr=0.01)) == 0
    assert not (tmp_path / "run/base").exists()
    merged = export_run(tmp_path / "run", lora="merged", output=tmp_path / "merged")
    expected = AutoModelForCausalLM.from_pretrained(merged)(IDS).logits
    assert not torch.allclose(expected, plain_model(base)(IDS).logits, atol=0.01)
    by_peft = dequantized_by_transformers(base, adapter=tmp_path / "run")
    for model in (by_peft, load_exported(tmp_path / "run")):
        torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)


def test_an_import_has_the_weights_that_a_run_would_start_from(tmp_path):
    publish(base := tmp_path / "base", RAGGED)
    stored = StoredTensors(import_model(str(base), tmp_path / "run/checkpoint/step-0"))
    keys = [key for key in stored.shapes if key.startswith("model.")]
    assert_holds({k.removeprefix("model."): stored.read(k) for k in keys}, plain_model(base))
    assert stored.dtype("untrained.model.layers.2.self_attn.o_proj.weight") == torch.bfloat16


def renamed(old, new):
    def quantize(name, tensor):
        parts, meant = as_fp8(name, tensor)
        return {key.replace(old, new): part for key, part in parts.items()}, meant

    return quantize


@pytest.mark.parametrize(
    ("settings", "quantize", "message"),
    [
        ({"quant_method": "awq", "bits": 4}, as_fp8, "quantized with awq"),
        ({"group_size": 64, "bits": 4}, as_fp8, "quantized with .*'bits': 4"),
        (FP8, renamed("weight_scale_inv", "weight_scale"), "cannot be paired.*down_proj.weight"),
        (FP8 | {"weight_block_size": [64, 64]}, as_fp8, r"not one for each block of \[64, 64\]"),
        (FP8 | {"weight_block_size": 128}, as_fp8, "weight_block_size"),
        (None, as_fp8, "config.json does not declare"),
    ],
)
def test_no_scale_is_ever_dropped_or_guessed(tmp_path, settings, quantize, message):
    publish(base := tmp_path / "base", QWEN, quantize=quantize)
    model = build_on_meta(AutoConfig.for_model(**QWEN))
    (base / "config.json").write_text(json.dumps(QWEN | {"quantization_config": settings}))
    with pytest.raises(UserError, match=message):
        open_pretrained(str(base), model)
    with pytest.raises(UserError, match="quantized"):
        open_available(str(base), type(model))
