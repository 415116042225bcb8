"""Offsets in a file of lines as they would be in its clean copy.

That copy has LF line ends, no BOM and one final newline, and no blank lines if it is JSONL. Ranges
are cut in its offsets, so how a file was saved does not change which lines go together.
"""

import codecs
import io
import re
from bisect import bisect_right
from collections.abc import Iterator

from flame.data.formats.records import ReadContext
from flame.data.sources.storage import DataFile, Marks, Storage

# The second is read if the first is all blank lines.
_TAIL_BYTES = (2048, 1 << 20)
_LINE_END = re.compile(rb"[\r\n]|\Z")
_BEGINS_BLANK = re.compile(rb"\n\s")


def find_marks(context: ReadContext, file: DataFile, spacing: int | None) -> Marks:
    """Empty for a tidy file. Without a spacing, only the file's two ends are looked at."""
    storage, size = context.storage, context.storage.size(file)
    start = len(codecs.BOM_UTF8) if storage.read(file, 0, 3) == codecs.BOM_UTF8 else 0
    for length in _TAIL_BYTES:
        if not (tail := storage.read(file, max(size - length, start), size)).isspace():
            break
    line_end = _LINE_END.search(tail, len(tail.rstrip()))
    assert line_end is not None
    end = size - len(tail) + line_end.start()
    marks = [[0, start]]
    for chunk in _chunks(context, file, start, end, spacing) if spacing else []:
        if removed := len(chunk) - _clean_length(file, chunk):
            _mark(marks, start)
            marks.append([marks[-1][0] + len(chunk) - removed, start + len(chunk)])
        start += len(chunk)
    _mark(marks, end)
    return [] if marks[-1] == [size - 1, size - 1] and size > 1 else marks


def clean_size(marks: Marks) -> int:
    """With its final newline, unless there are no lines."""
    return marks[-1][0] and marks[-1][0] + 1


def stored_offset(storage: Storage, file: DataFile, offset: int) -> int:
    """The same lines start before it in the file as start before offset in the clean copy."""
    marks = file.marks
    if not marks or not offset:
        return offset
    if offset >= file.extent:
        return storage.size(file)
    index = bisect_right(marks, offset, key=lambda mark: mark[0])
    (tidy, stored), (next_clean, next_stored) = marks[index - 1], marks[min(index, len(marks) - 1)]
    if next_clean - tidy == next_stored - stored:
        return stored + offset - tidy
    for line in io.BytesIO(storage.read(file, stored, next_stored)):
        if tidy >= offset:
            break
        tidy, stored = tidy + _line_length(file, line), stored + len(line)
    return stored


def _mark(marks: Marks, stored: int) -> None:
    """At the end of a stretch that is tidy as it is."""
    if length := stored - marks[-1][1]:
        marks.append([marks[-1][0] + length, stored])


def _chunks(
    context: ReadContext, file: DataFile, start: int, end: int, spacing: int
) -> Iterator[bytes]:
    """Whole lines. They stop at one that is too long to be a record."""
    with context.storage.open(file) as stream:
        stream.seek(start)
        while start < end:
            chunk = stream.read(spacing) + stream.readline(context.max_record_bytes)
            if not chunk.endswith(b"\n") and start + len(chunk) < end:
                return
            yield chunk[: end - start]
            start += len(chunk)


def _clean_length(file: DataFile, chunk: bytes) -> int:
    may_have_blanks = file.format == "json" and (chunk[:1].isspace() or _BEGINS_BLANK.search(chunk))
    if may_have_blanks:
        return sum(_line_length(file, line) for line in io.BytesIO(chunk))
    return len(chunk) - (chunk.count(b"\r\n") if b"\r" in chunk else 0)


def _line_length(file: DataFile, line: bytes) -> int:
    if file.format == "json" and line.isspace():
        return 0
    return len(line) - line.endswith(b"\r\n")
