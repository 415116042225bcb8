"""A WebDataset shard's samples as records, in windows that are known by their offset."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from flame.data.formats import sequential
from flame.data.formats.records import (
    RECORD_OVERHEAD_BYTES,
    BadRecord,
    ListBlock,
    Malformed,
    Piece,
    ReadContext,
    Record,
    Window,
)
from flame.data.formats.webdataset import END, Samples, ShardSample, shard_samples
from flame.data.shuffle import hash_seed
from flame.data.sources.choosing import is_image_name
from flame.data.sources.storage import DataFile

# A window also ends after this many times its size in images that are dropped, to come in time.
_PASSED_PER_KEPT = 8


@dataclass
class _OpenShard:
    samples: Samples
    nbytes: int = 2 << 20


@dataclass
class _ShardBlock(ListBlock):
    following: int = END


class ShardReader:
    """With the offset, a resume seeks in a plain tar. Others are read up to it, unparsed."""

    def __init__(self, context: ReadContext, piece: Piece) -> None:
        self._context, self._piece = context, piece

    def window(self, number: int) -> Window | None:
        if number == END:
            return None
        file, low, scale = self._piece.file, self._piece.low, self._piece.scale
        key = (file, "block", number)
        load = partial(self._context.cache.get, key, partial(self._load, number))
        block = load()
        # Lanes that share a shard take its samples in turn, from a start that favours none.
        indices = range((low + hash_seed(number)) % scale, len(block), scale)
        return Window(key, load, indices, block.span, scale > 1, block.following)

    def _load(self, start: int) -> _ShardBlock:
        context, file = self._context, self._piece.file
        shard = context.cache.pop(("reader", file, start))
        if shard is None:
            if start and context.cache.is_full and (file.compression or not file.has_ranges):
                context.cache.warn_too_small()
            shard = _OpenShard(
                shard_samples(context.storage, file, context.max_record_bytes, start)
            )
        block = _next_block(context, file, shard.samples, start)
        if block.following != END:
            context.cache.put(("reader", file, block.following), shard)
        return block


def scan_shard(
    context: ReadContext, file: DataFile, report: Callable[[float], None] | None
) -> Iterator[Record]:
    """Past the cache, so that a command ends as soon as its reader has seen enough."""
    with closing(shard_samples(context.storage, file, context.max_record_bytes)) as samples:
        start = 0
        while start != END:
            block = _next_block(context, file, samples, start)
            yield from (block[index] for index in range(len(block)))
            start = block.following
            if report:
                report(block.span[1])


def _next_block(context: ReadContext, file: DataFile, samples: Samples, start: int) -> _ShardBlock:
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
    block = _ShardBlock([partial(_record, context, s, nearby) for s in taken], size)
    stored = 0 if file.compression else file.size
    before, after = (min(at / stored, 1) if stored else 0 for at in (start, following))
    block.span, block.following = (before, 1 if following == END else after), following
    return block


def _record(context: ReadContext, sample: ShardSample, nearby: set[str]) -> Record:
    bad = partial(BadRecord, sample.file, f"sample {sample.key}")
    if sample.problem:
        return bad(sample.problem)
    try:
        return context.decoder.from_sample(sample, nearby, bad)
    except Malformed as error:
        return bad(str(error))
