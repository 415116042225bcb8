"""A table of clips and their captions: JSON lines, JSON or CSV."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from flame.data.formats.cache import Cache
from flame.data.formats.decoder import Fields, RecordDecoder
from flame.data.formats.readers import scan_file
from flame.data.formats.records import Bad, BadRecord, Malformed, ReadContext, Record, TaskDocument
from flame.data.sources.listing import data_file
from flame.data.sources.retry import Retrier
from flame.data.sources.storage import Storage
from flame.errors import UserError

TABLE_SUFFIXES = ("jsonl", "json", "csv")
FILE_FIELDS = ("file_name", "video", "video_path", "image", "image_path", "file", "path")
CAPTION_FIELDS = ("caption", "text", "prompt", "description")
# A file may be one JSON object that holds every row.
_LARGEST_RECORD = 1 << 30


def read_table(path: Path, caption_field: str | None) -> Iterator[tuple[str, str, str]]:
    """Each row's place, file and caption. A missing caption is empty."""
    rows = list(_rows(path))
    columns = list(dict.fromkeys(_plain(name) for _, row in rows for name in row))
    captions = (_plain(caption_field),) if caption_field else CAPTION_FIELDS
    cures = {
        FILE_FIELDS: "Name the files' column file_name.",
        captions: "Name the captions' column in training.text_field.",
    }
    for wanted, cure in cures.items():
        if rows and not set(wanted) & set(columns):
            raise UserError(
                f"{path} has no column {' or '.join(wanted)}, only {', '.join(columns)}. {cure}"
            )
    for place, row in rows:
        # A table of both videos and images leaves one of the two columns empty in each row.
        if not (file := next(filter(None, (text_of(row, (f,)) for f in FILE_FIELDS)), "")):
            raise UserError(f"{path}, {place}: no file is named. Give it, or remove the row.")
        yield place, file, text_of(row, captions)


def text_of(row: Mapping[str, Any], fields: tuple[str, ...]) -> str:
    """Of the first of these fields that the row has. Of a list of captions, the first."""
    values = {_plain(name): value for name, value in row.items()}
    value = next((values[field] for field in map(_plain, fields) if field in values), None)
    if isinstance(value, list) and value:
        value = value[0]
    return value.strip() if isinstance(value, str) else ""


def _plain(column: str) -> str:
    return "_".join(column.lower().replace("-", " ").split()).replace("filename", "file_name")


@dataclass(frozen=True)
class _TableRow(TaskDocument):
    place: str
    fields: Fields

    def __len__(self) -> int:
        return 1

    def digest(self) -> bytes:
        return repr(self.fields).encode()


class _TableDecoder(RecordDecoder):
    skips_spaces: ClassVar[bool] = True
    reads_all = True

    def is_header(self, names: list[str]) -> bool:
        return len(names) > 1 and not set(FILE_FIELDS).isdisjoint(map(_plain, names))

    def missing_field(self, names: Iterable[str]) -> str:
        return (
            f"it has no column {' or '.join(FILE_FIELDS)} beside another, only "
            f"{', '.join(map(_plain, names))}. Name the files' column file_name"
        )

    def from_cells(self, cells: dict[str, str], extra: list[str], bad: Bad) -> Record:
        if any(cell.strip() for cell in extra):
            raise Malformed(
                "more cells than the header has. Put quotes around a caption that holds the "
                "delimiter"
            )
        return self.document(cells, bad)

    def from_text(self, text: str | None, bad: Bad) -> Record:
        raise Malformed('write an object, {"file_name": ..., "caption": ...}')

    def document(self, fields: Fields, bad: Bad) -> Record:
        return _TableRow(bad("").place, fields)


def _rows(path: Path) -> Iterator[tuple[str, Fields]]:
    limits = (_LARGEST_RECORD,) * 3
    context = ReadContext(Storage(Retrier(0, 0)), Cache(64 << 20), _TableDecoder(), *limits, 0)
    for _, record in scan_file(context, data_file(str(path), path.name, None)):
        if isinstance(record, BadRecord):
            raise UserError(f"{record.describe()}.")
        assert isinstance(record, _TableRow)
        if not isinstance(entries := record.fields.get("data"), list):
            yield record.place, record.fields
            continue
        for number, entry in enumerate(entries, 1):  # As finetrainers writes it.
            yield f"entry {number}", entry if isinstance(entry, dict) else {}
