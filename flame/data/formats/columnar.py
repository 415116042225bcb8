"""Parquet and Arrow, of which only the columns that training uses are read."""

import io
import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from flame.data.formats.decoding import NOT_UTF8
from flame.data.formats.records import (
    BadRecord,
    Block,
    Deferred,
    ListBlock,
    Malformed,
    Piece,
    ReadContext,
    Record,
    Window,
)
from flame.data.formats.sequential import BLOCK_BYTES, nth_block
from flame.data.shuffle import shuffled
from flame.data.sources.storage import DataFile, RangeFile
from flame.errors import UserError

# A larger row group is decoded a block at a time.
LARGEST_WHOLE_GROUP = 16 << 20
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_COLUMN_CHUNK_METADATA_BYTES = 1000
# A row group's size counts its page headers, whose statistics hold values of up to 4 KiB.
_PAGE_HEADER_BYTES = 32 << 10


@dataclass
class ColumnBlock:
    context: ReadContext
    file: DataFile
    # With several, the values are structs.
    names: list[str]
    first_row: int
    values: Any

    def __post_init__(self) -> None:
        self.nbytes = self.values.get_total_buffer_size()

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int) -> Record:
        bad = partial(BadRecord, self.file, f"row {self.first_row + index + 1}")
        try:
            limit = self.context.max_record_bytes
            if self.nbytes > limit and _content_bytes(self.values.slice(index, 1)) > limit:
                raise Malformed(self.context.too_large)
            row = self.values[index]
            cells = row.items() if self.names[1:] else [(self.names[0], row)]
            return self.context.decoder.decode({name: _value(cell) for name, cell in cells}, bad)
        except (Malformed, UnicodeDecodeError) as error:
            return bad(str(error) if isinstance(error, Malformed) else NOT_UTF8)


def _value(cell: Any) -> Any:
    has_values = isinstance(cell, pa.ListScalar) and cell.is_valid
    if has_values and pa.types.is_primitive(cell.values.type):
        return cell.values.to_numpy(zero_copy_only=False)
    return cell.as_py()


def _select(batch: Any, names: list[str]) -> Any:
    return batch.select(names).to_struct_array() if names[1:] else batch.column(names[0])


class ParquetGroups:
    """A file's footer: where its row groups are."""

    def __init__(self, context: ReadContext, file: DataFile) -> None:
        self._context, self._file = context, file
        self._metadata = metadata = pq.read_metadata(self._footer())
        self._columns = _columns(context, file, metadata.schema.to_arrow_schema())
        paths = [metadata.schema.column(i).path for i in range(metadata.num_columns)]
        self._leaves = [leaf for name in self._columns for leaf in _leaves(paths, name)]
        groups = range(metadata.num_row_groups)
        self.edges = [0, *accumulate(metadata.row_group(group).num_rows for group in groups)]
        chunks = metadata.num_row_groups * metadata.num_columns
        self.nbytes = metadata.serialized_size + chunks * _COLUMN_CHUNK_METADATA_BYTES

    def block_rows(self, group: int) -> int:
        rows, size = self.edges[group + 1] - self.edges[group], self._size(group)
        return max(1, rows if size <= LARGEST_WHOLE_GROUP else rows * BLOCK_BYTES // size)

    def blocks(self, group: int) -> Iterator[Block]:
        row, end = self.edges[group : group + 2]
        step = self.block_rows(group)
        largest = self._context.max_record_bytes + _PAGE_HEADER_BYTES
        if end - row == 1 and self._size(group) > largest:  # It need not be decoded to be refused.
            yield ListBlock([BadRecord(self._file, f"row {end}", self._context.too_large)], 0)
            return
        # With a buffer, pages are fetched as they are needed, not the whole column at once.
        buffer_size = 0 if step == end - row else 1 << 20
        reader = pq.ParquetFile(
            self._open(),
            metadata=self._metadata,
            buffer_size=buffer_size,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        held, names = None, self._columns
        for batch in reader.iter_batches(step, [group], self._columns, use_threads=False):
            values = _select(batch, names)
            held = values if held is None else pa.concat_arrays([held, values])
            if len(held) >= min(step, end - row):  # A batch may come short.
                yield ColumnBlock(self._context, self._file, names, row, held[:step])
                row += step
                held = held[step:] if len(held) > step else None
        if held is not None:
            yield ColumnBlock(self._context, self._file, names, row, held)

    def column_bytes(self) -> tuple[int, int]:
        """Of the columns that are read: as they are stored, and without compression."""
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        chunks = [group.column(leaf) for group in groups for leaf in self._leaves]
        stored = sum(chunk.total_compressed_size for chunk in chunks)
        return stored, sum(chunk.total_uncompressed_size for chunk in chunks)

    def _size(self, group: int) -> int:
        described = self._metadata.row_group(group)
        return sum(described.column(leaf).total_uncompressed_size for leaf in self._leaves)

    def _footer(self) -> Any:
        """pyarrow would read the last 64 KiB, which pays only where it saves a request."""
        storage, file = self._context.storage, self._file
        size = storage.size(file)
        if file.remote or (end := storage.read(file, max(size - 8, 0), size))[4:] != b"PAR1":
            return self._open()
        start = size - 8 - int.from_bytes(end[:4], "little")
        return pa.BufferReader(storage.read(file, start, size)) if start > 0 else self._open()

    def _open(self) -> Any:
        storage, file = self._context.storage, self._file
        size = storage.size(file)
        if file.has_ranges:
            return RangeFile(storage, file)
        if 0 < size <= LARGEST_WHOLE_GROUP:
            return pa.BufferReader(storage.read(file, 0, size))
        raise UserError(
            f"The server of {file} gives no byte ranges, which streaming Parquet needs. "
            "Set training.streaming false to download it first."
        )


class ArrowGroups:
    """A local Arrow file's record batches, memory-mapped."""

    def __init__(self, context: ReadContext, file: DataFile) -> None:
        self._context, self._file = context, file
        with pa.memory_map(file.location) as mapped:
            is_stream = mapped.read(6) != b"ARROW1"
            mapped.seek(0)
            content = mapped.read_buffer()
        reader = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(content)
        self._columns = _columns(context, file, reader.schema)
        # A stream has no index, but walking it touches only the batches' headers.
        self._batch = list(reader).__getitem__ if is_stream else reader.get_batch
        count = reader.stats.num_record_batches if is_stream else reader.num_record_batches
        self.edges = [0, *accumulate(self._batch(group).num_rows for group in range(count))]
        self.nbytes = (1 << 16) + count * len(reader.schema) * _COLUMN_CHUNK_METADATA_BYTES
        # Batches that are larger than their file were compressed, and are no view of the map.
        if is_stream and (held := sum(self._batch(n).nbytes for n in range(count))) > len(content):
            self.nbytes += held

    def block_rows(self, group: int) -> int:
        return max(1, self.edges[group + 1] - self.edges[group])

    def blocks(self, group: int) -> Iterator[Block]:
        values = _select(self._batch(group), self._columns)
        yield ColumnBlock(self._context, self._file, self._columns, self.edges[group], values)

    def column_bytes(self) -> tuple[int, int]:
        batches = map(self._batch, range(len(self.edges) - 1))
        size = sum(batch.select(self._columns).nbytes for batch in batches)
        return size, size


def row_groups(context: ReadContext, file: DataFile) -> ParquetGroups | ArrowGroups:
    kind: Any = ParquetGroups if file.format == "parquet" else ArrowGroups
    return context.cache.get((file, "groups"), partial(kind, context, file))


class GroupReader:
    """A range of rows: its row groups in shuffled order, a window for each block."""

    def __init__(self, context: ReadContext, piece: Piece, seed: int | None) -> None:
        self._context, self._file = context, piece.file
        groups = row_groups(context, piece.file)
        edges = groups.edges
        low, high = (_boundary(edges, at, piece) for at in (piece.low, piece.high))
        touched = range(bisect_right(edges, low) - 1, bisect_left(edges, high))
        order = range(len(touched)) if seed is None else shuffled(len(touched), seed)
        self._windows: list[tuple[int, int, int, range, bool]] = []
        for group in (touched[place] for place in order):
            first, end = edges[group : group + 2]
            step = groups.block_rows(group)
            starts = range(first, end, step)
            for number, start in enumerate(starts):
                stop = min(start + step, end)
                if rows := range(max(low, start) - start, min(high, stop) - start):
                    self._windows.append(
                        (group, number, len(starts), rows, len(rows) < stop - start)
                    )
        self._reached = [0, *accumulate(len(window[3]) for window in self._windows)]

    def window(self, number: int) -> Window | None:
        if number >= len(self._windows):
            return None
        group, block, blocks, rows, shared = self._windows[number]
        if self._file.format == "arrow":  # It is mapped, and so is not read through the storage.
            self._file.require_unchanged(os.stat(self._file.location))
        cache, run = self._context.cache, (self._file, "group", group)
        decode = partial(nth_block, cache, run, block, blocks, partial(self._blocks, group))
        load = partial(cache.get, (run, block), decode)
        if len(load()) < rows.stop:
            raise UserError(f"{self._file} has fewer rows than its footer says. Replace it.")
        before, after = (rows / self._reached[-1] for rows in self._reached[number : number + 2])
        return Window((run, block), load, rows, (before, after), shared)

    def _blocks(self, group: int) -> Iterator[Block]:
        return row_groups(self._context, self._file).blocks(group)


def arrow_records(
    context: ReadContext, file: DataFile, stream: io.BufferedReader
) -> Iterator[tuple[Deferred, int]]:
    """For a remote or compressed file. The file format is the stream format after 8 bytes."""
    if stream.peek(6)[:6] == b"ARROW1":
        stream.read(8)
    reader = pa.ipc.open_stream(stream)
    columns, row = _columns(context, file, reader.schema), 0
    for batch in reader:
        block = ColumnBlock(context, file, columns, row, _select(batch, columns))
        size = batch.nbytes // max(len(block), 1)
        for index in range(len(block)):
            yield partial(block.__getitem__, index), size
        row += len(block)


def _content_bytes(cell: Any) -> int:
    """Of an array of one value. A scalar would be a copy of it."""
    if cell.null_count:
        return 0
    if isinstance(cell, pa.StructArray):
        return sum(map(_content_bytes, cell.flatten()))
    if isinstance(cell, pa.DictionaryArray):
        return _content_bytes(cell.dictionary.slice(cell.indices[0].as_py(), 1))
    if isinstance(cell, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return cell[0].values.nbytes
    # The layouts of Arrow's columnar format: a view begins with its length, the rest have offsets.
    if cell.type in (pa.string_view(), pa.binary_view()):
        return struct.unpack_from("i", cell.buffers()[1], 16 * cell.offset)[0]
    if cell.type in (pa.string(), pa.binary()):
        start, end = struct.unpack_from("2i", cell.buffers()[1], 4 * cell.offset)
    elif cell.type in (pa.large_string(), pa.large_binary()):
        start, end = struct.unpack_from("2q", cell.buffers()[1], 8 * cell.offset)
    else:
        return 0
    return end - start


def _boundary(edges: list[int], at: int, piece: Piece) -> int:
    """The row at a share of the file, moved to a row group's edge if one is within the slack."""
    row = edges[-1] * at // piece.scale
    after = bisect_left(edges, row)
    edge = min(edges[max(after - 1, 0) : after + 1], key=lambda edge: abs(edge - row))
    return edge if abs(edge - row) * piece.scale <= piece.slack * edges[-1] else row


def _columns(context: ReadContext, file: DataFile, schema: Any) -> list[str]:
    lists = [column.name for column in schema if isinstance(column.type, _LIST_TYPES)]
    read = context.decoder.columns(schema.names, lists, file)
    if twice := next((name for name in read if schema.names.count(name) > 1), None):
        raise UserError(f"{file} has several columns named {twice}. Rename all but one.")
    return read


def _leaves(paths: list[str], name: str) -> list[int]:
    if name in paths:
        return [paths.index(name)]
    return [index for index, path in enumerate(paths) if path.startswith(f"{name}.")]
