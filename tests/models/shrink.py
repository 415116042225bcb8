"""A tiny config of any causal type of transformers, made from its defaults."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from flame.models.libraries import without_idle_fla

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
    "decoder_attention_heads encoder_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_value_heads num_layers linear_num_heads",
    2: "num_experts_per_tok moe_topk moe_k linear_num_key_heads n_groups mamba_n_groups",
    1: "n_group topk_group first_k_dense_replace H_cycles L_cycles",
}
SHRUNK = {name: size for size, names in _SIZES.items() for name in names.split()} | {
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 256),
    **{"vocab_size": 257, "is_decoder": True, "initializer_range": 0.08, "init_std": 0.08},
}
MOST_PARAMETERS = 2e7


def _fields(default, sizes):
    fields = {}
    for name, size in sizes.items():
        own_name = default.attribute_map.get(name, name)
        if isinstance(vars(default).get(own_name), int | float):
            fields[own_name] = size
    for name, value in vars(default).items():
        if isinstance(value, float) and any(word in name for word in ("drop", "jitter", "noise")):
            fields[name] = 0.0
    return fields


def tiny_fields(model_type):
    """None if no tiny model comes of it that runs."""
    try:
        default = AutoConfig.for_model(model_type)
    except Exception:
        return None
    # Some types have a RoPE that is laid out for their own width of head.
    for sizes in (SHRUNK, {n: size for n, size in SHRUNK.items() if "head_dim" not in n}):
        fields = _fields(default, sizes) | {"model_type": model_type}
        if "qk_rope_head_dim" in fields:
            fields.pop("head_dim", None)
        if "layer_types" in vars(default) and len(kinds := set(default.layer_types or ())) > 1:
            fields["layer_types"] = (sorted(kinds) * 4)[:4]
        try:
            with without_idle_fla():
                config = AutoConfig.for_model(**json.loads(json.dumps(fields)))
                with torch.device("meta"):
                    assert (
                        AutoModelForCausalLM.from_config(config).num_parameters() < MOST_PARAMETERS
                    )
                AutoModelForCausalLM.from_config(config)(torch.arange(8)[None], use_cache=False)
        except Exception:
            continue
        return fields
    return None
