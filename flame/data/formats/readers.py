"""Choosing the reader for a file."""

import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flame.data.formats.decoding import UTF16_MARKS
from flame.data.formats.json_records import is_one_a_line, json_records
from flame.data.formats.lines import LineReader
from flame.data.formats.records import Piece, ReadContext, Reader, Record, Window
from flame.data.formats.sequential import Decoder, SequentialReader
from flame.data.formats.tables import table_records
from flame.data.formats.tar_records import ShardReader, scan_shard
from flame.data.formats.text import text_records
from flame.data.sources.spec import SHARD_FORMAT
from flame.data.sources.storage import DataFile
from flame.errors import FlameError, UserError

_HEAD_BYTES = 1024


def may_seek(file: DataFile) -> bool:
    """Going by its name. A JSON or text file must also pass has_plain_lines."""
    if file.format == "parquet":
        return True
    streamed_arrow = file.format == "arrow" and file.remote
    is_whole = file.compression or file.format in ("csv", SHARD_FORMAT) or streamed_arrow
    return file.has_ranges and not is_whole


def has_plain_lines(context: ReadContext, file: DataFile) -> bool:
    head = context.storage.read(file, 0, _HEAD_BYTES)
    if head[:2] in UTF16_MARKS or not file.has_ranges or (b"\r" in head[:-1] and b"\n" not in head):
        return False
    return file.format == "text" or is_one_a_line(head)


def open_reader(context: ReadContext, piece: Piece, seed: int | None, striped: bool) -> Reader:
    """A seed of None keeps the file's order. Striped: the piece's scale counts lanes, not bytes."""
    file = piece.file
    if file.format == SHARD_FORMAT:
        return ShardReader(context, piece)
    if file.format in ("parquet", "arrow") and may_seek(file):
        from flame.data.formats.columnar import GroupReader

        return GroupReader(context, piece, seed)
    size = file.clean_size or context.storage.size(file)
    is_one_document = file.format == "text" and size <= context.max_text_bytes
    if may_seek(file) and not is_one_document and has_plain_lines(context, file):
        return LineReader(context, piece, seed)
    if striped:
        return SequentialReader(context, piece, _decoder(file))
    # It cannot be cut by bytes, so the piece that holds its start takes all of it.
    return SequentialReader(context, Piece(file), _decoder(file)) if piece.low == 0 else _Nothing()


def scan_file(
    context: ReadContext, file: DataFile, report: Callable[[float], None] | None = None
) -> Iterator[Record]:
    """Every record, in the file's order. The share that has been read is reported."""
    with naming_failures(file):
        if file.format == SHARD_FORMAT:
            yield from scan_shard(context, file, report)
            return
        reader: Reader
        if file.format in ("parquet", "arrow"):
            reader = open_reader(context, Piece(file), None, striped=False)
        else:
            reader = SequentialReader(context, Piece(file), _decoder(file))
        number = 0
        while window := reader.window(number):
            block = window.load()
            context.cache.pop(window.key)
            yield from (block[index] for index in window.indices)
            number += 1
            if report:
                report(window.span[1])


@contextmanager
def naming_failures(file: DataFile) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    except (
        OSError,
        EOFError,
        ValueError,
        NotImplementedError,
        zlib.error,
        lzma.LZMAError,
    ) as error:
        if isinstance(error, OSError) and error.errno:
            raise FlameError(f"Cannot read {file}: {error.strerror}.") from error
        if file.compression == "zstd" and "too much memory" in str(error):
            raise UserError(
                f"{file} was compressed with a window above 128 MiB, which every lane would have "
                "to hold. Decompress it with zstd -d --long=31."
            ) from error
        kind = " ".join(filter(None, [file.compression, file.format]))
        raise UserError(
            f"{file} is damaged, cut short, or not {kind}: {str(error).strip().rstrip('.')}. "
            "Replace it, or leave it out."
        ) from error


def _decoder(file: DataFile) -> Decoder:
    if file.format == "arrow":
        from flame.data.formats.columnar import arrow_records

        return arrow_records
    return {"json": json_records, "csv": table_records, "text": text_records}[file.format]


class _Nothing:
    def window(self, number: int) -> Window | None:
        return None
