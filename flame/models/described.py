"""flame's own forward pass, for the architectures that a `Family` describes.

`family_of` finds a built model's Family, and `DescribedPart` calls the library's embedding, blocks
and norm by it. Parallelism reaches a part only through its two splits, which by default split
nothing.
"""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from flame.errors import UserError
from flame.families.family import FAMILIES, FLA_FAMILIES, Family
from flame.families.shape import Shape
from flame.families.splitting import Counted
from flame.kernels.attention import Attend, Kernel, Visibility, prepare_attention
from flame.kernels.loss import FusedLoss
from flame.models.documents import row_bounds, spanning_ranks
from flame.models.libraries import package_of
from flame.models.mtp import Lookahead
from flame.models.splits import ContextSplit, HeadLoss, TensorSplit

# On a custom model's class: a Family, or a dict of its fields, which needs no import of flame.
FAMILY_ATTRIBUTE = "flame_family"
# The `attn_implementation` under which transformers calls flame's kernels.
ATTENTION_NAME = "flame"


def family_of(model: PreTrainedModel) -> Family | None:
    """The Family of a stock or fla model's type, or the one that a custom model declares."""
    known = {"transformers": FAMILIES, "fla": FLA_FAMILIES}.get(package_of(type(model)))
    if known is not None:
        return known.get(model.config.model_type)
    declared = getattr(model, FAMILY_ATTRIBUTE, None)
    try:
        family = (
            declared if declared is None or isinstance(declared, Family) else Family(**declared)
        )
        if family is not None:
            _check_paths(model, family)
    except (TypeError, AttributeError) as error:
        raise UserError(f"{type(model).__name__}.{FAMILY_ATTRIBUTE} is wrong: {error}") from error
    return family


def _check_paths(model: Any, family: Family) -> None:
    for path in (family.embedding, family.rotary, family.norm, family.head):
        model.get_submodule(path or "")
    blocks = model.get_submodule(family.blocks)
    found = {name for b in blocks for name, _ in (*b.named_modules(), *b.named_parameters())}
    for path in (*family.mixers, *family.column_split, *family.row_split):
        if path not in found:
            raise AttributeError(f"no block has a part named {path}.")


def custom_shape(config: PretrainedConfig) -> Shape:
    """The sizes of a custom model that has a Family.

    Its config must have Llama's names for sizes, and Mistral's or Qwen's for windows.
    """
    fields = {"sliding_window": None, "num_key_value_heads": None} | config.to_dict()
    for name in ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"):
        fields[name] = getattr(config, name, None)
    if fields.get("layer_types"):
        return Shape.from_fields(fields | {"model_type": "qwen2", "use_sliding_window": True})
    return Shape.from_fields(fields | {"model_type": "mistral"})


def block_costs(model: Any, family: Family) -> Counted:
    """The number of a model's blocks, their mean size and the head's, to balance a pipeline."""
    blocks = model.get_submodule(family.blocks)
    mean = sum(parameter.numel() for parameter in blocks.parameters()) // len(blocks)
    return Counted(len(blocks), mean, model.get_submodule(family.head).weight.numel())


class Inserted(NamedTuple):
    """Vectors that take the place of some tokens' embeddings."""

    vectors: Tensor
    # For each token of the whole rows, its vector's number counted from 1, or 0 if it has none.
    numbers: Tensor


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    kernels_by_window: dict[int | None, Attend] | None = None,
    context_split: ContextSplit | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if others.get("softcap") or others.get("s_aux") is not None:
        raise NotImplementedError("A Family's attention has no soft cap and no sinks.")
    if kernels_by_window is None or context_split is None:  # A user has called the model itself.
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling)
    kernel = kernels_by_window[sliding_window]
    output = context_split.attend(kernel, query, key, value, scale=scaling, dropout=dropout)
    return output.transpose(1, 2), None


AttentionInterface.register(ATTENTION_NAME, _attention)
AttentionMaskInterface.register(ATTENTION_NAME, sdpa_mask)


class DescribedPart(nn.Module):
    """Runs some consecutive blocks, with the embedding or the head if they are next.

    It returns hidden states, or as the last part this rank's share of the summed loss.
    """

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
        self.rotary = model.get_submodule(family.rotary) if family.rotary else None
        self.blocks = nn.ModuleList(every_block[index] for index in blocks)
        self.norm = model.get_submodule(family.norm) if is_last else None
        self.head_loss = HeadLoss(model.get_submodule(family.head), fused_loss) if is_last else None
        self.family, self.own_kernels = family, family.own_kernels
        self.kernels_by_window = kernels_by_window
        self.context_split = ContextSplit()
        self.tensor_split = TensorSplit()
        self.lookahead: Lookahead | None = None

    @property
    def head(self) -> Any:
        return self.head_loss and self.head_loss.head

    def forward(
        self,
        hidden: Tensor | None = None,
        *,
        input_ids: Tensor,
        labels: Tensor,
        position_ids: Tensor | None = None,
        inserted: Inserted | None = None,
        document_starts: np.ndarray | None = None,
    ) -> Tensor:
        """Run on `hidden` from the part before. The keywords hold whole rows on every rank."""
        watching: Any = self.lookahead.watching() if self.lookahead else nullcontext([])
        with watching as calls:
            hidden = self.hidden_states(hidden, input_ids, position_ids, inserted, document_starts)
        if self.head_loss is None:
            hidden = self.tensor_split.leave(hidden)
            return (
                hidden.reshape(len(input_ids), -1, hidden.shape[-1]) if self.own_kernels else hidden
            )
        own_labels = self.context_split.own(labels.reshape(len(hidden), -1))
        loss = self.head_loss(hidden, own_labels, self.tensor_split)
        if self.lookahead is None:
            return loss
        rows, splits = (input_ids, labels, position_ids), (self.context_split, self.tensor_split)
        return self.lookahead(loss, hidden, calls[0], rows, *splits)

    def hidden_states(
        self,
        hidden: Tensor | None,
        input_ids: Tensor,
        position_ids: Tensor | None,
        inserted: Inserted | None = None,
        document_starts: np.ndarray | None = None,
    ) -> Tensor:
        """The hidden states that go into the head, or on to the next part."""
        is_split = position_ids is not None or self.context_split.group is not None
        inputs: dict[str, Any] = {}
        if self.own_kernels and is_split:
            bounds = row_bounds(input_ids, position_ids, document_starts)
            inputs["cu_seqlens"] = spanning_ranks(bounds, self.context_split)
            # Such kernels take packed rows as a single one.
            input_ids = input_ids.reshape(1, -1)
            hidden = None if hidden is None else hidden.flatten(0, 1)[None]
        if self.embedding is not None:
            hidden = self.embedding(self.context_split.own(input_ids))
        assert hidden is not None
        if inserted is not None:
            hidden = self._with_inserted(hidden, inserted)
        if not self.own_kernels:
            inputs = self._block_inputs(hidden, input_ids, position_ids, document_starts)
        hidden = self.tensor_split.enter(hidden)
        for block in self.blocks:
            output = block(hidden, **inputs)
            hidden = output[0] if isinstance(output, tuple) else output
        return hidden if self.norm is None else self.norm(hidden)

    def _with_inserted(self, hidden: Tensor, inserted: Inserted) -> Tensor:
        """The embeddings, with the inserted vectors in their tokens' places.

        A lookup has shapes that the host knows, and gives an unused vector a zero gradient.
        """
        numbers = self.tensor_split.own(self.context_split.own(inserted.numbers))
        found = F.embedding(numbers, F.pad(inserted.vectors, (0, 0, 1, 0)), padding_idx=0)
        return torch.where(numbers[..., None] > 0, found, hidden)

    def _block_inputs(
        self,
        hidden: Tensor,
        input_ids: Tensor,
        position_ids: Tensor | None,
        document_starts: np.ndarray | None,
    ) -> dict[str, Any]:
        places = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        positions = places if position_ids is None else position_ids
        bounds = None
        if "varlen" in self.kernels_by_window.values():
            bounds = row_bounds(input_ids, position_ids, document_starts)
        kernels = self._prepare_kernels((places - positions).expand_as(input_ids), places, bounds)
        inputs: dict[str, Any] = {"kernels_by_window": kernels, "context_split": self.context_split}
        if self.rotary is not None:
            # From whole rows, because some kinds of RoPE scale by the largest position.
            angles = map(self.context_split.own, self.rotary(hidden, positions))
            inputs["position_embeddings"] = tuple(part.contiguous() for part in angles)
        return inputs

    def _prepare_kernels(
        self, document_starts: Tensor, places: Tensor, bounds: Tensor | None
    ) -> dict[int | None, Attend]:
        queries = self.context_split.queries
        layout = (queries(document_starts).contiguous(), queries(places)[0], places.shape[1])
        return {
            window: prepare_attention(kernel, Visibility(*layout, window, bounds))
            for window, kernel in self.kernels_by_window.items()
        }
