"""A lone CPU process runs a large microbatch in slices.

Its matmuls are at full speed from a thousand tokens on, so more at once only hold more memory and
fall out of the cache. The loss is a sum over documents, so slices change nothing but rounding.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor, nn

from flame.config.layout import divisors
from flame.models.staged import DecoderStage
from flame.parallel.sharded import Microstep

FEWEST_TOKENS = 1024
# Activations of this many values are not worth slicing.
SMALL_ACTIVATIONS = 2**25


@dataclass(frozen=True)
class Slicer:
    most_tokens: int

    @classmethod
    def of(cls, decoder: DecoderStage, is_packed: bool) -> "Slicer | None":
        rope = str(getattr(decoder.rotary, "rope_type", ""))
        # Packed rows are joined and cut anew. These kinds of RoPE scale by the largest position,
        # and eager attention costs the square of the joined length.
        minds_rows = "dynamic" in rope or "longrope" in rope
        if is_packed and (minds_rows or "eager" in decoder.kernels_by_window.values()):
            return None
        linears = [part for part in decoder.blocks.modules() if isinstance(part, nn.Linear)]
        kept_a_token = max(sum(linear.out_features for linear in linears), 1)
        # From the second slice on, the gradients are held beside the activations.
        gradients = sum(p.numel() for p in decoder.parameters() if p.requires_grad)
        return cls(max(max(2 * gradients, SMALL_ACTIVATIONS) // kept_a_token, FEWEST_TOKENS))

    def __call__(self, batch: Microstep) -> list[Microstep]:
        rows, length = batch["input_ids"].shape
        if rows * length <= self.most_tokens:
            return [batch]
        if "position_ids" in batch:
            flat = {name: values.reshape(-1) for name, values in batch.items()}
            spans = pairwise(self._edges(flat["position_ids"]))
            return [{n: values[a:b][None] for n, values in flat.items()} for a, b in spans]
        # Equal slices share one compiled graph.
        least = max(self.most_tokens // 2, FEWEST_TOKENS)
        size = min((n for n in divisors(rows) if n * length >= least), default=rows)
        firsts = range(0, rows, size)
        return [{name: values[n : n + size] for name, values in batch.items()} for n in firsts]

    def _edges(self, positions: Tensor) -> list[int]:
        """The starts of documents that are nearest to equal shares, and both ends."""
        tokens, starts = len(positions), (positions == 0).nonzero()[:, 0]
        count, edges = math.ceil(tokens / self.most_tokens), [0]
        for share in range(1, count):
            edge = int(starts[(starts - tokens * share // count).abs().argmin()])
            if min(edge - edges[-1], tokens - edge) >= FEWEST_TOKENS // 2:
                edges.append(edge)
        return [*edges, tokens]
