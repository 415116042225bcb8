"""Placing samples in rows, and stacking such rows into a batch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xxhash

from flame.config.data import DataConfig
from flame.data.batch import IGNORED_LABEL, Batch, Row, RowImage, collate
from flame.data.images.encoder import Tiles
from flame.data.images.samples import ImageSpan, Sample
from flame.data.lanes import Draft, longest_piece
from flame.data.ragged import ragged
from flame.data.tokenizer import Tokenizer


def place(sample: Sample, offset: int, draft: Draft, most_images: int, opening: int) -> int:
    """Add what fits of a sample, from an offset on, and give the offset after that.

    If some is left, the row is closed. `opening` is 1 if the sample begins with BOS.
    """
    size, spans = len(sample.ids), sample.images
    is_kept_together = len(spans) == 1 or (size <= draft.longest and len(spans) <= most_images)
    if spans and offset == 0 and is_kept_together:
        lacks_room = min(size, draft.longest) > draft.room
        if lacks_room or len(draft.images) + len(spans) > most_images:
            draft.room = 0
    while offset < size and draft.room:
        end = min(size, offset + draft.room, offset + draft.longest)
        inside: list[ImageSpan] = []
        for span in spans:
            if offset <= span.start < end:
                # An image goes with at least one token after it, or waits for the next piece.
                if span.end >= end or len(draft.images) + len(inside) == most_images:
                    end = span.start
                    break
                inside.append(span)
        if end == offset or (spans and offset == 0 and end == opening):
            draft.room = 0
            break
        shift = draft.length - draft.room - offset
        for span in inside:
            image = span.take()
            draft.images.append(
                RowImage(span.start + shift, span.end + shift, image.tiles, image.digest)
            )
        draft.add(sample.ids[offset:end])
        offset = end
    return offset


def padding_id(tokenizer: Tokenizer, image_token_id: int) -> int:
    pad = tokenizer.pad_id
    return tokenizer.eos_id if pad is None or pad == image_token_id else pad


def collate_images(
    rows: dict[int, Row],
    config: DataConfig,
    padding: int,
    no_tiles: Tiles,
    sources: Sequence[str],
    bad_records: int,
) -> Batch:
    padded = {at: _padded(row, config, padding) for at, row in rows.items()}
    batch = collate(padded, config.seq_len, config.varlen, sources, bad_records)
    labels, digest = batch.arrays["labels"], batch.digest
    for index, (at, row) in enumerate(rows.items()):
        # Labels are shifted: the one before a token is that token's.
        labels[index, max(len(row.tokens) - 1, 0) :] = IGNORED_LABEL
        for image in row.images:
            labels[index, max(image.start - 1, 0) : image.end - 1] = IGNORED_LABEL
        digest += xxhash.xxh3_64_intdigest(b"".join(image.digest for image in row.images), at)
    for name, empty in no_tiles.items():
        batch.arrays[name] = ragged(
            [np.concatenate([empty, *(i.tiles[name] for i in row.images)]) for row in rows.values()]
        )
    weight = int(np.count_nonzero(labels != IGNORED_LABEL))
    return replace(batch, weight=weight, digest=digest % 2**64)


def _padded(row: Row, config: DataConfig, padding: int) -> Row:
    used, length = len(row.tokens), config.seq_len
    tokens = np.full(length, padding, dtype=np.int32)
    tokens[:used] = row.tokens
    starts = [*row.piece_starts, *range(used, length, longest_piece(config))]
    return Row(tokens, starts, row.source_tokens)
