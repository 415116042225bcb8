"""The stream of rows with images. Lanes, mixing and positions are those of text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flame.config.data import DataConfig
from flame.config.images import ImageDataConfig
from flame.data.batch import Batch, Row
from flame.data.images.encoder import ImageEncoder
from flame.data.images.feed import ImageFeed
from flame.data.images.rows import collate_images, padding_id
from flame.data.images.samples import SampleEncoder, probe
from flame.data.images.sources import ImageSourceOpener
from flame.data.lanes import Cursor, Feed, Ingredient
from flame.data.opening import SourceOpener
from flame.data.packing import Packing
from flame.data.source import Source
from flame.data.stream import Stream, open_packed_stream


def open_image_stream(
    config: DataConfig,
    images: ImageDataConfig,
    encoder: ImageEncoder,
    *,
    global_rows: int,
    replica: int = 0,
    replicas: int = 1,
    state: dict[str, Any] | None = None,
) -> Stream:
    packing = ImagePacking(config, images, encoder)
    return open_packed_stream(packing, global_rows, replica, replicas, state)


def weightless_image_rows(
    config: DataConfig, encoder: ImageEncoder, count: int
) -> dict[str, np.ndarray]:
    """Rows of padding, with no tiles."""
    rows = dict.fromkeys(range(count), Row(np.empty(0, dtype=np.int32), [], {}))
    padding = padding_id(encoder.tokenizer, encoder.image_token_id)
    return collate_images(rows, config, padding, probe(encoder)[1], [], 0).arrays


class ImagePacking(Packing):
    """An image is never cut, so a row may end in padding."""

    def __init__(self, config: DataConfig, images: ImageDataConfig, encoder: ImageEncoder) -> None:
        super().__init__(config, encoder.tokenizer)
        self._images, self._encoder = images, encoder
        self.samples = SampleEncoder(config, images, encoder)

    def describe(self) -> dict[str, str]:
        return super().describe() | {"images": self._encoder.fingerprint}

    def opener(self, lanes: int) -> SourceOpener:
        return ImageSourceOpener(self.config, self.tokenizer, lanes, self._images)

    def is_ready(self, source: Source) -> bool:
        return False

    def feed(self, ingredient: Ingredient, lane: int, lanes: int, cursor: Cursor) -> Feed:
        return ImageFeed(ingredient, self.samples, lane, lanes, cursor)

    def collate(self, rows: dict[int, Row], sources: Sequence[str], bad_records: int) -> Batch:
        padding = padding_id(self.tokenizer, self._encoder.image_token_id)
        no_tiles = self.samples.no_tiles
        return collate_images(rows, self.config, padding, no_tiles, sources, bad_records)
