"""Where checkpoints are kept: on a disk, or on an object store.

Reading needs only what `Path` and `Url` have in common. What the two do differently is `Store`.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol, TypeVar

from flame.checkpoint import bucket, disk
from flame.checkpoint.url import Url

Location = Path | Url
Kind = TypeVar("Kind", Path, Url)


class Store(Protocol[Kind]):
    """After a kill at any instant, a folder that these change is whole or is not listed."""

    # How many files or ranges a rank reads at a time.
    READERS: int

    def folders(self, parent: Kind, /) -> list[Kind]:
        """The folders in `parent`, but for those that are being written or removed."""

    def blocks(self, file: Kind, size: int, /) -> Iterator[bytes]:
        """A file's content, `size` bytes at a time."""

    def begin(self, folder: Kind, /) -> Kind:
        """Start a new folder. Returns the draft, where its files go."""

    def put(self, local: Path, file: Kind, /) -> None:
        """Make a finished local file part of a draft."""

    def commit(self, draft: Kind, /) -> Kind:
        """Turn a draft into the folder that it was begun as."""

    def abandon(self, draft: Kind, /) -> None:
        """Give up a draft that could not be written."""

    def move(self, folder: Kind, target: Kind, /) -> None: ...

    def remove(self, folder: Kind, /) -> None: ...

    def remove_leftovers(self, parent: Kind, /) -> None:
        """Remove what a kill has left of drafts and removals."""


def store_of(location: Location) -> Store[Any]:
    return bucket if isinstance(location, Url) else disk


def locate(text: str, base: Path = Path()) -> Location:
    """A URL, or a path that is absolute or within `base`."""
    return Url(text.rstrip("/")) if "://" in text else base / text
