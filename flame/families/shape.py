"""A decoder's sizes and FLOPs. A described family's are read without importing transformers."""

import ast
import os
import re
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from flame.errors import UserError
from flame.families.family import FAMILIES

# Far above any real model, so that a slip of the keyboard is refused before it fills the memory.
MAX_LAYERS = 10_000
MAX_SIZE = 2**31


def is_described(fields: dict[str, Any]) -> bool:
    """Whether a config is that of a stock model that has a `Family`."""
    return fields.get("model_type") in FAMILIES


@cache
def defaults_of(model_type: str) -> dict[str, Any]:
    """The fields of a transformers config class, read from its source: importing takes seconds.

    Empty for a type whose class is not in the file of its name.
    """
    package: Any = find_spec("transformers")
    name = re.sub(r"\W", "_", model_type).removesuffix("_text")
    source = Path(package.origin).parent / "models" / name / f"configuration_{name}.py"
    nodes: Any = ast.parse(source.read_bytes()).body if os.path.isfile(source) else []
    for body in (node.body for node in nodes if isinstance(node, ast.ClassDef)):
        if f"model_type = {model_type!r}" in map(ast.unparse, body):
            fields: Any = [line for line in body if isinstance(line, ast.AnnAssign)]
            return {field.target.id: _default(field.value) for field in fields}
    return {}


def _default(value: Any) -> Any:
    if isinstance(value, ast.Call):  # A field with a validator.
        value = next((word.value for word in value.keywords if word.arg == "default"), None)
    if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Mult):
        return _default(value.left) * _default(value.right)
    return value.value if isinstance(value, ast.Constant) else None


def size_of(fields: dict[str, Any], name: str, unset: int | None = None, least: int = 1) -> int:
    """A config's field as a checked whole number. `unset` stands in for a missing one."""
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
    """A config's field as a checked boolean. A missing one is False."""
    value = fields.get(name, False)
    if not isinstance(value, bool):
        raise UserError(f"The model config's {name} must be true or false, not {value!r}.")
    return value


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The sizes of a decoder that decide how it can be split, and what it costs."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    # The columns of a gated MLP, or of one that is as much work as a block's experts are.
    mlp: int
    vocab: int
    tied: bool
    # For each layer with attention, how many positions a token sees, itself included. None: all.
    windows: tuple[int | None, ...]
    parameters: int
    # Means over the blocks: all their parameters, and those that each token is multiplied by.
    block_parameters: int
    block_matrix_parameters: int
    qk_norm: bool
    # What the tensor-parallel degree must divide, by its name.
    split_sizes: tuple[tuple[str, int], ...]
    is_described: bool = True
    experts: int = 0
    experts_per_token: int = 0
    # The share of block_parameters that is theirs.
    expert_parameters: int = 0
    # Those of [mtp], which `layers` leaves out, and `parameters`, `windows` and the means count.
    mtp_layers: int = 0

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Shape":
        """The sizes of a stock model of a described family, from its config's fields."""
        model_type = fields["model_type"]
        # A field that this family does not have, such as a Llama's window, changes nothing.
        known = {name: fields.get(name, value) for name, value in defaults_of(model_type).items()}
        known.setdefault("head_dim", fields.get("head_dim"))  # Read, though not always declared.
        layers, hidden = size_of(known, "num_hidden_layers"), size_of(known, "hidden_size")
        heads = size_of(known, "num_attention_heads")
        kv_heads = size_of(known, "num_key_value_heads", unset=heads)
        head_dim = size_of(known, "head_dim", unset=hidden // heads)
        mlp, vocab = size_of(known, "intermediate_size"), size_of(known, "vocab_size")
        tied, has_biases = (switch_of(known, n) for n in ("tie_word_embeddings", "attention_bias"))
        qkv, qk_norm = (heads + 2 * kv_heads) * head_dim, model_type == "qwen3"
        matrices = hidden * (qkv + heads * head_dim + 3 * mlp)
        vectors = (
            2 * hidden
            + qk_norm * 2 * head_dim
            + (has_biases or model_type == "qwen2") * qkv
            + has_biases * hidden
            + switch_of(known, "mlp_bias") * (2 * mlp + hidden)
        )
        sizes = {"attention heads": heads, "key-value heads": kv_heads, "MLP columns": mlp}
        return cls(
            layers=layers,
            hidden=hidden,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            value_dim=head_dim,
            mlp=mlp,
            vocab=vocab,
            tied=tied,
            windows=_windows(known, layers),
            parameters=layers * (matrices + vectors) + (2 - tied) * vocab * hidden + hidden,
            block_parameters=matrices + vectors,
            block_matrix_parameters=matrices,
            qk_norm=qk_norm,
            split_sizes=tuple(sizes.items()),
        )

    def with_mtp(self, layers: int) -> "Shape":
        """The sizes of a model whose blocks are alike, with so many extra layers."""
        each = self.block_parameters + join_parameters(self.hidden)
        return replace(
            self,
            mtp_layers=layers,
            parameters=self.parameters + layers * each,
            windows=self.windows + self.windows[-1:] * layers,
        )

    @property
    def mtp_matrix_parameters(self) -> int:
        """The weights that the extra layers multiply each token by, the head's included."""
        each = self.block_matrix_parameters + 2 * self.hidden**2 + self.head_parameters
        return self.mtp_layers * each

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def head_parameters(self) -> int:
        """The number of weights in the output head, and equally in the embedding."""
        return self.vocab * self.hidden

    @property
    def matrix_parameters(self) -> int:
        """The number of weights that each token is multiplied by."""
        ends = self.head_parameters + self.mtp_matrix_parameters
        return self.layers * self.block_matrix_parameters + ends

    def flops_per_token(self, seq_len: int) -> float:
        """The FLOPs of the forward and backward matmuls, without masked pairs."""
        pairs = sum(visible_pairs(seq_len, window) for window in self.windows)
        widths = self.heads * (self.head_dim + self.value_dim)
        return 6 * (self.matrix_parameters + widths * pairs / seq_len)


def join_parameters(hidden: int) -> int:
    """What a layer for multi-token prediction has beside its block: a projection and 3 norms."""
    return hidden * (2 * hidden + 3)


def visible_pairs(length: int, window: int | None) -> int:
    """How many pairs of a query and a key causal attention computes in one document."""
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


@dataclass(frozen=True)
class LinearCost:
    """The FLOPs of a linear-attention model: its projections, and any softmax layers.

    The recurrence is left out, since its count depends on the kernel and not on the model.
    """

    matrix_parameters: int  # of the blocks and the head
    hidden: int
    # fla's `attn` field, which lists a hybrid's softmax layers and their window.
    attention: dict[str, Any] | None

    def flops_per_token(self, seq_len: int) -> float:
        attention = self.attention or {}
        layers = len(attention.get("layers", ()))
        pairs = layers * visible_pairs(seq_len, attention.get("window_size"))
        return 6 * self.matrix_parameters + 12 * self.hidden * pairs / seq_len
