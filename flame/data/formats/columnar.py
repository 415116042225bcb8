"""Parquet and Arrow, of which only the columns that training uses are read."""

import io
import os
import struct
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from flame.data.formats.blocks import END, Block, Piece, Window
from flame.data.formats.cache import Keep
from flame.data.formats.decoding import NOT_UTF8
from flame.data.formats.records import BadRecord, Deferred, Malformed, ReadContext, Record
from flame.data.formats.sequential import BLOCK_BYTES, BlockRun, nth_block
from flame.data.shuffle import shuffled
from flame.data.sources.scratch import OnDisk
from flame.data.sources.storage import DataFile, RangeFile
from flame.errors import UserError

# A larger row group is decoded a block at a time.
LARGEST_WHOLE_GROUP = 16 << 20
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_COLUMN_CHUNK_METADATA_BYTES = 1000
# A row group's size counts its page headers, whose statistics hold values of up to 4 KiB.
_PAGE_HEADER_BYTES = 32 << 10
# Most footers are shorter, and then take one request.
_REMOTE_TAIL_BYTES = 64 << 10


@dataclass
class _Rows:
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

    def __getitem__(self, index: int) -> Deferred:
        context, file, number = self.context, self.file, self.first_row + index
        try:
            limit = context.max_record_bytes
            if self.nbytes > limit and _content_bytes(self.values.slice(index, 1)) > limit:
                return _bad(file, number, context.too_large)
            row = self.values[index]
            cells = row.items() if self.names[1:] else [(self.names[0], row)]
            return partial(_decode, context, file, number, {n: _value(cell) for n, cell in cells})
        except UnicodeDecodeError:
            return _bad(file, number, NOT_UTF8)


def _bad(file: DataFile, row: int, problem: str) -> BadRecord:
    return BadRecord(file, f"row {row + 1}", problem)


def _decode(context: ReadContext, file: DataFile, row: int, fields: dict[str, Any]) -> Record:
    try:
        return context.decoder.decode(fields, partial(_bad, file, row))
    except Malformed as error:
        return _bad(file, row, str(error))


def _value(cell: Any) -> Any:
    has_values = isinstance(cell, pa.ListScalar) and cell.is_valid
    if has_values and pa.types.is_primitive(cell.values.type):
        return cell.values.to_numpy(zero_copy_only=False)
    return cell.as_py()


def _select(batch: Any, names: list[str]) -> Any:
    return batch.select(names).to_struct_array() if names[1:] else batch.column(names[0])


class RowGroups(ABC):
    """Where a file's row groups begin: among its rows, and in the bytes of the columns read."""

    edges: list[int]
    byte_edges: list[int]
    nbytes: int
    _columns: list[str]

    def __init__(self, context: ReadContext, file: DataFile) -> None:
        self._context, self._file = context, file

    @abstractmethod
    def block_rows(self, group: int) -> int: ...

    @abstractmethod
    def blocks(self, group: int) -> Iterator[Block]: ...

    @abstractmethod
    def column_bytes(self) -> tuple[int, int]:
        """Of the columns that are read: as they are stored, and without compression."""

    def spilled(self, keep: Keep) -> None:
        """It is quickly made again, with no request."""
        return

    def _size(self, group: int) -> int:
        return self.byte_edges[group + 1] - self.byte_edges[group]

    def _block(self, group: int, row: int, values: Any) -> Block:
        (first, end), step = self.edges[group : group + 2], self.block_rows(group)
        rows = _Rows(self._context, self._file, self._columns, row, values)
        share = self._size(group) * len(rows) / ((end - first) * self.byte_edges[-1] or 1)
        following = (row - first) // step + 1 if row + step < end else END
        return Block(rows, rows.nbytes, range(row, row + len(rows)), share, following=following)


@dataclass
class _Footer:
    """As it is stored. Parsed, it takes several times the memory."""

    content: bytes | OnDisk

    @property
    def nbytes(self) -> int:
        return len(self.content)

    def spilled(self, keep: Keep) -> "_Footer | None":
        return _Footer(stored) if (stored := keep(self.content[:])) else None


class ParquetGroups(RowGroups):
    def __init__(self, context: ReadContext, file: DataFile) -> None:
        super().__init__(context, file)
        footer = (
            context.cache.get((file, "footer"), self._footer) if file.remote else self._footer()
        )
        self._metadata = metadata = pq.read_metadata(pa.BufferReader(footer.content[:]))
        self._columns = _columns(context, file, metadata.schema.to_arrow_schema())
        paths = [metadata.schema.column(i).path for i in range(metadata.num_columns)]
        self._leaves = [leaf for name in self._columns for leaf in _leaves(paths, name)]
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        self.edges = [0, *accumulate(group.num_rows for group in groups)]
        sizes = (sum(g.column(at).total_uncompressed_size for at in self._leaves) for g in groups)
        self.byte_edges = [0, *accumulate(sizes)]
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
            yield Block([_bad(self._file, row, self._context.too_large)], 0, [row], 0)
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
        held = None
        for batch in reader.iter_batches(step, [group], self._columns, use_threads=False):
            values = _select(batch, self._columns)
            held = values if held is None else pa.concat_arrays([held, values])
            if len(held) >= min(step, end - row):  # A batch may come short.
                yield self._block(group, row, held[:step])
                row += step
                held = held[step:] if len(held) > step else None
        if row < end:
            raise UserError(f"{self._file} has fewer rows than its footer says. Replace it.")

    def column_bytes(self) -> tuple[int, int]:
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        chunks = (group.column(leaf) for group in groups for leaf in self._leaves)
        return sum(chunk.total_compressed_size for chunk in chunks), self.byte_edges[-1]

    def _footer(self) -> _Footer:
        """The file's end, which its last 8 bytes give the length of."""
        with self._open() as file:
            size = file.seek(0, os.SEEK_END)
            start = file.seek(max(size - (_REMOTE_TAIL_BYTES if self._file.remote else 8), 0))
            end = file.read()
            first = size - 8 - int.from_bytes(end[-8:-4], "little")
            if end.endswith(b"PAR1") and 0 < first < start:
                file.seek(first)
                end = file.read(start - first) + end
        return _Footer(end)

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


class ArrowGroups(RowGroups):
    """A local Arrow file's record batches, memory-mapped."""

    def __init__(self, context: ReadContext, file: DataFile) -> None:
        super().__init__(context, file)
        with pa.memory_map(file.location) as mapped:
            is_stream = mapped.read(6) != b"ARROW1"
            mapped.seek(0)
            content = mapped.read_buffer()
        reader = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(content)
        self._columns = _columns(context, file, reader.schema)
        # A stream has no index, but walking it touches only the batches' headers.
        self._batch = list(reader).__getitem__ if is_stream else reader.get_batch
        count = reader.stats.num_record_batches if is_stream else reader.num_record_batches
        batches = (self._batch(group).select(self._columns) for group in range(count))
        counts = [(batch.num_rows, batch.nbytes) for batch in batches]
        self.edges = [0, *accumulate(rows for rows, _ in counts)]
        self.byte_edges = [0, *accumulate(size for _, size in counts)]
        self.nbytes = (1 << 16) + count * len(reader.schema) * _COLUMN_CHUNK_METADATA_BYTES
        # Batches that are larger than their file were compressed, and are no view of the map.
        if is_stream and (held := sum(self._batch(n).nbytes for n in range(count))) > len(content):
            self.nbytes += held

    def block_rows(self, group: int) -> int:
        return max(1, self.edges[group + 1] - self.edges[group])

    def blocks(self, group: int) -> Iterator[Block]:
        yield self._block(group, self.edges[group], _select(self._batch(group), self._columns))

    def column_bytes(self) -> tuple[int, int]:
        return self.byte_edges[-1], self.byte_edges[-1]


def row_groups(context: ReadContext, file: DataFile) -> RowGroups:
    kind: Any = ParquetGroups if file.format == "parquet" else ArrowGroups
    return context.cache.get((file, "groups"), partial(kind, context, file))


class GroupReader:
    """A range of rows: its row groups in shuffled order, a window for each block."""

    def __init__(self, context: ReadContext, piece: Piece, seed: int | None) -> None:
        self._context, self._file = context, piece.file
        groups = row_groups(context, piece.file)
        edges = groups.edges
        low, high = (_boundary(groups, at, piece) for at in (piece.low, piece.high))
        touched = range(bisect_right(edges, low) - 1, bisect_left(edges, high))
        order = range(len(touched)) if seed is None else shuffled(len(touched), seed)
        # Each is a group, a block of it, the piece's rows in that, and who shares them.
        self._windows: list[tuple[int, int, range, bool, bool]] = []
        for group in (touched[place] for place in order):
            first, end = edges[group : group + 2]
            step, shares_group = groups.block_rows(group), low > first or high < end
            for number, start in enumerate(range(first, end, step)):
                stop = min(start + step, end)
                if rows := range(max(low, start) - start, min(high, stop) - start):
                    shares_block = len(rows) < stop - start
                    self._windows.append((group, number, rows, shares_block, shares_group))

    def window(self, number: int) -> Window | None:
        if number >= len(self._windows):
            return None
        group, block, rows, shares_block, shares_group = self._windows[number]
        if self._file.format == "arrow":  # It is mapped, and so is not read through the storage.
            self._file.require_unchanged(os.stat(self._file.location))
        cache, name = self._context.cache, (self._file, "group", group)
        self._run = cache.shared(name, BlockRun)  # Held from one window to the next.
        start = partial(_group_blocks, self._context, self._file, group)
        load = partial(nth_block, cache, name, self._run, start, shares_group, block)
        load()
        return Window((name, block), load, rows, shares_block, number + 1)


def _group_blocks(context: ReadContext, file: DataFile, group: int) -> Iterator[Block]:
    return row_groups(context, file).blocks(group)


def arrow_records(
    context: ReadContext, file: DataFile, stream: io.BufferedReader
) -> Iterator[tuple[Deferred, int]]:
    """For a remote or compressed file. The file format is the stream format after 8 bytes."""
    if stream.peek(6)[:6] == b"ARROW1":
        stream.read(8)
    reader = pa.ipc.open_stream(stream)
    columns, row = _columns(context, file, reader.schema), 0
    for batch in reader:
        rows = _Rows(context, file, columns, row, _select(batch, columns))
        size = batch.nbytes // max(len(rows), 1)
        for index in range(len(rows)):
            yield rows[index], size
        row += len(rows)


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


def _boundary(groups: RowGroups, at: int, piece: Piece) -> int:
    """The row at a share of the file, moved to a row group's edge if one is within the slack."""
    rows = groups.edges
    if at in (0, piece.scale) or not rows[-1]:
        return rows[-1] * at // piece.scale
    marks = rows if piece.counts_rows else groups.byte_edges
    mark = marks[-1] * at // piece.scale
    after = bisect_left(marks, mark)
    nearest = min(range(max(after - 1, 0), after + 1), key=lambda edge: abs(marks[edge] - mark))
    if abs(marks[nearest] - mark) * piece.scale <= piece.slack * marks[-1]:
        return rows[nearest]
    (first, end), (low, high) = (each[after - 1 : after + 1] for each in (rows, marks))
    return first + (end - first) * (mark - low) // (high - low)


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
