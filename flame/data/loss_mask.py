"""A token that carries no loss is held as ~id, which is negative.

The mask thus stays with its token through cutting, packing, mixing and shards, at no cost to
documents that have none. `collate` turns it into labels.
"""

import numpy as np


def with_mask(ids: np.ndarray, has_loss: np.ndarray) -> np.ndarray:
    signed = ids.astype(np.int32)
    return np.where(has_loss, signed, ~signed)


def plain_ids(tokens: np.ndarray) -> np.ndarray:
    return np.where(tokens < 0, ~tokens, tokens)
