"""One lane's tokens from shards. It reads only what a row takes, and holds no tokens."""

from itertools import chain
from os import pread

import numpy as np

from flame.data.lanes import Cursor, Draft
from flame.data.shards import ShardFile, ShardSource, open_shard
from flame.data.shuffle import endless_order, lane_places
from flame.data.source import WHOLE_UNIT, Position

# Documents are drawn this many at a time, since numpy's cost is mostly for each call.
_CHUNK = 2048


class ShardFeed:
    def __init__(
        self, source: ShardSource, seed: int, lane: int, lanes: int, cursor: Cursor
    ) -> None:
        self._source, self._start = source, cursor.position
        self._unit, self._offset, self._tokens = cursor.position.unit, cursor.offset, cursor.tokens
        places = lane_places(lane, lanes, self._unit, _CHUNK)
        orders = (endless_order(chunk, source.identity.units, seed) for chunk in places)
        self._documents = chain.from_iterable(map(source.locate, orders))
        # The current document's shard, and where its ids begin and end there.
        self._current: tuple[ShardFile, int, int] | None = None

    @property
    def cursor(self) -> Cursor:
        progress = self._start.progress if self._current is None else WHOLE_UNIT
        return Cursor(Position(self._unit, progress=progress), self._offset, self._tokens)

    @property
    def is_inside_document(self) -> bool:
        return self._current is not None and self._current[1] + self._offset < self._current[2]

    def fill(self, draft: Draft, one_document: bool) -> int:
        """With short documents this loop is most of the loader's time, so it calls little."""
        if self._current is None:
            file, number = next(self._documents)
            first, end = open_shard(file).offsets[number : number + 2]
        else:
            file, first, end = self._current
        documents, width = self._documents, self._source.dtype.itemsize
        starts, length, longest = draft.starts, draft.length, draft.longest
        shard, at, unit = open_shard(file), first + self._offset, self._unit
        filled = before = length - draft.room
        parts: list[bytes] = []
        while filled < length:
            if at >= end:
                if one_document and parts:
                    break
                file, number = next(documents)
                shard = open_shard(file)
                first = at = shard.offsets[number]
                end = shard.offsets[number + 1]
                unit += 1
            size = end - at
            if size > longest or filled + size > length:
                size = min(longest, length - filled)
            parts.append(pread(shard.descriptor, size * width, at * width))
            starts.append(filled)
            at += size
            filled += size
        draft.ids.append(np.frombuffer(b"".join(parts), self._source.dtype))
        draft.room = length - filled
        self._source.count_lookups(unit - self._unit)
        self._current, self._unit, self._offset = (file, first, end), unit, at - first
        self._tokens += filled - before
        return filled - before
