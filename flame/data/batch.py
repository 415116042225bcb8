"""A replica's rows of one step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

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
    # With images, a row may be short until it is collated.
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
    input_ids = np.empty((len(rows), seq_len), dtype=np.int64)
    source_tokens = dict.fromkeys(sources, 0)
    digest = 0
    starts: list[np.ndarray] = []
    for index, (place, row) in enumerate(rows.items()):
        input_ids[index] = row.tokens
        hasher = xxhash.xxh3_64(row.tokens.astype("<i4", copy=False).data, seed=place)
        starts.append(np.array(row.piece_starts if varlen else [0], dtype="<i4"))
        if varlen:
            hasher.update(starts[-1].data)
        digest += hasher.intdigest()
        for source, count in row.source_tokens.items():
            source_tokens[source] += count

    bounds = np.concatenate([*starts, [input_ids.size]], dtype=np.int64)
    bounds[:-1] += np.repeat(np.arange(len(rows)) * seq_len, [len(each) for each in starts])
    labels = np.empty_like(input_ids)
    labels[:, :-1] = input_ids[:, 1:]
    labels.reshape(-1)[bounds[1:] - 1] = IGNORED_LABEL
    arrays = {"input_ids": input_ids, "labels": labels}
    if varlen:
        positions = np.ones(input_ids.size, dtype=np.int64)
        positions[bounds[:-1]] = 1 - np.diff(bounds[:-1], prepend=-1)
        np.cumsum(positions, out=positions)
        arrays["position_ids"] = positions.reshape(input_ids.shape)
    weight = input_ids.size - (len(bounds) - 1)
    return Batch(arrays, weight, digest % 2**64, source_tokens, tuple(rows), bad_records)
