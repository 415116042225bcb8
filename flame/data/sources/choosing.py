"""Which of the files in a folder are its data, and which only lie beside it."""

import posixpath
import re

from flame.data.sources.spec import SHARD_FORMAT, file_format
from flame.errors import UserError

IMAGE_EXTENSIONS = {
    *("jpg", "jpeg", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff"),
    # Not decoded, but known, so that their captions are not taken for text alone.
    *("avif", "heic", "jxl", "ppm", "svg"),
}
_METADATA = re.compile(r"metadata\.(jsonl|json|csv|tsv|parquet)(\.\w+)?", re.IGNORECASE)
# What img2dataset and its like write beside each shard.
_SIDECAR = re.compile(r"(\.parquet|(_stats)?\.json)$")


def data_names(
    names: list[str], forced: str | None, is_pattern: bool, with_media: bool, image: str | None
) -> list[str]:
    """`image` is one of the image files that are there, if any is."""
    if forced:
        fitting = [name for name in names if file_format(name) == forced]
        unknown = [name for name in names if file_format(name) in (forced, None)]
        return (unknown if is_pattern else fitting) or names
    known = shards_or_rest([name for name in names if file_format(name)], with_media)
    is_text = all(file_format(name) == "text" for name in known)
    if with_media and image:
        if metadata := list(filter(is_metadata_name, known)):
            return metadata
        if is_text:
            raise UserError(
                f"There are images, such as {image}, but no metadata file. Add a metadata.jsonl "
                "or metadata.csv with the fields file_name and text."
            )
    return known if is_text else [n for n in known if not n.lower().endswith((".md", ".rst"))]


def shards_or_rest(names: list[str], with_media: bool) -> list[str]:
    """A tar among other data files is more often an archive of them than a shard."""
    shards = [name for name in names if file_format(name) == SHARD_FORMAT]
    if not shards:
        return names
    stems = {re.sub(r"(\.tar)?\.\w+$", "", name, flags=re.IGNORECASE) for name in shards}
    rest = [name for name in names if file_format(name) not in (SHARD_FORMAT, None)]
    unrelated = [name for name in rest if _SIDECAR.sub("", name) not in stems]
    has_metadata = any(map(is_metadata_name, rest))
    if with_media and not has_metadata:
        return shards if len(shards) >= len(unrelated) else rest
    # A lone x.tar.gz beside x.json has been unpacked.
    is_set = len(shards) > 1 or any(f"{stem}_stats.json" in rest for stem in stems)
    return shards if len(shards) > len(unrelated if is_set else rest) else rest


def is_metadata_name(name: str) -> bool:
    return bool(_METADATA.fullmatch(posixpath.basename(name)))


def is_image_name(name: str) -> bool:
    return name.rpartition(".")[2].lower() in IMAGE_EXTENSIONS
