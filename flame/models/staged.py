"""Our own forward for a described family: a run of the library's blocks, with or without the ends.

Parallelism reaches it only through its two splits, which by default split nothing.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from flame.families.family import Family
from flame.kernels.attention import Attend, Kernel, Visibility, prepare_attention
from flame.kernels.loss import FusedLoss

ATTENTION_NAME = "flame"


class ContextSplit:
    """Which of a row's tokens this rank holds, and how its attention reaches the rest."""

    def own(self, row_values: Tensor) -> Tensor:
        """This rank's part of a [rows, tokens, ...] tensor."""
        return row_values

    def queries(self, row_values: Tensor) -> Tensor:
        """The part whose queries the attention kernel gets."""
        return row_values

    def attend(
        self, kernel: Attend, query: Tensor, key: Tensor, value: Tensor, **kw: Any
    ) -> Tensor:
        return kernel(query, key, value, **kw)


class TensorSplit:
    """How hidden states are held between blocks, and how they meet the head."""

    def enter(self, hidden: Tensor) -> Tensor:
        return hidden

    def leave(self, hidden: Tensor) -> Tensor:
        return hidden

    def loss(self, fused: FusedLoss, hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        return fused(hidden, head, labels)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    kernels_by_window: dict[int | None, Attend],
    context_split: ContextSplit,
    **unused: Any,
) -> tuple[Tensor, None]:
    kernel = kernels_by_window[sliding_window]
    output = context_split.attend(kernel, query, key, value, scale=scaling, dropout=dropout)
    return output.transpose(1, 2), None


AttentionInterface.register(ATTENTION_NAME, _attention)


class DecoderStage(nn.Module):
    """Returns hidden states, or on the last stage this rank's part of the summed loss."""

    def __init__(
        self,
        model: PreTrainedModel,
        family: Family,
        blocks: range,
        kernels_by_window: dict[int | None, Kernel],
        fused_loss: FusedLoss,
    ) -> None:
        super().__init__()
        every_block: Any = model.get_submodule(family.blocks)
        is_first, is_last = blocks.start == 0, blocks.stop == len(every_block)
        self.embedding = model.get_submodule(family.embedding) if is_first else None
        self.rotary = model.get_submodule(family.rotary)
        self.blocks = nn.ModuleList(every_block[index] for index in blocks)
        self.norm = model.get_submodule(family.norm) if is_last else None
        self.head: Any = model.get_submodule(family.head) if is_last else None
        self.kernels_by_window = kernels_by_window
        self.fused_loss = fused_loss
        self.context_split = ContextSplit()
        self.tensor_split = TensorSplit()

    def forward(
        self,
        hidden: Tensor | None = None,
        *,
        input_ids: Tensor,
        labels: Tensor,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """The keyword tensors hold whole rows, on every rank and stage."""
        own = self.context_split.own
        if self.embedding is not None:
            hidden = self.embedding(own(input_ids))
        assert hidden is not None
        places = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        positions = places if position_ids is None else position_ids
        # From whole rows, because some kinds of RoPE scale by the largest position.
        angles = tuple(own(part).contiguous() for part in self.rotary(hidden, positions))
        kernels = self._prepare_kernels((places - positions).expand_as(input_ids), places)

        hidden = self.tensor_split.enter(hidden)
        for block in self.blocks:
            hidden = block(
                hidden,
                position_embeddings=angles,
                kernels_by_window=kernels,
                context_split=self.context_split,
            )
        if self.norm is None:
            return self.tensor_split.leave(hidden)
        hidden = self.norm(hidden)
        return self.tensor_split.loss(self.fused_loss, hidden, self.head.weight, own(labels))

    def _prepare_kernels(self, document_starts: Tensor, places: Tensor) -> dict[int | None, Attend]:
        queries = self.context_split.queries
        layout = (queries(document_starts).contiguous(), queries(places)[0], places.shape[1])
        return {
            window: prepare_attention(kernel, Visibility(*layout, window))
            for window, kernel in self.kernels_by_window.items()
        }
