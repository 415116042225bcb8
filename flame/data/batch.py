"""A replica's rows of one step."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import xxhash

from flame.data.loss_mask import plain_ids

IGNORED_LABEL = -100


@dataclass(frozen=True)
class RowImage:
    """Where an image's tokens are in its row, and the model's inputs for it."""

    start: int
    end: int
    tiles: dict[str, np.ndarray]
    digest: bytes


@dataclass(frozen=True)
class Row:
    # Marked as in `loss_mask`. With images, a row may be short until it is collated.
    tokens: np.ndarray
    piece_starts: list[int]
    source_tokens: dict[str, int]
    images: Sequence[RowImage] = ()


@dataclass(frozen=True)
class Batch:
    # int64 [rows, seq_len]: input_ids, labels (already shifted), and position_ids under varlen.
    # With images, also a ragged array of tiles for each of the model's image inputs.
    arrays: dict[str, np.ndarray]
    # The labels that carry loss.
    weight: int
    # The replicas' digests add up, mod 2**64, to one that is the same on every layout.
    digest: int
    source_tokens: dict[str, int]
    # Each row's place in the step's global batch.
    places: tuple[int, ...] = ()
    # Malformed records skipped so far; the replicas' counts add up to the run's.
    bad_records: int = 0


def collate(
    rows: dict[int, Row], seq_len: int, varlen: bool, sources: Sequence[str], bad_records: int
) -> Batch:
    """Stack rows, which are given by their place in the step."""
    # One allocation, which malloc then keeps for the next batch. Three are faulted in each time.
    input_ids, labels, *positions = np.empty((2 + varlen, len(rows), seq_len), dtype=np.int64)
    source_tokens = dict.fromkeys(sources, 0)
    by_row = [row.piece_starts if varlen else [0] for row in rows.values()]
    starts = np.fromiter(chain.from_iterable(by_row), dtype="<i4")
    digest, hashed = 0, 0
    for index, (place, row) in enumerate(rows.items()):
        input_ids[index] = row.tokens
        hasher = xxhash.xxh3_64(row.tokens.astype("<i4", copy=False).data, seed=place)
        if varlen:
            hasher.update(starts.data[hashed : (hashed := hashed + len(row.piece_starts))])
        digest += hasher.intdigest()
        for source, count in row.source_tokens.items():
            source_tokens[source] += count

    firsts = starts + np.repeat(np.arange(len(rows)) * seq_len, list(map(len, by_row)))
    lengths = np.diff(firsts, append=input_ids.size)
    labels[:, :-1] = input_ids[:, 1:]
    labels.reshape(-1)[firsts + lengths - 1] = IGNORED_LABEL
    weight = input_ids.size - len(starts)
    if input_ids.min(initial=0) < 0:
        input_ids[:] = plain_ids(input_ids)
        labels[labels < 0] = IGNORED_LABEL
        weight = int(np.count_nonzero(labels != IGNORED_LABEL))
    arrays = {"input_ids": input_ids, "labels": labels}
    if varlen:
        piece_starts = np.repeat(starts, lengths).reshape(input_ids.shape)
        columns = np.arange(seq_len, dtype=np.int32)
        arrays["position_ids"] = np.subtract(columns, piece_starts, out=positions[0])
    return Batch(arrays, weight, digest % 2**64, source_tokens, tuple(rows), bad_records)
