"""Reading the image file that a record names."""

import errno
import os
import stat

from flame.data.formats.records import Malformed
from flame.data.sources.spec import is_url
from flame.data.sources.storage import DataFile
from flame.errors import FlameError
from flame.tasks.vision.data.records import ImagePath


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
