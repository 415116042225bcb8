"""Where an architecture keeps its parts, and how they split."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Family:
    """A decoder that is an embedding, a list of blocks, a norm and a head, and nothing else.

    Such a model runs through flame's own staged forward, which gives it tensor, context and
    pipeline parallelism and isolates packed documents. docs/custom-models.md has the rules.
    """

    # Module paths from the model's root.
    embedding: str = "model.embed_tokens"
    rotary: str | None = "model.rotary_emb"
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
    # True for blocks that mix tokens with kernels of their own, as fla's do. They are given
    # cu_seqlens in place of flame's attention.
    own_kernels: bool = False
    # Attributes of such mixers that tensor parallelism divides, as it does the projections.
    split_widths: tuple[str, ...] = ()

    def split_dimension(self, parameter: str) -> int | None:
        """Where tensor parallelism cuts a block's parameter. None: every rank holds all of it."""
        for dimension, parts in enumerate((self.column_split, self.row_split)):
            if any(f"{parameter}.".startswith(f"{part}.") for part in parts):
                # Of an adapter's two factors, only one has the side that is cut.
                is_whole = (".lora_A.", ".lora_B.")[dimension] in parameter
                return None if is_whole else dimension
        return None


# Keyed by the config's model_type. These four differ in biases, windows and QK-norm, but none of
# that changes where the parts are.
FAMILIES: dict[str, Family] = dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), Family())

# What these layers, and a hybrid's attention, compute for each head; each has only some of them.
_BY_HEAD = (
    "q_proj k_proj v_proj g_proj a_proj b_proj gk_proj.1 q_conv1d k_conv1d v_conv1d A_log dt_bias"
)


def _linear_attention(by_head: str) -> Family:
    return Family(
        embedding="model.embeddings",
        rotary=None,
        mixers=("attn", "mlp"),
        column_split=(*(f"attn.{n}" for n in by_head.split()), "mlp.gate_proj", "mlp.up_proj"),
        row_split=("attn.o_proj", "mlp.down_proj"),
        own_kernels=True,
        split_widths=("key_dim", "value_dim"),
    )


FLA_FAMILIES = dict.fromkeys(
    ("gla", "delta_net", "gated_deltanet"), _linear_attention(_BY_HEAD)
) | {
    # Its gates pass through a bottleneck that all heads share.
    "kda": _linear_attention(_BY_HEAD.replace(" g_proj", " g_proj.1 f_proj.1"))
}
# Those whose recurrence fla has a context-parallel kernel for.
FLA_CONTEXT_TYPES = ("gated_deltanet", "kda")
