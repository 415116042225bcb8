"""What running a model has shown of its parts, and of how they split."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal

Axis = Literal["tensor", "context", "pipeline", "expert"]
AXES: tuple[Axis, ...] = ("tensor", "context", "pipeline", "expert")
# A tensor's shape, for any microbatch.
Template = tuple[int | Literal["rows", "tokens"], ...]


@dataclass(frozen=True)
class Cut:
    """How tensor parallelism cuts a parameter."""

    dimension: int
    # A fused projection has several sections, such as q, k and v. A rank takes a part of each.
    shares: tuple[Fraction, ...] = (Fraction(1),)

    def sections(self, size: int) -> list[int]:
        return [int(share * size) for share in self.shares]


@dataclass(frozen=True)
class Mixer:
    """An attention layer, an MLP or the like. Under tensor parallelism it gets all tokens."""

    path: str  # Within its block, as all paths here are.
    # The last linear layer, whose results the ranks add up.
    output: str
    # By parameter. Every rank holds the whole of any other.
    cuts: Mapping[str, Cut]
    # Norms over all heads, which need them all on one rank.
    wide_norms: tuple[str, ...] = ()

    def cut_of(self, parameter: str) -> Cut | None:
        """Also of an adapter's factors, of which only one has the side that is cut."""
        layer, is_adapter, factor = parameter.replace(".base_layer.", ".").partition(".lora_")
        cut = self.cuts.get(f"{layer}.weight" if is_adapter else layer)
        if cut is None or not is_adapter:
            return cut
        side = int(layer == self.output)
        return Cut(side, cut.shares) if factor.startswith("BA"[side]) else None


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    window: int | None = None
    bends_scores: bool = False  # By a soft cap or sinks.
    has_dropout: bool = False


@dataclass(eq=False)
class BlockKind:
    """Blocks that are built alike, and are handed the same mask."""

    attention: list[Attention] = field(default_factory=list)
    mixers: list[Mixer] = field(default_factory=list)
    experts_per_token: int = 0
    # The length of the tuple that it returns. 0: just the hidden states.
    returned: int = 0


@dataclass
class DerivedFamily:
    """A model that runs through its own forward, which flame enters and leaves at its blocks."""

    # The path of the list of blocks, and each one's kind. Without kinds, nothing is known.
    blocks: str = ""
    kinds: list[BlockKind] = field(default_factory=list)
    # Of a token's hidden state between blocks.
    width: int = 0
    # The parts with weights that run before the first block, and what each returns.
    before: dict[str, Template] = field(default_factory=dict)
    # For a block's arguments that have an entry a token, by name or place: along which axis.
    token_axes: dict[str | int, int] = field(default_factory=dict)
    # Why flame's attention kernels cannot serve it.
    attention_fault: str | None = None
    # Why it cannot be split along an axis. Any other axis has yet to be proven.
    faults: dict[Axis, str] = field(default_factory=dict)

    @property
    def attention(self) -> list[Attention]:
        return [call for kind in self.kinds for call in kind.attention]
