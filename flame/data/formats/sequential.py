"""Files that can only be read from their start: compressed ones, JSON arrays and CSV."""

import io
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial

from flame.data.formats.cache import Cache
from flame.data.formats.decoding import decompressed
from flame.data.formats.records import (
    RECORD_OVERHEAD_BYTES,
    Block,
    Deferred,
    ListBlock,
    Piece,
    ReadContext,
    Window,
)
from flame.data.sources.storage import DataFile

BLOCK_BYTES = 4 << 20
_OPEN_READER_BYTES = 6 << 20
# How far behind an open reader may be and still be used. Further back it is another lane's.
_NEAR_BLOCKS = 16

Decoder = Callable[[ReadContext, DataFile, io.BufferedReader], Iterator[tuple[Deferred, int]]]


@dataclass
class _OpenReader:
    blocks: Iterator[Block]
    nbytes: int = _OPEN_READER_BYTES


def nth_block(
    cache: Cache,
    run: Hashable,
    number: int,
    count: int | None,
    start: Callable[[], Iterator[Block]],
) -> Block:
    """A block of a run that must be decoded in order; an empty one after its end.

    The reader is kept in the cache for the next block. Without one, the run is started again.
    """
    with cache.lock(run):
        reader, reached = None, 0
        for near in range(number, max(number - _NEAR_BLOCKS, 0), -1):
            if reader := cache.pop(("reader", run, near)):
                reached = near
                break
        reader = reader or _OpenReader(start())
        for _ in range(reached, number):
            next(reader.blocks, None)
        block = next(reader.blocks, None)
        if block is None:
            return ListBlock([], 0)
        if number + 1 != count:
            cache.put(("reader", run, number + 1), reader)
        return block


class SequentialReader:
    """Lanes that share a file each take every scale-th record, from blocks decoded once."""

    def __init__(self, context: ReadContext, piece: Piece, decoder: Decoder) -> None:
        self._context, self._piece, self._decoder = context, piece, decoder

    def window(self, number: int) -> Window | None:
        file, low, scale = self._piece.file, self._piece.low, self._piece.scale
        cache = self._context.cache
        key = (file, "block", number)
        load = partial(cache.get, key, partial(nth_block, cache, file, number, None, self._blocks))
        block = load()
        assert isinstance(block, ListBlock)
        if not len(block):
            if scale == 1:
                cache.pop(key)
            return None
        indices = range((low - block.first) % scale, len(block), scale)
        return Window(key, load, indices, block.span, shared=scale > 1)

    def _blocks(self) -> Iterator[Block]:
        file, storage = self._piece.file, self._context.storage
        with storage.open(file) as stored:
            stored_size = storage.size(file)
            block = ListBlock([], 0)
            for item, size in self._decoder(self._context, file, decompressed(file, stored)):
                block.items.append(item)
                block.content_bytes += size
                if block.content_bytes + RECORD_OVERHEAD_BYTES * len(block.items) >= BLOCK_BYTES:
                    can_tell = stored_size and not stored.closed and stored.seekable()
                    reached = stored.tell() / stored_size if can_tell else 0
                    block.span = (block.span[0], reached)
                    following = ListBlock([], 0, block.first + len(block), (reached, reached))
                    # Handed over without a reference here, so that the cache can free it.
                    held, block = [block], following
                    yield held.pop()
            block.span = (block.span[0], 1)
        yield block
