"""What every reader gives: records, in blocks that are decoded together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from flame.data.formats.cache import Cache
from flame.data.sources.storage import DataFile, Storage

if TYPE_CHECKING:
    from flame.data.formats.decoder import RecordDecoder

# What Python spends on a record beyond its content.
RECORD_OVERHEAD_BYTES = 250


@dataclass(frozen=True)
class BadRecord:
    file: DataFile
    place: str
    problem: str
    # Finds the line where only the byte is known. That takes a scan, so only errors do it.
    find_place: Callable[[], str] | None = None

    def describe(self, exactly: bool = False) -> str:
        place = self.find_place() if exactly and self.find_place else self.place
        return f"{self.file}, {place}: {self.problem}"


class TaskDocument(ABC):
    """A document of a task's own kind, such as a text with images."""

    @abstractmethod
    def __len__(self) -> int:
        """About its size in bytes, which decides how many are shuffled together."""

    @abstractmethod
    def digest(self) -> bytes:
        """Of its content, by which a resumed run knows its source again."""


Document = str | np.ndarray | TaskDocument
# None stands for a null or empty document, or one that a transform has dropped.
Record = Document | BadRecord | None
Deferred = Record | Callable[[], Record]
# Makes the BadRecord for a record's place, given what is wrong.
Bad = Callable[[str], BadRecord]


class Malformed(Exception):
    """What is wrong with a record; the reader adds where it is."""


@dataclass(frozen=True)
class ReadContext:
    storage: Storage
    cache: Cache
    decoder: "RecordDecoder"
    max_record_bytes: int
    max_text_bytes: int
    text_piece_bytes: int
    max_bad_records: int
    # See stream/older_orders.
    by_stored_size: bool = False

    def block_share(self, record: Record, stored_size: int) -> int:
        """How much of a block a record fills, which columns that are not read must not change."""
        if self.by_stored_size:
            return stored_size
        if isinstance(record, np.ndarray):
            return record.nbytes
        return len(record) if isinstance(record, Document) else 0

    @property
    def too_large(self) -> str:
        limit = self.max_record_bytes / 2**20
        return f"the record is larger than training.max_record_mib ({limit:g} MiB)"


class Block(Protocol):
    @property
    def nbytes(self) -> int: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Record: ...


@dataclass
class ListBlock:
    """Records may be parsed late, so that a lane pays only for those that it takes."""

    items: list[Deferred]
    content_bytes: int
    # How many records come before it, and the share of the file that it spans, where known.
    first: int = 0
    span: tuple[float, float] = (0, 0)

    @property
    def nbytes(self) -> int:
        return self.content_bytes + RECORD_OVERHEAD_BYTES * (len(self.items) + 1)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Record:
        item = self.items[index]
        return item() if callable(item) else item


class Piece(NamedTuple):
    """The part of a file from low/scale to high/scale of its length."""

    file: DataFile
    low: int = 0
    high: int = 1
    scale: int = 1
    # How far, on the same scale, an end may move to meet the edge of a row group.
    slack: int = 0


@dataclass(frozen=True)
class Window:
    """Records that are shuffled together. It holds none of them, so the cache's cap holds."""

    key: Hashable
    load: Callable[[], Block]
    indices: range
    # The share of the piece that has been read before and after it.
    span: tuple[float, float]
    shared: bool = False
    # The next window's number, where that is not one more.
    following: int | None = None


class Reader(Protocol):
    def window(self, number: int) -> Window | None:
        """Load a window into the cache. None after the last."""
