"""A source too large to index: lanes read it unit by unit, in shuffled windows."""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from flame.data.formats.readers import naming_failures, open_reader, scan_file
from flame.data.formats.records import (
    BadRecord,
    Document,
    ReadContext,
    Record,
    TaskDocument,
    Window,
)
from flame.data.shuffle import hash_seed, shuffled
from flame.data.sources.retry import Closed
from flame.data.sources.spec import is_url
from flame.data.sources.storage import DataFile
from flame.data.stream.source import WHOLE_UNIT, Identity, Position, Source, skip_bad_record
from flame.data.stream.units import Units
from flame.data.threads import in_background

# Records are taken from the cache about this many characters at a time.
_CHUNK_CHARACTERS = 16 << 10


@dataclass(frozen=True)
class _Visit:
    """A window of records, with its place among those that a lane reads."""

    address: tuple[int, int, int]
    file: DataFile
    window: Window
    span: tuple[float, float]


class StreamedSource(Source):
    def __init__(
        self, context: ReadContext, files: list[DataFile], units: Units, identity: Identity
    ) -> None:
        self._context, self._files, self._units = context, files, units
        self._budget = context.max_bad_records
        self.identity = identity
        self._share_read = 0.0

    def read_lane(
        self, lane: int, lanes: int, seed: int, start: Position
    ) -> Iterator[tuple[Position, Document]]:
        empty, bad = start.empty, start.bad
        visits = self._visits(lane, seed, start)
        ahead: Future[_Visit] | None = None
        while True:
            visit, ahead = ahead.result() if ahead else next(visits), None
            count, (before, after) = len(visit.window.indices), visit.span
            # Later passes meet the same records again, and do not count them twice.
            is_first_pass = lane + visit.address[0] * lanes < self._units.count
            is_slow = is_url(visit.file.location) or visit.file.command is not None
            first = start.record if visit.address == start[:3] else 0
            records = self._records(visit, hash_seed(seed, lane, *visit.address), first)
            for index, record in enumerate(records, first):
                if ahead is None and index >= count * 7 // 8 and is_slow:
                    ahead = in_background(partial(next, visits))
                if record is None:
                    empty += is_first_pass
                elif isinstance(record, BadRecord):
                    bad += is_first_pass
                    if is_first_pass or not self._budget:
                        skip_bad_record(record, max(bad, 1), self._budget)
                else:
                    progress = int(WHOLE_UNIT * (before + (after - before) * (index + 1) / count))
                    yield Position(*visit.address, index, progress, empty, bad), record
            if not visit.window.shared:
                self._context.cache.pop(visit.window.key)

    def read_all(self) -> Iterator[Document]:
        total, done = sum(file.size or 1 for file in self._files), 0

        def report(size: int, share: float) -> None:
            self._share_read = (done + size * share) / total

        for file in self._files:
            for record in scan_file(self._context, file, partial(report, file.size or 1)):
                if record is None:
                    self.identity.empty += 1
                elif isinstance(record, BadRecord):
                    self.identity.bad += 1
                    skip_bad_record(record, self.identity.bad, self._budget)
                else:
                    yield record
            done += file.size or 1

    def share_read(self) -> float:
        return min(self._share_read, 1)

    def _visits(self, lane: int, seed: int, start: Position) -> Iterator[_Visit]:
        units = self._units.of_lane(lane, seed, start.unit)
        for unit, (pieces, striped) in enumerate(units, start.unit):
            if self._context.storage.retrier.closed.is_set():
                raise Closed
            order = shuffled(len(pieces), hash_seed(seed, lane, unit))
            for place in range(start.piece if unit == start.unit else 0, len(pieces)):
                piece = pieces[order[place]]
                number = start.window if (unit, place) == start[:2] else 0
                with naming_failures(piece.file):
                    piece_seed = hash_seed(seed, lane, unit, place)
                    reader = open_reader(self._context, piece, piece_seed, striped)
                    while window := reader.window(number):
                        before, after = ((place + share) / len(pieces) for share in window.span)
                        yield _Visit((unit, place, number), piece.file, window, (before, after))
                        number = number + 1 if window.following is None else window.following

    def _records(self, visit: _Visit, seed: int, first: int) -> Iterator[Record]:
        window, cache = visit.window, self._context.cache
        order = shuffled(len(window.indices), seed)
        taken = first
        while taken < len(order):
            if taken > first and cache.find(window.key) is None and cache.is_full:
                cache.warn_too_small()
            chunk: list[Record] = []
            with naming_failures(visit.file):
                block, size = window.load(), 0
                while taken < len(order) and size < _CHUNK_CHARACTERS:
                    chunk.append(record := block[window.indices[order[taken]]])
                    size += _weight(record)
                    taken += 1
            del block  # While the lane waits, only the cache may keep it alive.
            yield from chunk


def _weight(record: Record) -> int:
    if isinstance(record, TaskDocument):
        # More at a time, since the work on each, such as an image's, empties the CPU's caches.
        return len(record) // 64 + 256
    return 16 if record is None or isinstance(record, BadRecord) else len(record)
