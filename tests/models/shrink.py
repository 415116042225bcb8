"""A tiny config of any causal type of transformers, made from its defaults."""

import json

import torch
from transformers import AutoModelForCausalLM, PretrainedConfig

from flame.models.libraries import without_idle_fla
from tests.support.reference import stock_config

_SIZES = {
    64: "hidden_size intermediate_size ffn_dim ffn_hidden_size n_inner decoder_ffn_dim dff d_ff "
    "encoder_ffn_dim word_embed_proj_dim embedding_size intermediate_size_mlp mlp_dim emb_dim "
    "attention_hidden_size lru_width dense_intermediate_size prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank",
    20: "sliding_window window_size",
    24: "attention_chunk_size",
    16: "head_dim v_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim "
    "chunk_size mamba_chunk_size mamba_d_state state_size ssm_state_size kv_channels "
    "mamba_d_head mamba_head_dim linear_head_dim global_head_dim swa_head_dim",
    8: "qk_rope_head_dim rotary_dim mamba_n_heads mamba_num_heads num_heads",
    4: "num_attention_heads num_key_value_heads num_hidden_layers decoder_layers encoder_layers "
    "depth decoder_attention_heads encoder_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_value_heads num_layers linear_num_heads",
    2: "num_experts_per_tok moe_topk moe_k linear_num_key_heads n_groups mamba_n_groups",
    1: "n_group topk_group first_k_dense_replace H_cycles L_cycles",
}
SHRUNK = {name: size for size, names in _SIZES.items() for name in names.split()} | {
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 256),
    **{
        "vocab_size": 257,
        "vocab_size_per_layer_input": 257,
        "is_decoder": True,
        "initializer_range": 0.08,
        "init_std": 0.08,
    },
}
# Some types cannot be built while these are unset, as they are by default.
NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
# What does not follow from the sizes.
EXTRA = {
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "dots1": {"n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "falcon_h1": {"mamba_d_ssm": 128},
    "zaya": {"num_experts_per_tok": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local"] * 2,
        "local_attn_chunk_length": 8,
    },
    "xmod": {"default_language": "en_XX"},
    "gemma3n_text": {"num_kv_shared_layers": 2, "intermediate_size": [64] * 4},
}
MOST_PARAMETERS = 2e7


def _fields(default, sizes):
    own, fields = vars(default), {}
    for name, size in sizes.items():
        own_name = default.attribute_map.get(name, name)
        is_unset = own.get(own_name, 0) is None and name in NEEDED
        if is_unset or isinstance(own.get(own_name), int | float):
            fields[own_name] = size
    for name, value in own.items():
        if isinstance(value, PretrainedConfig):
            kind = {"model_type": value.model_type} if value.model_type else {}
            fields[name] = kind | _fields(value, sizes)
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter", "noise")):
            fields[name] = 0.0
    if "qk_rope_head_dim" in fields:
        fields.pop("head_dim", None)
    if len(kinds := set(own.get("layer_types") or ())) > 1:
        fields["layer_types"] = (sorted(kinds, reverse=True) * 4)[:4]
    return fields | EXTRA.get(default.model_type, {})


def tiny_fields(model_type):
    """None if no tiny model comes of it that runs."""
    try:
        default = stock_config(model_type)
    except Exception:
        return None
    # Some types have a RoPE that is laid out for their own width of head.
    for sizes in (SHRUNK, {n: size for n, size in SHRUNK.items() if "head_dim" not in n}):
        fields = _fields(default, sizes) | {"model_type": model_type}
        try:
            with without_idle_fla():
                config = stock_config(**json.loads(json.dumps(fields)))
                with torch.device("meta"):
                    assert (
                        AutoModelForCausalLM.from_config(config).num_parameters() < MOST_PARAMETERS
                    )
                AutoModelForCausalLM.from_config(config)(torch.arange(8)[None], use_cache=False)
        except Exception:
            continue
        return fields
    return None
