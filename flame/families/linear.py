"""The cost of a linear-attention model: its projections, and a hybrid's softmax layers."""

from dataclasses import dataclass
from typing import Any

from flame.families.shape import visible_pairs


@dataclass(frozen=True)
class LinearCost:
    """The recurrence is left out: its count depends on the kernel, and not on the model."""

    matrix_parameters: int  # of the blocks and the head
    hidden: int
    # fla's `attn` field, which lists a hybrid's softmax layers and their window.
    attention: dict[str, Any] | None

    def flops_per_token(self, seq_len: int) -> float:
        attention = self.attention or {}
        layers = len(attention.get("layers", ()))
        pairs = layers * visible_pairs(seq_len, attention.get("window_size"))
        return 6 * self.matrix_parameters + 12 * self.hidden * pairs / seq_len
