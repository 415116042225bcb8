"""What the loader needs of a model's processor."""

from typing import TYPE_CHECKING, Protocol

import numpy as np

from flame.data.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

# The model's inputs for images, such as pixel_values, each with one entry a tile on axis 0.
Tiles = dict[str, np.ndarray]


class ImageEncoder(Protocol):
    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def fingerprint(self) -> str:
        """Equal for processors that give the same ids and tiles."""

    @property
    def image_token_id(self) -> int:
        """The id that the model replaces with an image's features, so no text may hold it."""

    def encode_image(self, image: "Image") -> tuple[np.ndarray, Tiles]:
        """All the ids that stand for an RGB image, markers included, and its tiles.

        Threads call it at the same time. Only the number of tiles may differ between images.
        """

    def encode_after_image(self, text: str) -> np.ndarray:
        """The ids of text that follows an image, where some tokenizers add no leading space."""
