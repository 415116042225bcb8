"""The keys of `[vision]` that decide how samples with images are read and packed."""

from dataclasses import dataclass

from flame.config.option import option

# Pillow warns of any larger image, whatever limit its caller has.
MOST_PIXELS = 89_478_485


@dataclass(frozen=True, kw_only=True)
class ImageDataConfig:
    max_images_per_row: int = option(8, "The most images in a row.", at_least=1)
    max_image_pixels: int = option(
        64_000_000,
        "A larger image is not decoded, and its sample counts as malformed.",
        at_least=1,
        at_most=MOST_PIXELS,
    )
    image_field: str | None = option(
        None,
        "The field, column or shard member with a sample's image. "
        "Unset or absent: image, images or file_name; in a shard, its one image.",
    )
