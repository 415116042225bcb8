"""Making a model agree with its tokenizer."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from flame.data.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def _as_list(ids: Any) -> list[int]:
    return [] if ids is None else list(ids) if isinstance(ids, list | tuple) else [ids]


def fit_to_tokenizer(config: PretrainedConfig, tokenizer: Tokenizer) -> set[int]:
    """Grow the vocabulary and adopt the tokenizer's special ids. Returns every BOS and EOS id."""
    text = config.get_text_config()
    if tokenizer.vocab_size > text.vocab_size:
        logger.info(
            "The tokenizer has %d ids and the model %d: growing the model's vocabulary to %d.",
            tokenizer.vocab_size,
            text.vocab_size,
            tokenizer.vocab_size,
        )
        text.vocab_size = tokenizer.vocab_size
    boundaries: set[int] = set()
    for field, token in (("bos_token_id", tokenizer.bos_id), ("eos_token_id", tokenizer.eos_id)):
        declared = _as_list(getattr(text, field, None))
        boundaries.update(declared, _as_list(token))
        # Otherwise the export would not stop at the EOS that it was trained on.
        if token is not None and token not in declared:
            setattr(text, field, token)
    return boundaries


def free_padding_row(model: PreTrainedModel, boundaries: set[int]) -> None:
    """A pad id that is also BOS or EOS would hold that token's embedding at zero for good."""
    embedding = model.get_input_embeddings()
    if isinstance(embedding, nn.Embedding) and embedding.padding_idx in boundaries:
        embedding.padding_idx = None


def vocabulary_tensors(model: PreTrainedModel) -> set[str]:
    """The names of the parameters that have a row for each id."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    owned = {id(parameter) for end in ends if end is not None for parameter in end.parameters()}
    return {name for name, parameter in model.named_parameters() if id(parameter) in owned}


def with_rows(stored: Tensor, rows: int) -> Tensor:
    """New ids start at the mean of the old, so that they barely change what the model predicts."""
    mean = stored.float().mean(0, keepdim=True)
    return torch.cat([stored.float(), mean.expand(rows - len(stored), *stored.shape[1:])])
