"""Where a row's documents come from, as `flame data show` prints it."""

import io
import re
from typing import Any

from flame.data.formats.records import ByteOffset, Origin
from flame.data.sources.retry import Retrier
from flame.data.sources.spec import is_url
from flame.data.sources.storage import DataFile, Storage

# Of all that one command reads to count lines. A remote byte counts as many.
MOST_COUNTED_BYTES, _REMOTE_COST = 8 << 30, 32
_STEP_BYTES = 8 << 20
_BLANK_LINE = re.compile(rb"\n(?:\xef\xbb\xbf)?[^\S\n]*(?=\n)")


class OriginWriter:
    def __init__(self, retrier: Retrier) -> None:
        self._storage, self._budget = Storage(retrier), MOST_COUNTED_BYTES
        # For each file, offsets at which a line begins, and the records before them.
        self._counted: dict[DataFile, dict[int, int]] = {}

    def describe(self, source: str, origin: Origin) -> dict[str, Any]:
        file, record = origin
        described = {"source": source, "file": file and str(file), "record": record}
        if isinstance(record, ByteOffset) and isinstance(file, DataFile):
            return described | {"record": self._records_before(file, record), "byte": record}
        return described

    def _records_before(self, file: DataFile, offset: int) -> int | None:
        counted = self._counted.setdefault(file, {0: 0})
        at = max(start for start in counted if start <= offset)
        if (cost := (offset - at) * (_REMOTE_COST if is_url(file.location) else 1)) > self._budget:
            return None
        self._budget -= cost
        with self._storage.open(file) as stream:
            stream.seek(at)
            while at < offset:
                lines = _whole_lines(stream, offset - at)
                blank = len(_BLANK_LINE.findall(b"\n" + lines)) if file.format == "json" else 0
                counted[at + len(lines)] = counted[at] + lines.count(b"\n") - blank
                at += len(lines)
        return counted[offset]


def _whole_lines(stream: io.BufferedReader, most: int) -> bytes:
    content = stream.read(min(most, _STEP_BYTES))
    return content + stream.readline(most - len(content))
