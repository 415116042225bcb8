"""Files that can only be read from their start: compressed ones, JSON arrays and CSV."""

import io
import threading
from collections.abc import Callable, Hashable, Iterator
from functools import partial

from flame.data.formats.blocks import END, RECORD_OVERHEAD_BYTES, Block, Piece, Window, list_bytes
from flame.data.formats.cache import Cache
from flame.data.formats.decoding import decompressed
from flame.data.formats.records import Deferred, ReadContext
from flame.data.sources.storage import DataFile

BLOCK_BYTES = 4 << 20

# A record and its size, and its place if that is not its number.
Entry = tuple[Deferred, int] | tuple[Deferred, int, int]
Decoder = Callable[[ReadContext, DataFile, io.BufferedReader], Iterator[Entry]]


class BlockRun:
    """Blocks that must be decoded in order. The lanes that read them hold it, and share it.

    Its open decoders are not in the cache, which would make a lane start its file again.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        # By the number of the block that each gives next.
        self.decoders: dict[int, Iterator[Block]] = {}


def nth_block(
    cache: Cache,
    name: Hashable,
    run: BlockRun,
    start: Callable[[], Iterator[Block]],
    is_shared: bool,
    number: int,
) -> Block:
    """Cached under (name, number). Those on the way to it are too, if other lanes may want them."""
    kept = (cache.capacity + cache.scratch.capacity) // (2 * BLOCK_BYTES) if is_shared else 0
    if (block := cache.find((name, number))) is not None:
        return block
    with run.lock:
        if (block := cache.find((name, number))) is not None:
            return block
        reached = max((at for at in run.decoders if at <= number), default=0)
        blocks = run.decoders.pop(reached, None) or start()
        for at in range(reached, number + 1):
            if (block := next(blocks, None)) is None:
                raise EOFError("it has fewer records than it should")
            if at >= number - kept:
                cache.put((name, at), block)
        if block.following != END:
            run.decoders[number + 1] = blocks
        return block


class SequentialReader:
    """Lanes that share a file each take some records of every block, which is decoded once."""

    def __init__(self, context: ReadContext, piece: Piece, decoder: Decoder) -> None:
        cache, file = context.cache, piece.file
        run, start = cache.shared(file, BlockRun), partial(file_blocks, context, file, decoder)
        self._piece = piece
        self._load = partial(nth_block, cache, file, run, start, not piece.is_whole)

    def window(self, number: int) -> Window:
        piece, block = self._piece, self._load(number)
        load, indices = partial(self._load, number), piece.takes(block.first, len(block))
        return Window((piece.file, number), load, indices, not piece.is_whole, block.following)


def file_blocks(context: ReadContext, file: DataFile, decoder: Decoder) -> Iterator[Block]:
    """The last may be empty."""
    items: list[Deferred] = []
    places: list[int] = []
    number = first = content_bytes = 0
    before = 0.0

    def cut(reached: float, following: int) -> Block:
        """No reference to the block stays here, so the cache can free it."""
        nonlocal items, places, number, first, content_bytes, before
        numbers, size = range(first, first + len(items)), list_bytes(items, content_bytes)
        block = Block(items, size, places or numbers, reached - before, first, following)
        items, places, content_bytes = [], [], 0
        number, first, before = following, numbers.stop, reached
        return block

    with context.storage.open(file) as stored:
        stored_size = context.storage.size(file)
        for item, size, *place in decoder(context, file, decompressed(file, stored)):
            items.append(item)
            places += place
            content_bytes += size
            if content_bytes + RECORD_OVERHEAD_BYTES * len(items) >= BLOCK_BYTES:
                can_tell = stored_size and not stored.closed
                yield cut(stored.tell() / stored_size if can_tell else before, number + 1)
    yield cut(1, END)
