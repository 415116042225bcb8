"""A document as ids, with the tiles of its images."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import xxhash
from PIL import Image

from flame.config.data import DataConfig
from flame.data.formats.pictures import decode_image
from flame.data.formats.records import Document, Malformed
from flame.data.loss_mask import plain_ids
from flame.data.sources.storage import DataFile
from flame.data.stream.packer import longest_piece
from flame.data.stream.packing import tokenise
from flame.data.tokenizers.tokenizer import without_surrogates
from flame.errors import UserError
from flame.tasks.vision.data.encoder import ImageEncoder, Tiles
from flame.tasks.vision.data.image_files import read_image_file
from flame.tasks.vision.data.records import ImagePath, ImageText
from flame.tasks.vision.data_config import ImageDataConfig


@dataclass(frozen=True)
class EncodedImage:
    ids: np.ndarray
    tiles: Tiles
    digest: bytes


@dataclass
class ImageSpan:
    """Where an image's ids are among its sample's."""

    start: int
    end: int
    held: EncodedImage | None
    encode: Callable[[], EncodedImage]

    def take(self) -> EncodedImage:
        held, self.held = self.held, None
        return held or self.encode()


@dataclass(frozen=True)
class Sample:
    ids: np.ndarray
    images: list[ImageSpan]

    def __len__(self) -> int:
        return len(self.ids)


class SampleEncoder:
    def __init__(self, config: DataConfig, images: ImageDataConfig, encoder: ImageEncoder) -> None:
        self.config, self.images, self._encoder = config, images, encoder
        self.tokenizer = tokenizer = encoder.tokenizer
        self._opening = [tokenizer.bos_id] if tokenizer.adds_bos else []
        # An image needs a token after it, to be of any use.
        self._most_ids = longest_piece(config) - len(self._opening) - 1
        ids, self.no_tiles = probe(encoder)
        if len(ids) > self._most_ids:
            raise UserError(f"{self._too_long(len(ids)).capitalize()}.")

    def encode(self, document: Document) -> Sample:
        """Raises Malformed for one that must be skipped."""
        if not isinstance(document, ImageText):
            return Sample(self._checked(tokenise(self.tokenizer, [document])[0]), [])
        runs = [np.array(self._opening, dtype=np.int32)]
        spans: list[ImageSpan] = []
        for part in document.parts:
            if isinstance(part, str):
                runs.append(self._checked(self._text_ids(part, follows_image=bool(spans))))
                continue
            encode = partial(self._image, part, document.origin.file)
            image, start = encode(), sum(map(len, runs))
            # Tiles are large, so those beyond a row's worth are made again when their row comes.
            is_early = len(spans) < self.images.max_images_per_row and start < self.config.seq_len
            held = image if is_early else None
            spans.append(ImageSpan(start, start + len(image.ids), held, encode))
            runs.append(image.ids)
        return Sample(np.concatenate([*runs, [self.tokenizer.eos_id]], dtype=np.int32), spans)

    def _text_ids(self, text: str, follows_image: bool) -> np.ndarray:
        if follows_image:
            return np.asarray(self._encoder.encode_after_image(without_surrogates(text)), np.int32)
        return self.tokenizer.encode_documents([text])[0][len(self._opening) : -1]

    def _checked(self, ids: np.ndarray) -> np.ndarray:
        if (plain_ids(ids) == self._encoder.image_token_id).any():
            raise Malformed(f"its text holds the image token, {self._encoder.image_token_id}")
        return ids

    def _image(self, part: bytes | ImagePath | np.ndarray, file: DataFile) -> EncodedImage:
        if isinstance(part, ImagePath):
            part = read_image_file(part, file, int(self.config.max_record_mib * 2**20))
        if isinstance(part, bytes):
            image = decode_image(part, self.images.max_image_pixels, "vision.max_image_pixels")
        else:
            image = Image.fromarray(part)
        try:
            ids, tiles = self._encoder.encode_image(image)
        except MemoryError:
            raise
        except Exception as error:  # Processors refuse odd shapes, each in its own way.
            size = f"{image.width} x {image.height}"
            raise Malformed(f"the processor refuses its image of {size} ({error})") from error
        if len(ids) > self._most_ids:
            raise Malformed(self._too_long(len(ids)))
        hasher = xxhash.xxh3_64()
        for name in sorted(tiles):
            hasher.update(np.ascontiguousarray(tiles[name]).data)
        return EncodedImage(ids, tiles, hasher.digest())

    def _too_long(self, count: int) -> str:
        longest = longest_piece(self.config)
        key = "seq_len" if longest == self.config.seq_len else "context_len"
        return (
            f"an image takes {count} tokens, which leaves no room for text in training.{key} "
            f"({longest}); raise that, or have the processor make fewer tiles"
        )


def probe(encoder: ImageEncoder) -> tuple[np.ndarray, Tiles]:
    """The ids of a small square image, and the arrays of a row without images."""
    ids, tiles = encoder.encode_image(Image.new("RGB", (64, 64)))
    return ids, {name: array[:0].copy() for name, array in tiles.items()}
