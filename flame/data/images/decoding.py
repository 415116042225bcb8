"""From an image file's bytes to upright RGB pixels."""

import errno
import io
import os
import stat
from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from flame.data.formats.records import ImagePath, Malformed
from flame.data.spec import is_url
from flame.data.storage import DataFile
from flame.errors import FlameError

# Pillow knows more, and hands some of them to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
# Processors enlarge the short side, which turns a web page's spacer into gigabytes.
MOST_ELONGATION = 200


def decode_image(content: bytes, most_pixels: int) -> Image.Image:
    """The format is told by the content. Transparent parts become white."""
    too_large = f"more pixels than vision.max_image_pixels ({most_pixels:,})"
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > most_pixels:
            raise Malformed(f"its image of {image.width} x {image.height} has {too_large}")
        if max(image.size) > MOST_ELONGATION * min(image.size):
            raise Malformed(f"its image of {image.width} x {image.height} is only a strip")
        image.load()
        with suppress(Exception):  # Cameras write all sorts of EXIF, and the pixels are sound.
            ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image)
    except Image.DecompressionBombError:
        raise Malformed(f"its image has {too_large}") from None
    except UnidentifiedImageError:
        raise Malformed(f"its image is broken, or is none of {', '.join(FORMATS)}") from None
    except (Malformed, MemoryError):
        raise
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise Malformed(f"its image is broken ({error})") from None


def read_image_file(image: ImagePath, named_in: DataFile, largest: int) -> bytes:
    name = image.path.strip()
    if is_url(name) or named_in.remote:
        raise Malformed(
            f"its image {name.partition('?')[0][:100]} is not a local file (download the images, "
            "or pack them into shards or Parquet)"
        )
    folder = os.path.dirname(named_in.location)
    # A table that was made on Windows has backslashes.
    paths = (os.path.join(folder, spelling) for spelling in (name, name.replace("\\", "/")))
    try:
        if (path := next(filter(_is_file, paths), None)) is None:
            raise Malformed(f"its image {name[:200]} does not exist")
        if os.path.getsize(path) > largest:
            raise Malformed(f"its image {name} is larger than training.max_record_mib")
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        # Skipping here would make the rows depend on a disk's bad moment.
        raise FlameError(f"Cannot read {os.path.join(folder, name)}: {error.strerror}.") from error


def _is_file(path: str) -> bool:
    """Unlike os.path.isfile, it does not take a failure for an answer."""
    try:
        return "\0" not in path and stat.S_ISREG(os.stat(path).st_mode)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            return False
        raise


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, and not scale it.
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
