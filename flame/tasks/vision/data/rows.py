"""Placing samples in rows, and stacking such rows into a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from flame.config.data import DataConfig
from flame.data.stream.batch import IGNORED_LABEL, Batch, Row, collate
from flame.data.stream.packer import RowBuilder, longest_piece
from flame.data.stream.ragged import ragged
from flame.data.tokenizers.tokenizer import Tokenizer
from flame.tasks.vision.data.encoder import Tiles
from flame.tasks.vision.data.samples import ImageSpan, Sample


@dataclass(frozen=True)
class RowImage:
    """Where an image's tokens are in its row, and the model's inputs for it."""

    start: int
    end: int
    tiles: Tiles
    digest: bytes


def place(sample: Sample, offset: int, row: RowBuilder, most_images: int, opening: int) -> int:
    """Add a sample's next piece, or close the row. `opening` is 1 if it begins with BOS."""
    size, spans, images = len(sample.ids), sample.images, row.attachments
    is_kept_together = len(spans) == 1 or (size <= row.longest and len(spans) <= most_images)
    lacks_room = min(size, row.longest) > row.room or len(images) + len(spans) > most_images
    end = min(size, offset + row.room, offset + row.longest)
    inside: list[ImageSpan] = []
    for span in spans:
        if offset <= span.start < end:
            # An image goes with at least one token after it, or waits for the next piece.
            if span.end >= end or len(images) + len(inside) == most_images:
                end = span.start
                break
            inside.append(span)
    waits_whole = spans and offset == 0 and (end == opening or (is_kept_together and lacks_room))
    if end == offset or waits_whole:
        row.room = 0
        return offset
    shift = row.length - row.room - offset
    for span in inside:
        image = span.take()
        images.append(RowImage(span.start + shift, span.end + shift, image.tiles, image.digest))
    row.add(sample.ids[offset:end])
    return end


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
    padded = {
        at: row.padded(config.seq_len, longest_piece(config), padding) for at, row in rows.items()
    }
    batch = collate(padded, config.seq_len, config.varlen, sources, bad_records)
    labels, digest = batch.arrays["labels"], batch.digest
    for index, (at, row) in enumerate(rows.items()):
        # Labels are shifted: the one before a token is that token's.
        labels[index, max(len(row.tokens) - 1, 0) :] = IGNORED_LABEL
        for image in row.attachments:
            labels[index, max(image.start - 1, 0) : image.end - 1] = IGNORED_LABEL
        digest += xxhash.xxh3_64_intdigest(b"".join(image.digest for image in row.attachments), at)
    for name, empty in no_tiles.items():
        batch.arrays[name] = ragged(
            [
                np.concatenate([empty, *(i.tiles[name] for i in row.attachments)])
                for row in rows.values()
            ]
        )
    weight = int(np.count_nonzero(labels != IGNORED_LABEL))
    return replace(batch, weight=weight, digest=digest % 2**64)
