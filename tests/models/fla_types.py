"""A tiny config of each of fla's model types, with which its kernels run interpreted."""

from tests.models.architectures import FLA

_BASE = {
    "vocab_size": 257,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "initializer_range": 0.08,
    "fuse_cross_entropy": False,
}
_MLP = {"intermediate_size": 32}
_HEAD = _MLP | {"num_heads": 1}
_WIDE = _HEAD | {"head_dim": 16, "expand_v": 1}
_SLOTS = _HEAD | {"num_slots": 16}
_OWN = {
    "abc": _SLOTS,
    "bitnet": _HEAD,
    "cat": _HEAD | {"max_chunk_size": 4, "pad_to_multiple_of": 4, "max_position_embeddings": 128},
    "comba": _WIDE,
    "cyclic_flow_attention": _WIDE | _SLOTS,
    "delta_net": _HEAD,
    "deltaformer": _HEAD,
    "forgetting_transformer": _HEAD,
    "gated_deltaproduct": _WIDE | {"num_householder": 2},
    "gsa": _SLOTS,
    "hgrn": _MLP,
    "kda": _WIDE,
    "lightnet": _MLP | {"expand_ratio": 32, "gate_low_rank_dim": 8},
    "linear_attn": _HEAD,
    "log_linear_mamba2": {"head_dim": 64, "state_size": 64},
    "mamba": {"state_size": 4},
    "mamba3": {"head_dim": 32, "state_size": 8},
    "mesa_net": _HEAD | {"head_dim": 16, "max_cg_step_training": 4},
    "mla": _HEAD
    | {"q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 8}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "qk_head_dim": 16},
    "moba": _HEAD | {"moba_chunk_size": 2, "moba_topk": 2},
    "mom": _WIDE | {"num_memories": 3, "aux_loss_scale": 0.0},
    "nsa": _MLP
    | {"num_heads": 16, "num_kv_heads": 1, "head_dim": 16}
    | {"block_size": 32, "block_counts": 2, "window_size": 4},
    "parallax": _HEAD,
    "path_attn": _HEAD,
    "precond_gated_deltanet": _WIDE,
    "precond_kda": _WIDE,
    "raven": _SLOTS | {"topk": 4, "add_gumbel_noise": False},
    "retnet": _HEAD,
    "rodimus": _MLP
    | {"expand_ratio": 16, "block_residual_in_fp32": True}
    | {"ska_attn": {"num_heads": 2, "window_size": 4}},
    "rwkv6": _HEAD,
    "rwkv7": _MLP | {"head_dim": 32},
    "samba": _MLP | {"state_size": 4, "attn": {"layers": [1], "num_heads": 1}},
    "stickbreaking_attn": _HEAD,
    "transformer": _HEAD,
    "wall_transformer": _HEAD,
    "yoco": _MLP
    | {"num_self_decoder_layers": 1, "cross_decoder_attn": {"num_heads": 1}}
    | {"self_decoder_attn": {"num_heads": 1, "head_dim": 16, "expand_v": 1}},
}
TYPES = {name: fields for name, fields in FLA.items() if name == fields["model_type"]}
TYPES |= {name: _BASE | fields | {"model_type": name} for name, fields in _OWN.items()}
