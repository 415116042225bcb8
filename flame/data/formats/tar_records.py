"""A WebDataset shard's samples as records, in windows that are known by their offset."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial

from flame.data.formats import sequential
from flame.data.formats.blocks import END, RECORD_OVERHEAD_BYTES, Block, Piece, Window, list_bytes
from flame.data.formats.records import BadRecord, Malformed, ReadContext, Record
from flame.data.formats.webdataset import ShardSample, shard_samples
from flame.data.shuffle import hash_seed
from flame.data.sources.choosing import is_image_name
from flame.data.sources.storage import DataFile

# A window also ends after this many times its size in images that are dropped, to come in time.
_PASSED_PER_KEPT = 8


class ShardReader:
    """With the offset, a resume seeks in a plain tar. Others are read up to it, unparsed."""

    def __init__(self, context: ReadContext, piece: Piece) -> None:
        self._context, self._piece = context, piece
        self._run = context.cache.shared(piece.file, sequential.BlockRun)

    def window(self, number: int) -> Window:
        piece, key = self._piece, (self._piece.file, number)
        load = partial(self._context.cache.get, key, partial(self._load, number))
        block = load()
        # The samples before it are not counted, so a start that favours no lane stands in.
        indices = piece.takes(-hash_seed(number), len(block))
        return Window(key, load, indices, not piece.is_whole, block.following)

    def _load(self, start: int) -> Block:
        decoders = self._run.decoders
        blocks = decoders.pop(start, None) or shard_blocks(self._context, self._piece.file, start)
        block = next(blocks)
        if block.following != END:
            decoders[block.following] = blocks
        return block


def shard_blocks(context: ReadContext, file: DataFile, start: int = 0) -> Iterator[Block]:
    with closing(shard_samples(context.storage, file, context.max_record_bytes, start)) as samples:
        while start != END:
            held = [_next_block(context, file, samples, start)]
            start = held[0].following
            yield held.pop()  # No reference stays here, so the cache can free it.


def _next_block(
    context: ReadContext, file: DataFile, samples: Iterator[ShardSample], start: int
) -> Block:
    taken, size, passed, following = [], 0, 0, END
    for sample in samples:
        if not context.decoder.with_media:  # They would only take memory.
            sample.members = {n: b"" if is_image_name(n) else c for n, c in sample.members.items()}
        taken.append(sample)
        size += sum(map(len, sample.members.values())) + 2 * RECORD_OVERHEAD_BYTES
        passed += sample.size
        if max(size, passed // _PASSED_PER_KEPT) >= sequential.BLOCK_BYTES:
            following = sample.following
            break
    nearby = {name for sample in taken for name in sample.members}
    items = [partial(_record, context, sample, nearby) for sample in taken]
    stored = 0 if file.compression else file.size
    before, after = (min(at / stored, 1) if stored else 0 for at in (start, following))
    share, keys = (1 if following == END else after) - before, [sample.key for sample in taken]
    return Block(items, list_bytes(items, size), keys, share, following=following)


def _record(context: ReadContext, sample: ShardSample, nearby: set[str]) -> Record:
    bad = partial(BadRecord, sample.file, f"sample {sample.key}")
    if sample.problem:
        return bad(sample.problem)
    try:
        return context.decoder.from_sample(sample, nearby, bad)
    except Malformed as error:
        return bad(str(error))
