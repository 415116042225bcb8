"""Where an architecture keeps its parts, and how they split."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Family:
    """A decoder that is an embedding, a list of blocks, a norm and a head, and nothing else.

    Such a model runs through flame's own staged forward, which gives it tensor, context and
    pipeline parallelism and isolates packed documents.
    """

    # Module paths from the model's root.
    embedding: str = "model.embed_tokens"
    rotary: str = "model.rotary_emb"
    blocks: str = "model.layers"
    norm: str = "model.norm"
    head: str = "lm_head"
    # Module paths within a block. Mixers take a whole sequence, and hold the split projections.
    mixers: tuple[str, ...] = ("self_attn", "mlp")
    column_split: tuple[str, ...] = (
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
    )
    row_split: tuple[str, ...] = ("self_attn.o_proj", "mlp.down_proj")


# Keyed by the config's model_type. These four differ in biases, windows and QK-norm, but none of
# that changes where the parts are.
FAMILIES: dict[str, Family] = dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), Family())
