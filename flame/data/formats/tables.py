"""CSV and TSV, as spreadsheets and data frames write them."""

import csv
import io
import json
import re
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from typing import Any

from flame.data.formats.decoding import NOT_UTF8, as_text, bounded_lines, is_utf8, utf8_size
from flame.data.formats.fields import image_field, listed_cells, mixed_record, text_field
from flame.data.formats.records import (
    IDS_FIELD,
    BadRecord,
    Deferred,
    Malformed,
    ReadContext,
    Record,
)
from flame.data.storage import DataFile
from flame.errors import UserError

DELIMITERS = ",\t;|"
_LINES_BEFORE_HEADER = 20


def table_records(
    context: ReadContext, file: DataFile, stream: io.BufferedReader
) -> Iterator[tuple[Deferred, int]]:
    csv.field_size_limit(2**31 - 1)  # The limit is applied to whole records instead.
    lines = _Lines(context, file, bounded_lines(as_text(stream), context.max_record_bytes))
    if (found := _find_header(context, file, lines)) is None:
        return
    dialect, header, field = found
    delimiter = dialect["delimiter"]
    field = context.masked_ids_field(header) or field
    names = [field, *(context.mask_fields(header) if _is_ids(field) else ())]
    columns = {name: header.index(name) for name in names}
    has_images = context.images is not None and (image_field(context, header) or file.is_metadata)
    rows = csv.reader(lines, **dialect, strict=True)
    while True:
        lines.begin_record()
        record: Record
        try:
            if (row := next(rows, None)) is None:
                return
            if not (content := "".join(row)).strip() or row == header:
                continue
            if len(header) == 1 and delimiter.join(row[1:]).strip(delimiter):
                row = [delimiter.join(row)]  # With one column, a delimiter can only be text.
            if has_images:
                if not is_utf8(content):
                    raise Malformed(NOT_UTF8)
                cells = listed_cells(dict(zip_longest(header, row[: len(header)], fillvalue="")))
                record = mixed_record(
                    context, cells, partial(BadRecord, file, f"line {lines.first}")
                )
            else:
                cells = {name: row[at] if at < len(row) else "" for name, at in columns.items()}
                record = _document(context, cells, field)
        except csv.Error as error:
            record = BadRecord(file, f"line {lines.first}", f"the quotes do not match ({error})")
            lines.give_back_all_but_first()
        except Malformed as error:
            record = BadRecord(file, f"line {lines.first}", str(error))
        yield record, context.block_share(record, lines.characters)


def _is_ids(field: str) -> bool:
    return field.strip().lower() == IDS_FIELD


def _document(context: ReadContext, cells: dict[str, Any], field: str) -> Record:
    if not is_utf8(cells[field]):
        raise Malformed(NOT_UTF8)
    if not cells[field] or not _is_ids(field):
        return cells[field] or None
    # A cell of one word, such as a class label, is no mask.
    lists = [name for name in cells if name == field or re.search(r"\[|\d[\s,]", cells[name])]
    return context.document({name: _numbers(cells[name], name) for name in lists}, field)


def _numbers(cell: str, name: str) -> list[Any]:
    """As JSON, Python or numpy prints a list."""
    entries = cell.strip().strip("[]").replace(",", " ").lower().split()
    try:
        return json.loads(f"[{','.join(entry.removesuffix('.') for entry in entries)}]")
    except (ValueError, RecursionError):
        raise Malformed(f"{name} is not a list of token ids") from None


def _find_header(
    context: ReadContext, file: DataFile, lines: "_Lines"
) -> tuple[dict[str, Any], list[str], str] | None:
    """The first line that names the field. A title, or Excel's sep= line, may come before it."""
    delimiters = "\t,;|" if ".tsv" in file.name.lower() else DELIMITERS
    first: list[str] | None = None
    before: list[str] = []
    doubt = ""
    for line in lines:
        lines.begin_record()
        if not line.strip(f"{DELIMITERS} \n"):
            continue
        # Spaces after the delimiter are layout only in a file whose header has them too.
        dialects: list[dict[str, Any]] = [
            {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
            for delimiter in delimiters
        ]
        readings = [(next(csv.reader([line], **dialect)), dialect) for dialect in dialects]
        readings.sort(key=lambda reading: -len(reading[0]))
        for header, dialect in readings:
            if field := text_field(context, header):
                if _is_preamble(before, header, [dialect] if header[1:] else dialects):
                    return dialect, header, field
                doubt = doubt or f" If line {lines.number} is the header, remove those before it."
        first = first or readings[0][0]
        if not line.startswith(("#", "sep=")):
            before.append(line)
        if lines.number >= _LINES_BEFORE_HEADER:
            break
    if first is None:
        return None
    raise UserError(f"{file}, header line: {context.missing_field(first)}.{doubt}")


def _is_preamble(lines: list[str], header: list[str], dialects: list[dict[str, Any]]) -> bool:
    """Otherwise the table has begun, and the header is only a row or a part of a cell."""
    for dialect in dialects:
        *rows, last = csv.reader([*lines, "end"], **dialect)
        if last != ["end"] or any(_width(row) >= max(_width(header), 2) for row in rows):
            return False
    return True


def _width(row: list[str]) -> int:
    """A spreadsheet fills up a title's line with empty cells."""
    return max((place for place, cell in enumerate(row, 1) if cell.strip()), default=0)


class _Lines:
    """Feeds the csv module, and stops a record that outgrows the limit."""

    def __init__(self, context: ReadContext, file: DataFile, lines: Iterator[str | None]) -> None:
        self._context, self._file, self._lines = context, file, lines
        self.number, self.first, self.characters, self._size = 0, 1, 0, 0
        self._record: list[str] = []
        self._given_back: deque[str] = deque()

    def begin_record(self) -> None:
        self.first, self.characters, self._size, self._record = self.number + 1, 0, 0, []

    def give_back_all_but_first(self) -> None:
        """A quote that is left open has swallowed the records after it."""
        self._given_back.extendleft(reversed(self._record[1:]))
        self.number = self.first

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._given_back.popleft() if self._given_back else next(self._lines)
        self.number += 1
        self.characters += len(line or "")
        self._size += utf8_size(line or "")
        if line is None or self._size > self._context.max_record_bytes:
            raise UserError(
                f"{self._file}, line {self.first}: {self._context.too_large}, or a quote is "
                "never closed. The records after it cannot be found, so it cannot be skipped."
            )
        self._record.append(line)
        return line
