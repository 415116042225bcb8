"""Finding a record above the limit in Parquet before pyarrow decodes the page that holds it.

pyarrow shows neither pages nor the lengths of values, and decompresses only whole pages. So the
page headers are read here, and the beginning of any page that could hold such a record.
"""

import io
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa

from flame.data.storage import DataFile, RangeFile, Storage

# Writers end a page after about 1,000 values, so in most corpora this covers all but the large one.
LOOK_BYTES = 8 << 20

# Field numbers and values of parquet.thrift.
_SIZE, _STORED_SIZE, _DATA, _DICTIONARY, _DATA_V2 = 2, 3, 5, 7, 8
_PLAIN, _PLAIN_DICTIONARY, _RLE = 0, 2, 3
_CODECS = ("UNCOMPRESSED", "SNAPPY", "GZIP", "ZSTD", "BROTLI")


class ColumnPages:
    """The pages of one column of text or images in one row group."""

    def __init__(self, storage: Storage, file: DataFile, column: Any, chunk: Any, row: int) -> None:
        self._storage, self._file, self._column, self._row = storage, file, column, row
        self._codec = chunk.compression
        self._next = chunk.dictionary_page_offset or chunk.data_page_offset
        is_known = chunk.physical_type == "BYTE_ARRAY" and self._codec in _CODECS
        self._end = self._next + chunk.total_compressed_size * is_known

    def large_record(self, start: int, content: bytes, limit: int) -> int | None:
        """Looks at the pages that begin in content. Gives the earliest row that it can be in."""
        try:
            return self._large_record(start, content, limit)
        except (EOFError, KeyError, TypeError, ValueError):
            self._end = 0  # Whether the file is damaged, or only unusual, is for pyarrow to say.
            return None

    def _large_record(self, start: int, content: bytes, limit: int) -> int | None:
        while start <= self._next < min(start + len(content), self._end):
            stream: IO[bytes] = io.BytesIO(content)
            stream.seek(self._next - start)
            try:
                header, body = _struct(stream), start + stream.tell()
            except EOFError:
                stream = self._open(self._next)
                header, body = _struct(stream), stream.tell()
            if header[_SIZE] > limit:
                for index, length in enumerate(self._lengths(header, body, limit)):
                    if length > limit:
                        return self._row + self._rows(index)
            self._row += self._rows((header.get(_DATA) or header.get(_DATA_V2) or {1: 0})[1])
            self._next = body + header[_STORED_SIZE]
        return None

    def _rows(self, values: int) -> int:
        return 0 if self._column.max_repetition_level else values

    def _lengths(self, header: dict[int, Any], body: int, limit: int) -> Iterator[int]:
        codec, size, level_runs = self._codec, header[_SIZE], 0
        if page := header.get(_DATA_V2):
            encoding, levels = page[4], page[5] + page[6]
            body, size = body + levels, size - levels
            codec = codec if page.get(7, True) else "UNCOMPRESSED"
        elif page := header.get(_DATA):
            most = (self._column.max_definition_level, self._column.max_repetition_level)
            kinds = [kind for kind, level in zip((page[3], page[4]), most, strict=True) if level]
            encoding, level_runs = page[2] if set(kinds) <= {_RLE} else None, len(kinds)
        else:
            encoding = header.get(_DICTIONARY, {}).get(2)
        if encoding not in (_PLAIN, _PLAIN_DICTIONARY if _DICTIONARY in header else _PLAIN):
            return
        head = _decompress_head(codec, self._open(body), min(size - limit, LOOK_BYTES))
        # Each run of levels and each value comes after its length.
        at = 0
        while at + 4 <= len(head):
            length = int.from_bytes(head[at : at + 4], "little")
            at += 4 + length
            if (level_runs := level_runs - 1) < 0 and at <= size:
                yield length

    def _open(self, offset: int) -> IO[bytes]:
        stream = io.BufferedReader(RangeFile(self._storage, self._file), 1 << 20)
        stream.seek(offset)
        return stream


class WatchedFile(RangeFile):
    """Shows each read to a function, which may raise, before the reader gets it."""

    def __init__(
        self, storage: Storage, file: DataFile, watch: Callable[[int, bytes], None]
    ) -> None:
        super().__init__(storage, file)
        self._watch = watch

    def read(self, size: int = -1, /) -> bytes:
        start, content = self.tell(), super().read(size)
        self._watch(start, content)
        return content


def _decompress_head(codec: str, stream: IO[bytes], wanted: int) -> bytes:
    if wanted <= 0 or codec == "UNCOMPRESSED":
        return stream.read(max(wanted, 0))
    if codec != "SNAPPY":
        return pa.CompressedInputStream(stream, codec.lower()).read(wanted)
    # Snappy has no streaming form, but its first elements are valid by themselves.
    _varint(stream)
    elements, size = bytearray(), 0
    while size < wanted:
        tag = _take(stream, 1)
        length, kind = divmod(tag[0], 4)
        if kind:
            elements += tag + _take(stream, 1 << (kind - 1))
            size += 4 + length % 8 if kind == 1 else length + 1
        else:
            extra = _take(stream, max(length - 59, 0))
            length = 1 + (int.from_bytes(extra, "little") if extra else length)
            length = min(length, wanted - size)  # One literal may be the whole page.
            elements += b"\xfc" + (length - 1).to_bytes(4, "little") + _take(stream, length)
            size += length
    preamble = bytes([*((size >> shift) % 128 + 128 for shift in (0, 7, 14, 21)), size >> 28])
    return pa.decompress(preamble + elements, size, "snappy", asbytes=True)


def _struct(stream: IO[bytes]) -> dict[int, Any]:
    """In Thrift's compact protocol, with the types that page headers have."""
    fields: dict[int, Any] = {}
    number = 0
    while lead := _take(stream, 1)[0]:
        step, kind = divmod(lead, 16)
        number = number + step if step else _varint(stream) // 2
        if kind in (1, 2):
            fields[number] = kind == 1
        elif kind in (4, 5, 6):
            fields[number] = _varint(stream) // 2  # Only a checksum can be negative.
        elif kind == 8:
            _take(stream, _varint(stream))
        elif kind == 12:
            fields[number] = _struct(stream)
        else:
            raise ValueError(f"a page header has a field of type {kind}")
    return fields


def _varint(stream: IO[bytes]) -> int:
    value, shift = 0, 0
    while (byte := _take(stream, 1)[0]) >= 128:
        value, shift = value + ((byte - 128) << shift), shift + 7
    return value + (byte << shift)


def _take(stream: IO[bytes], size: int) -> bytes:
    if len(content := stream.read(size)) < size:
        raise EOFError("a page ends early")
    return content
