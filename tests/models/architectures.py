"""A tiny config of each architecture that the docs name."""

from tests.support.jobs import TINY

_IDS = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256, "pad_token_id": None}
_SMALL = _IDS | {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.08}
_ATTENTION = _SMALL | {"num_attention_heads": 4, "max_position_embeddings": 64}
_DENSE = _ATTENTION | {"intermediate_size": 48, "num_key_value_heads": 2}
_EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16}
_STOCK = {
    "gpt2": _ATTENTION | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    "gpt_neox": _ATTENTION | {"intermediate_size": 48},
    # Caps that are low enough to bend a random model's values.
    "gemma2": _DENSE
    | {"head_dim": 8, "sliding_window": 6}
    | {"final_logit_softcapping": 0.7, "attn_logit_softcapping": 0.5},
    "gemma3_text": _DENSE | {"head_dim": 8, "sliding_window": 6, "final_logit_softcapping": 0.7},
    "olmo2": _DENSE,
    "phi3": _DENSE | {"original_max_position_embeddings": 64},
    "granite": _DENSE | {"logits_scaling": 0.3, "embedding_multiplier": 2.0},
    "mamba2": _SMALL
    | {"n_groups": 1, "num_heads": 32, "head_dim": 2, "state_size": 8, "chunk_size": 16},
    "qwen3_next": _DENSE
    | _QWEN_EXPERTS
    | {"head_dim": 8, "shared_expert_intermediate_size": 16}
    | {"layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 2, "linear_key_head_dim": 8}
    | {"linear_num_value_heads": 16, "linear_value_head_dim": 4},
    "mixtral": _DENSE | _EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": _DENSE | _QWEN_EXPERTS,
}
STOCK = {name: fields | {"model_type": name} for name, fields in _STOCK.items()}
_WIDER = _DENSE | {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 4}
_WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
# What each has that a Llama lacks is switched on.
_DERIVED = {
    "gemma2": STOCK["gemma2"] | {"sliding_window": 20},
    "gemma3_text": STOCK["gemma3_text"] | _WINDOWS,
    "olmo2": _WIDER,
    "olmo3": _WIDER | _WINDOWS,
    "smollm3": _WIDER | {"no_rope_layers": [1, 0]},
    "phi3": STOCK["phi3"],
    "granite": STOCK["granite"] | {"attention_multiplier": 0.7, "residual_multiplier": 0.5},
    "cohere": _WIDER | {"use_qk_norm": True, "logit_scale": 0.5},
    "glm4": _WIDER | {"head_dim": 8},
    "gpt_neox": STOCK["gpt_neox"],
}
DERIVED = {name: fields | {"model_type": name} for name, fields in _DERIVED.items()}
_ROUTED = _DENSE | {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "intermediate_size": 16}
_MIXTURES = {
    "qwen3_moe": _ROUTED | {"num_experts": 8},
    "mixtral": _ROUTED | {"num_local_experts": 4},
    "olmoe": _ROUTED | {"num_experts": 4},
    "gpt_oss": _ROUTED | _WINDOWS | {"num_local_experts": 4, "head_dim": 8},
    # Latent attention, a shared expert and a dense first layer.
    "deepseek_v3": _ROUTED
    | {"num_hidden_layers": 3, "first_k_dense_replace": 1, "num_key_value_heads": 4}
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "q_lora_rank": 16, "kv_lora_rank": 16}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
}
MIXTURES = {name: fields | {"model_type": name} for name, fields in _MIXTURES.items()}
_LINEAR = {"linear_num_key_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
_HYBRID = _LINEAR | {"linear_num_value_heads": 4}
HYBRIDS = {
    "qwen3_next": STOCK["qwen3_next"] | _HYBRID,
    "qwen3_5_text": _DENSE
    | _HYBRID
    | {"model_type": "qwen3_5_text", "head_dim": 8}
    | {"layer_types": ["linear_attention", "full_attention"]},
}
DESCRIBED = {
    name: TINY | {"model_type": name, "num_hidden_layers": 2}
    for name in ("llama", "mistral", "qwen2", "qwen3")
}

# The interpreter cannot run fla's cross-entropy, which only the tests' reference would use.
_FLA = _SMALL | {"fuse_cross_entropy": False}
_MIXER = _FLA | {"num_heads": 2, "intermediate_size": 32}
_GATED = _MIXER | {"model_type": "gated_deltanet", "head_dim": 16, "expand_v": 1}
FLA = {
    "gla": _MIXER | {"model_type": "gla", "expand_k": 1},
    # Its chunked kernel refuses float32.
    "delta_net": _MIXER | {"model_type": "delta_net", "attn_mode": "fused_recurrent"},
    "gated_deltanet": _GATED,
    "kda": _GATED | {"model_type": "kda"},
    "hybrid": _GATED | {"attn": {"layers": [1], "num_heads": 2, "qkv_bias": True}},
    "mamba2": _FLA | {"model_type": "mamba2", "head_dim": 2, "state_size": 8, "chunk_size": 16},
    "hgrn2": _MIXER | {"model_type": "hgrn2", "expand_ratio": 16},
}

# The fla configs in configs/, each with the size that its name promises.
SHIPPED_FLA = {
    f"{name}_{size}.json": count
    for name in ("gla", "delta_net", "gated_deltanet", "gated_deltanet_hybrid", "mamba2")
    for size, count in (("340M", 34e7), ("1B", 1e9))
}
