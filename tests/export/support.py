"""Tiny stock models, and run folders that hold them."""

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from flame.data.tokenizers.tokenizer import load_tokenizer
from flame.export.assets import store_assets
from flame.models.assets import write_assets
from flame.models.build import stored_tensors
from tests.checkpoint.support import open_checkpointer

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 257,
}
FIELDS = {
    "llama": {"model_type": "llama", **SIZES},
    "tied": {"model_type": "llama", **SIZES, "tie_word_embeddings": True},
    "gpt2": {"model_type": "gpt2", "n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 257},
    "mixtral": {"model_type": "mixtral", **SIZES, "num_local_experts": 3},
    "qwen3_moe": {"model_type": "qwen3_moe", **SIZES, "num_experts": 8, "moe_intermediate_size": 8},
    "gpt_neox": {"model_type": "gpt_neox", **SIZES},
}
FLA_FIELDS = {
    "model_type": "transformer",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_heads": 2,
    "vocab_size": 257,
    "fuse_norm": True,
}


def stock_model(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**FIELDS[kind] | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.2)  # norms too, so that no two tensors are alike
    return model.eval()


def with_fla_names(model):
    names = {
        "embed_tokens": "embeddings",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "mlp_norm",
        "self_attn": "attn",
    }
    return {
        ".".join(names.get(part, part) for part in name.split(".")): tensor
        for name, tensor in model.state_dict().items()
    }


def save_run(run, model, step, job="[training]\nsteps = 4\n"):
    run.mkdir(exist_ok=True)
    (run / "job.toml").write_text(job)
    store_assets(run, lambda folder: write_assets(folder, model.config, load_tokenizer("bytes")))
    weights = stored_tensors(model)
    optimizer = {f"{name}.exp_avg": torch.zeros_like(tensor) for name, tensor in weights.items()}
    open_checkpointer(run).save(step, {"model": weights, "optimizer": optimizer}, {"step": step})
    return run


def load_strictly(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def assert_same_model(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
    ids = torch.arange(12)[None]
    torch.testing.assert_close(found(ids).logits, expected(ids).logits)


def tensors_on_disk(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}
