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
from flame.data.formats.fields import TEXTS_FIELD, image_field, mixed_record, text_field
from flame.data.formats.parquet_pages import ColumnPages, WatchedFile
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
from flame.data.source import bad_record_error
from flame.data.storage import DataFile, RangeFile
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
    # None where the columns may hold images. With masks, the values are structs too.
    field: str | None
    first_row: int
    values: Any

    def __post_init__(self) -> None:
        self.nbytes = self.values.get_total_buffer_size()

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int) -> Record:
        try:
            limit = self.context.max_record_bytes
            if self.nbytes > limit and _content_bytes(self.values.slice(index, 1)) > limit:
                raise Malformed(self.context.too_large)
            cell = self.values[index]
            if self.field is None:
                return self._mixed(cell.as_py(), f"row {self.first_row + index + 1}")
            cells = cell.items() if isinstance(cell, pa.StructScalar) else [(self.field, cell)]
            fields = {name: _value(each) for name, each in cells}
            if self.field not in fields:
                raise Malformed(f"{self.field} holds a struct, not text or a list of ids")
            return self.context.document(fields, self.field)
        except (Malformed, UnicodeDecodeError) as error:
            problem = str(error) if isinstance(error, Malformed) else NOT_UTF8
            return BadRecord(self.file, f"row {self.first_row + index + 1}", problem)

    def _mixed(self, fields: dict[str, Any], place: str) -> Record:
        name = text_field(self.context, fields)
        if name and isinstance(fields[name], bytes):
            fields[name] = fields[name].decode()
        return mixed_record(self.context, fields, partial(BadRecord, self.file, place))


def _value(cell: Any) -> Any:
    if isinstance(cell, pa.ListScalar) and cell.is_valid:
        return cell.values.to_numpy(zero_copy_only=False)
    value = cell.as_py()
    return value.decode() if isinstance(value, bytes) else value


@dataclass(frozen=True)
class _Columns:
    """Those of a file that are read: its text or ids, their masks, and a task's images."""

    names: list[str]
    # The column of plain text or ids, unless there may be images.
    field: str | None

    def of(self, batch: Any) -> Any:
        if self.names == [self.field]:
            return batch.column(self.field)
        return batch.select(self.names).to_struct_array()


class ParquetGroups:
    """A file's footer: where its row groups are."""

    def __init__(self, context: ReadContext, file: DataFile) -> None:
        self._context, self._file = context, file
        self._metadata = metadata = pq.read_metadata(self._footer())
        self._columns = _columns(context, file, metadata.schema.to_arrow_schema())
        paths = [metadata.schema.column(i).path for i in range(metadata.num_columns)]
        self._leaves = [leaf for name in self._columns.names for leaf in _leaves(paths, name)]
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
        context, size = self._context, self._size(group)
        is_mean_too_large = size > (end - row) * (context.max_record_bytes + _PAGE_HEADER_BYTES)
        if end - row == 1 and is_mean_too_large:
            yield ListBlock([BadRecord(self._file, f"row {end}", context.too_large)], 0)
            return
        source = self._open()
        # To skip a large record its page must be decoded after all, for the others in it.
        is_doubtful = size > max(context.max_record_bytes, LARGEST_WHOLE_GROUP)
        if is_doubtful and not context.max_bad_records:
            if is_mean_too_large:
                raise self._too_large(row)
            source = self._watched(group) if self._file.has_ranges else source
        # With a buffer, pages are fetched as they are needed, not the whole column at once.
        buffer_size = 0 if step == end - row else 1 << 20
        reader = pq.ParquetFile(
            source,
            metadata=self._metadata,
            buffer_size=buffer_size,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        held, field = None, self._columns.field
        for batch in reader.iter_batches(step, [group], self._columns.names, use_threads=False):
            values = self._columns.of(batch)
            held = values if held is None else pa.concat_arrays([held, values])
            if len(held) >= min(step, end - row):  # A batch may come short.
                yield ColumnBlock(self._context, self._file, field, row, held[:step])
                row += step
                held = held[step:] if len(held) > step else None
        if held is not None:
            yield ColumnBlock(self._context, self._file, field, row, held)

    def column_bytes(self) -> tuple[int, int]:
        """Of the columns that are read: as they are stored, and without compression."""
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        chunks = [group.column(leaf) for group in groups for leaf in self._leaves]
        stored = sum(chunk.total_compressed_size for chunk in chunks)
        return stored, sum(chunk.total_uncompressed_size for chunk in chunks)

    def _size(self, group: int) -> int:
        described = self._metadata.row_group(group)
        return sum(described.column(leaf).total_uncompressed_size for leaf in self._leaves)

    def _watched(self, group: int) -> WatchedFile:
        storage, schema = self._context.storage, self._metadata.schema
        chunk, row = self._metadata.row_group(group).column, self.edges[group]
        columns = [
            ColumnPages(storage, self._file, schema.column(leaf), chunk(leaf), row)
            for leaf in self._leaves
        ]

        def watch(start: int, content: bytes) -> None:
            for pages in columns:
                found = pages.large_record(start, content, self._context.max_record_bytes)
                if found is not None:
                    raise self._too_large(found)

        return WatchedFile(storage, self._file, watch)

    def _too_large(self, row: int) -> UserError:
        """Nulls and repeated values are not in the page, so the row may be a later one."""
        place = f"row {row + 1} or one after it"
        return bad_record_error(BadRecord(self._file, place, self._context.too_large), 0)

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
        values = self._columns.of(self._batch(group))
        yield ColumnBlock(self._context, self._file, self._columns.field, self.edges[group], values)

    def column_bytes(self) -> tuple[int, int]:
        batches = map(self._batch, range(len(self.edges) - 1))
        size = sum(batch.select(self._columns.names).nbytes for batch in batches)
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
        block = ColumnBlock(context, file, columns.field, row, columns.of(batch))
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


def _columns(context: ReadContext, file: DataFile, schema: Any) -> _Columns:
    names, images = schema.names, image_field(context, schema.names)
    lists = [column.name for column in schema if isinstance(column.type, _LIST_TYPES)]
    field = None if images else context.masked_ids_field(lists)
    if (field := field or text_field(context, names)) is None:
        raise UserError(f"{file}: {context.missing_field(names)}.")
    masks = context.mask_fields(lists) if field in lists else []
    read = list(dict.fromkeys(filter(None, [field, images, *masks])))
    if twice := next((name for name in read if names.count(name) > 1), None):
        raise UserError(f"{file} has several columns named {twice}. Rename all but one.")
    is_mixed = context.images is not None and (images or file.is_metadata or field == TEXTS_FIELD)
    return _Columns(read, None if is_mixed else field)


def _leaves(paths: list[str], name: str) -> list[int]:
    if name in paths:
        return [paths.index(name)]
    return [index for index, path in enumerate(paths) if path.startswith(f"{name}.")]
