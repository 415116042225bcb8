"""Choosing the reader for a file."""

import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from flame.data.formats.blocks import Block, Piece, Reader
from flame.data.formats.decoding import UTF16_MARKS
from flame.data.formats.json_records import is_one_a_line, json_records
from flame.data.formats.lines import LineReader
from flame.data.formats.records import ReadContext, Record
from flame.data.formats.sequential import Decoder, SequentialReader, file_blocks
from flame.data.formats.tables import table_records
from flame.data.formats.tar_records import ShardReader, shard_blocks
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
    if file.has_plain_lines is None:
        head = context.storage.read(file, 0, _HEAD_BYTES)
        has_other_ends = head[:2] in UTF16_MARKS or (b"\r" in head[:-1] and b"\n" not in head)
        is_of_lines = file.format == "text" or is_one_a_line(head)
        file.has_plain_lines = file.has_ranges and is_of_lines and not has_other_ends
    return file.has_plain_lines


def open_reader(context: ReadContext, piece: Piece, seed: int | None) -> Reader:
    """A seed of None keeps the file's order."""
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
    return SequentialReader(context, piece, _decoder(file))


def scan_blocks(context: ReadContext, file: DataFile) -> Iterator[Block]:
    """In the file's order. None stays in the cache, and a command ends when its reader does."""
    if file.format == SHARD_FORMAT:
        yield from shard_blocks(context, file)
    elif file.format in ("parquet", "arrow") and may_seek(file):
        from flame.data.formats.columnar import row_groups

        groups = row_groups(context, file)
        for group in range(len(groups.edges) - 1):
            yield from groups.blocks(group)
    else:
        yield from file_blocks(context, file, _decoder(file))


def scan_file(context: ReadContext, file: DataFile) -> Iterator[tuple[int | str, Record]]:
    """Every record with its place, in the file's order."""
    with naming_failures(file):
        for block in scan_blocks(context, file):
            yield from ((place, block[index]) for index, place in enumerate(block.places))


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
    if file.format == "text":
        return text_records
    return json_records if file.format == "json" else table_records
