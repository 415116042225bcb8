"""What every reader gives: records, and what it needs to read them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from flame.data.formats.cache import Cache
from flame.data.sources.storage import DataFile, Storage

if TYPE_CHECKING:
    from flame.data.formats.decoder import RecordDecoder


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


class ByteOffset(int):
    """Stands for a record's number, where only a scan of the file could tell that."""


class Origin(NamedTuple):
    """Where a document comes from. Its record is a number from 0, or a tar sample's key."""

    file: DataFile | str | None
    record: int | str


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
