"""What every reader gives: records, in blocks that are decoded together."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from flame.config.images import ImageDataConfig
from flame.data.cache import Cache
from flame.data.formats.masks import apply_masks, is_loss_field, is_mask_field, warn_of_ignored
from flame.data.loss_mask import plain_ids
from flame.data.storage import DataFile, Storage

IDS_FIELD = "input_ids"
DEFAULT_FIELDS = ("text", "content", IDS_FIELD)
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


@dataclass(frozen=True)
class ImagePath:
    """Relative to the file that names it."""

    path: str


# Text, or an image: its file's content, its path, or its RGB pixels.
Part = str | bytes | ImagePath | np.ndarray


@dataclass(frozen=True)
class Illustrated:
    """Texts and images in their order. The images are decoded only when a lane comes to them."""

    parts: tuple[Part, ...]
    # Where it is, to report an image that turns out to be broken.
    origin: BadRecord

    def __len__(self) -> int:
        return sum(len(p.path if isinstance(p, ImagePath) else p) for p in self.parts)


# Text, ids, or text with images; None stands for a null or empty one.
Document = str | np.ndarray | Illustrated
Record = Document | BadRecord | None
Deferred = Record | Callable[[], Record]


class Malformed(Exception):
    """What is wrong with a record; the reader adds where it is."""


def find_name(names: Iterable[str], wanted: tuple[str, ...]) -> str | None:
    """The first that is there as it is spelt, or else but for case and spaces."""
    names = list(names)
    for field in wanted:
        if field in names:
            return field
    loosely = {name.strip().lower(): name for name in reversed(names)}
    return next((loosely[field.lower()] for field in wanted if field.lower() in loosely), None)


@dataclass(frozen=True)
class ReadContext:
    storage: Storage
    cache: Cache
    field: str | None
    vocab_size: int
    max_record_bytes: int
    max_text_bytes: int
    text_piece_bytes: int
    max_bad_records: int
    # None for a task that reads only text.
    images: ImageDataConfig | None = None
    # For positions of version 1, which count line ends and unread columns too.
    by_stored_size: bool = False
    # For positions of versions 1 and 2, which count padding too.
    ignores_masks: bool = False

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

    def find_field(self, names: Iterable[str]) -> str | None:
        return find_name(names, (self.field,) if self.field else DEFAULT_FIELDS)

    def mask_fields(self, names: Iterable[str]) -> list[str]:
        """Those that go with a record's ids."""
        found = list(filter(is_mask_field, names))
        if found and self.ignores_masks:
            warn_of_ignored(tuple(found))
        return [] if self.ignores_masks else found

    def masked_ids_field(self, lists: Collection[str]) -> str | None:
        """Ids with a loss mask go before the text that they were made of, which has no mask."""
        has_ids = self.field is None and IDS_FIELD in lists
        return IDS_FIELD if has_ids and any(map(is_loss_field, self.mask_fields(lists))) else None

    def missing_field(self, names: Iterable[str]) -> str:
        usual = "text, caption or texts" if self.images else "text, content or input_ids"
        wanted = self.field or usual
        present = ", ".join(repr(name[:40]) for name in list(names)[:30]) or "none"
        return f"there is no field {wanted} (the fields are {present}; set training.text_field)"

    def document(self, fields: Mapping[str, Any], field: str) -> Document | None:
        value = fields[field]
        if value is None or isinstance(value, str):
            return value or None
        if not isinstance(value, list | np.ndarray):
            raise Malformed(f"{field} holds {type(value).__name__}, not text or a list of ids")
        if not len(value):
            return None
        try:
            ids = np.asarray(value)
        except ValueError:
            ids = None
        if ids is None or ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise Malformed(f"{field} holds a list that is not of token ids")
        self._check_range(ids, field)
        masks = {name: fields[name] for name in self.mask_fields(fields) if name != field}
        if not masks:
            return ids
        try:
            tokens = apply_masks(ids, masks)
        except ValueError as error:
            raise Malformed(str(error)) from None
        if tokens is not None:  # Shifted labels end in one more id.
            self._check_range(plain_ids(tokens[-1:]), "labels")
        return tokens

    def _check_range(self, ids: np.ndarray, field: str) -> None:
        low, high = ids.min(), ids.max()
        if low < 0 or high >= self.vocab_size:
            raise Malformed(
                f"{field} holds the id {low if low < 0 else high}, outside the tokenizer's "
                f"{self.vocab_size} ids (set model.tokenizer_path to the one that made them)"
            )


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
