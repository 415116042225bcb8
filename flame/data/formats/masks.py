"""The fields beside a record's ids that say which are padding, and which carry loss."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from flame.data.formats.records import Malformed
from flame.data.loss_mask import with_mask

LABELS, PADDING, POSITIONS = "labels", "attention_mask", "position_ids"
# As transformers, TRL, Megatron and OLMo name them. 1 is a token that carries loss.
_LOSS_MASK = re.compile(r"(loss|labels?|completion|assistant|response)_masks?|loss_weights?")
_ANY_MASK = re.compile(r"(?!special_tokens_mask)(.*_)?masks?")


def _spelt(name: str) -> str:
    return name.strip().lower()


@lru_cache(1024)
def is_mask_field(name: str) -> bool:
    return is_loss_field(name) or _spelt(name) in (PADDING, POSITIONS)


def is_loss_field(name: str) -> bool:
    name = _spelt(name)
    is_mask = _LOSS_MASK.fullmatch(name) or _ANY_MASK.fullmatch(name)
    return name == LABELS or (bool(is_mask) and name != PADDING)


def mask_fields(names: Iterable[str]) -> list[str]:
    return list(filter(is_mask_field, names))


def apply_masks(ids: np.ndarray, fields: Mapping[str, Any]) -> np.ndarray | None:
    """Without padding, and marked as in `loss_mask`. None if no token carries loss."""
    columns = {
        _spelt(name): _column(name, value, len(ids))
        for name, value in fields.items()
        # A single label is a class, and no mask.
        if isinstance(value, list | np.ndarray) or (value and _spelt(name) != LABELS)
    }
    if (padding := columns.pop(PADDING, None)) is not None:
        is_real = _switches(PADDING, padding)
        ids, columns = ids[is_real], {name: column[is_real] for name, column in columns.items()}
    if (np.diff(columns.pop(POSITIONS, [])) != 1).any():
        raise Malformed(
            f"{POSITIONS} restarts, so it holds several documents (give each as a record, and set "
            "training.varlen)"
        )
    labels, has_loss = columns.pop(LABELS, None), np.ones(len(ids), dtype=bool)
    for name, column in columns.items():
        if not _LOSS_MASK.fullmatch(name):
            raise Malformed(
                f"flame cannot tell what {name} masks (rename it to loss_mask if 1 means loss, "
                "or remove it)"
            )
        has_loss &= _switches(name, column)
    if labels is not None:
        ids, has_loss = _with_labels(ids, labels, has_loss)
    if not has_loss.any():
        return None
    return ids if has_loss.all() else with_mask(ids, has_loss)


def _with_labels(
    ids: np.ndarray, labels: np.ndarray, has_loss: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    is_given = labels >= 0
    if (labels == ids)[is_given].all():
        return ids, has_loss & is_given
    if not (labels[:-1] == ids[1:])[is_given[:-1]].all():
        raise Malformed(
            f"{LABELS} are neither its ids nor the ids that follow them, so they are not of "
            "next-token prediction"
        )
    # Each label is the next token's, and the last is a token that the ids do not have.
    ids = np.append(ids, labels[-1:][is_given[-1:]].astype(np.int64))
    return ids, np.append(False, has_loss & is_given)[: len(ids)]


def _column(name: str, value: Any, length: int) -> np.ndarray:
    try:
        column = np.asarray(value)
    except ValueError:
        column = np.empty(0)
    if column.shape != (length,) or column.dtype.kind not in "biuf":
        raise Malformed(f"{name} is not a list of {length} numbers, one for each id")
    return column


def _switches(name: str, column: np.ndarray) -> np.ndarray:
    if ((column != 0) & (column != 1)).any():
        raise Malformed(f"{name} holds other values than 0 and 1")
    return column == 1
