"""The sizes of a described family's model, read without importing transformers."""

from dataclasses import dataclass
from typing import Any

from flame.errors import UserError
from flame.families.family import FAMILIES

_COMMON = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
# What transformers assumes for a field that the JSON leaves out. A test keeps these equal.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _COMMON
    | {
        "vocab_size": 32000,
        "intermediate_size": 11008,
        "num_key_value_heads": None,
        "head_dim": None,
        "attention_bias": False,
        "mlp_bias": False,
    },
    "mistral": _COMMON
    | {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "head_dim": None,
        "sliding_window": 4096,
    },
    "qwen2": _COMMON | _QWEN | {"head_dim": None},
    "qwen3": _COMMON | _QWEN | {"head_dim": 128, "attention_bias": False},
}
# Far above any real model, so that a slip of the keyboard is refused before it fills the memory.
MAX_LAYERS = 10_000
MAX_SIZE = 2**31


def is_described(fields: dict[str, Any]) -> bool:
    return fields.get("model_type") in FAMILIES


def size_of(fields: dict[str, Any], name: str, unset: int | None = None, least: int = 1) -> int:
    value = fields.get(name)
    if value is None and unset is not None:
        return unset
    most = MAX_LAYERS if name == "num_hidden_layers" else MAX_SIZE
    if type(value) is not int or not least <= value <= most:
        raise UserError(
            f"The model config's {name} must be a whole number from {least} to {most}, "
            f"not {value!r}."
        )
    return value


def switch_of(fields: dict[str, Any], name: str) -> bool:
    value = fields.get(name, False)
    if not isinstance(value, bool):
        raise UserError(f"The model config's {name} must be true or false, not {value!r}.")
    return value


@dataclass(frozen=True, kw_only=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocab: int
    tied: bool
    # For each layer, how many positions a token sees, itself included. None: all before it.
    windows: tuple[int | None, ...]
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Shape":
        model_type = fields["model_type"]
        # A field that this family does not have, such as a Llama's window, changes nothing.
        known = {name: fields.get(name, value) for name, value in DEFAULTS[model_type].items()}
        layers = size_of(known, "num_hidden_layers")
        hidden = size_of(known, "hidden_size")
        heads = size_of(known, "num_attention_heads")
        return cls(
            layers=layers,
            hidden=hidden,
            heads=heads,
            kv_heads=size_of(known, "num_key_value_heads", unset=heads),
            head_dim=size_of(known, "head_dim", unset=hidden // heads),
            mlp=size_of(known, "intermediate_size"),
            vocab=size_of(known, "vocab_size"),
            tied=switch_of(known, "tie_word_embeddings"),
            windows=_windows(known, layers),
            qkv_bias=model_type == "qwen2" or switch_of(known, "attention_bias"),
            output_bias=switch_of(known, "attention_bias"),
            mlp_bias=switch_of(known, "mlp_bias"),
            qk_norm=model_type == "qwen3",
        )

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def block_matrix_parameters(self) -> int:
        return self.hidden * (2 * self.query_width + 2 * self.kv_width + 3 * self.mlp)

    @property
    def block_parameters(self) -> int:
        return (
            self.block_matrix_parameters
            + 2 * self.hidden
            + self.qk_norm * 2 * self.head_dim
            + self.qkv_bias * (self.query_width + 2 * self.kv_width)
            + self.output_bias * self.hidden
            + self.mlp_bias * (2 * self.mlp + self.hidden)
        )

    @property
    def head_parameters(self) -> int:
        """Of the output head, and equally of the embedding."""
        return self.vocab * self.hidden

    @property
    def matrix_parameters(self) -> int:
        """Those that each token is multiplied by."""
        return self.layers * self.block_matrix_parameters + self.head_parameters

    @property
    def parameters(self) -> int:
        ends = self.head_parameters * (1 if self.tied else 2) + self.hidden
        return self.layers * self.block_parameters + ends

    def flops_per_token(self, seq_len: int) -> float:
        """Of the forward and backward matmuls. Attention counts only the pairs that are seen."""
        pairs = sum(visible_pairs(seq_len, window) for window in self.windows)
        return 6 * self.matrix_parameters + 12 * self.query_width * pairs / seq_len


def visible_pairs(length: int, window: int | None) -> int:
    reach = min(length, window or length)
    return reach * (reach + 1) // 2 + (length - reach) * reach


def _windows(known: dict[str, Any], layers: int) -> tuple[int | None, ...]:
    window = size_of(known, "sliding_window", unset=0, least=0) or None
    if "layer_types" not in known:
        return (window,) * layers
    window = window if switch_of(known, "use_sliding_window") else None
    kinds = known["layer_types"]
    if kinds is None:
        first = size_of(known, "max_window_layers", least=0)
        return tuple(window if layer >= first else None for layer in range(layers))
    allowed = ["full_attention", "sliding_attention"] if window else ["full_attention"]
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in allowed for k in kinds):
        raise UserError(
            f"The model config's layer_types must list {' or '.join(allowed)} for each of its "
            f"{layers} layers. Sliding layers need use_sliding_window and sliding_window."
        )
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
