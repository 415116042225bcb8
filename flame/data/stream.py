"""The stream of batches. Row n of a run comes from lane n mod L, whichever rank reads it."""

import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from flame.config.data import DataConfig
from flame.data.batch import Batch, Row
from flame.data.lanes import Cursor, Ingredient, Lane, LaneState
from flame.data.opening import SourceOpener
from flame.data.packing import Packing
from flame.data.position import SavedSource, StreamPosition, describe_progress, merge_states
from flame.data.retry import Closed
from flame.data.shuffle import derive_seed, shuffled
from flame.data.source import check_bad_records
from flame.data.spec import source_specs
from flame.data.threads import parallel_map
from flame.data.tokenizer import Tokenizer

__all__ = [
    "Stream",
    "check_bad_records",
    "describe_progress",
    "merge_states",
    "open_packed_stream",
    "open_stream",
]

logger = logging.getLogger(__name__)

_CLOSE_WAIT_SECONDS = 2


def open_stream(
    config: DataConfig,
    tokenizer: Tokenizer,
    *,
    global_rows: int,
    replica: int = 0,
    replicas: int = 1,
    state: dict[str, Any] | None = None,
) -> "Stream":
    return open_packed_stream(Packing(config, tokenizer), global_rows, replica, replicas, state)


def open_packed_stream(
    packing: Packing, global_rows: int, replica: int, replicas: int, state: dict[str, Any] | None
) -> "Stream":
    config = packing.config
    specs = source_specs(config)
    if state is None:
        position = StreamPosition(global_rows, config.seed, packing.describe())
    else:
        position = StreamPosition.from_json(state)
        position.check_resume(packing.describe(), global_rows, config.seed)
    opener = packing.opener(position.lanes)
    try:
        sources = parallel_map(
            lambda spec: opener.open(spec, position.saved_commit(spec.name)), specs, workers=8
        )
        pairs = list(zip(specs, sources, strict=True))
        numbers = position.enrol([SavedSource(spec.name, s.identity) for spec, s in pairs])
    except BaseException:
        opener.close()
        raise
    ingredients = [
        Ingredient(number, spec.name, source, derive_seed(position.seed, number), spec.share)
        for number, (spec, source) in zip(numbers, pairs, strict=True)
    ]
    share = _Share(global_rows, position.lanes, replica, replicas)
    return Stream(_Loader(packing, opener, ingredients, position, share), position)


@dataclass(frozen=True)
class _Share:
    """Which rows of a step a replica takes.

    A step's rows are sorted by lane and cut into one run a replica, so a replica keeps to the
    same few lanes. Two replicas read the same lane only where a cut falls within its rows.
    """

    global_rows: int
    lanes: int
    replica: int
    replicas: int

    @property
    def slots(self) -> range:
        low, high = (
            self.global_rows * n // self.replicas for n in (self.replica, self.replica + 1)
        )
        return range(low, high)

    @property
    def rows_a_lane(self) -> int:
        return max(self.global_rows // self.lanes, 1)

    def own_lanes(self) -> list[int]:
        slots = {slot // self.rows_a_lane for slot in self.slots}
        return [lane for lane in range(self.lanes) if lane % self.global_rows in slots]

    def takes(self, lane: int, turn: int) -> bool:
        return lane % self.global_rows * self.rows_a_lane + turn in self.slots


class _Loader:
    """Makes batches, each with the lanes' states after it."""

    def __init__(
        self,
        packing: Packing,
        opener: SourceOpener,
        ingredients: list[Ingredient],
        position: StreamPosition,
        share: _Share,
    ) -> None:
        self._packing, config = packing, packing.config
        self.config, self.opener, self.ingredients, self.share = config, opener, ingredients, share
        self._rows, self._slots = position.rows, share.slots
        mixed = [ingredient for ingredient in ingredients if ingredient.share > 0]
        # Threads only get in each other's way when there is nothing to tokenise or wait for.
        is_ready = all(packing.is_ready(ingredient.source) for ingredient in mixed)
        self._workers = 1 if is_ready else config.num_workers
        phases = (
            shuffled(position.lanes, derive_seed(position.seed, "mix")) + 0.5
        ) / position.lanes
        self._lanes: dict[int, Lane] = {}
        for lane in share.own_lanes():
            state = position.lane_states.get(lane, LaneState(0, None, {}))
            feeds = [
                packing.feed(each, lane, position.lanes, state.cursors.get(each.number, Cursor()))
                for each in mixed
            ]
            self._lanes[lane] = Lane(config, mixed, feeds, float(phases[lane]), state)
        self.first_states = {number: lane.state() for number, lane in self._lanes.items()}
        self._bad = {lane: _bad_records(state) for lane, state in self.first_states.items()}
        self._bad_at_start = sum(source.identity.bad for source in position.sources)

    def load(self) -> tuple[Batch, dict[int, LaneState]]:
        share = self.share
        firsts = {lane: (lane - self._rows) % share.lanes for lane in self._lanes}
        due = [lane for lane, first in firsts.items() if first < share.global_rows]
        rows: dict[int, Row] = {}
        for lane, made in zip(due, parallel_map(self._make_rows, due, self._workers), strict=True):
            for turn, row in enumerate(made):
                if share.takes(lane, turn):
                    rows[firsts[lane] + turn * share.lanes] = row
        self._rows += share.global_rows
        states = {lane: self._lanes[lane].state() for lane in due}
        self._bad |= {lane: _bad_records(state) for lane, state in states.items()}
        # A lane that two replicas read is counted by the first.
        bad = sum(count for lane, count in self._bad.items() if count and share.takes(lane, 0))
        bad += self._bad_at_start if share.replica == 0 else 0
        check_bad_records(bad, self.config.max_bad_records)
        names = [ingredient.name for ingredient in self.ingredients]
        ordered = dict(sorted(rows.items()))
        return self._packing.collate(ordered, names, bad), states

    def _make_rows(self, lane: int) -> list[Row]:
        if self.opener.closed.is_set():
            raise Closed
        return [self._lanes[lane].next_row() for _ in range(self.share.rows_a_lane)]


class _Prefetcher:
    """Runs the loader in a thread, a few steps ahead. With no workers, it loads when asked."""

    def __init__(self, loader: _Loader) -> None:
        self._loader = loader
        self._ready: deque[tuple[Batch, dict[int, LaneState]] | Exception] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        if loader.config.num_workers:
            self._start(self._run)

    def wait(self, timeout: float | None) -> bool:
        if self._thread is None and not self._ready:
            if timeout is None:
                self._load()
            else:
                self._start(self._load)  # A read may stall for longer than the caller can wait.
        with self._changed:
            return self._changed.wait_for(lambda: bool(self._ready), timeout)

    def take(self) -> tuple[Batch, dict[int, LaneState]]:
        self.wait(None)
        with self._changed:
            item = self._ready[0]
            if isinstance(item, Exception):
                raise item  # It stays in the queue: a stream that has failed stays failed.
            self._ready.popleft()
            if not self._loader.config.num_workers:
                self._thread = None
            self._changed.notify_all()
        return item

    def close(self) -> None:
        self._loader.opener.close()
        with self._changed:
            self._ready.clear()
            self._ready.append(ValueError("The stream is closed."))
            self._changed.notify_all()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(_CLOSE_WAIT_SECONDS)

    def _start(self, work: Callable[[], object]) -> None:
        self._thread = threading.Thread(target=work, name="flame-data", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        closed, depth = self._loader.opener.closed, self._loader.config.prefetch_factor
        while not closed.is_set() and self._load():
            with self._changed:
                self._changed.wait_for(lambda: len(self._ready) < depth or closed.is_set())

    def _load(self) -> bool:
        item: tuple[Batch, dict[int, LaneState]] | Exception
        try:
            item = self._loader.load()
        except Exception as error:
            item = error
        with self._changed:
            self._ready.append(item)
            self._changed.notify_all()
        return not isinstance(item, Exception)


class Stream:
    """One replica's batches. Its state is that of the last batch taken, not the last loaded."""

    def __init__(self, loader: _Loader, position: StreamPosition) -> None:
        self.source_names = [ingredient.name for ingredient in loader.ingredients]
        self._ingredients, self._global_rows = loader.ingredients, loader.share.global_rows
        self._position = replace(position, lane_states=dict(loader.first_states))
        self._passes = [self._latest_pass(each, loader.first_states) for each in self._ingredients]
        self._prefetcher = _Prefetcher(loader)
        self.close = weakref.finalize(self, self._prefetcher.close)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Batch:
        batch, states = self._prefetcher.take()
        self._position.rows += self._global_rows
        self._position.lane_states |= states
        self._log_new_passes(states)
        return batch

    def wait(self, timeout: float) -> bool:
        """Whether next would now return, or raise, without blocking."""
        return self._prefetcher.wait(timeout)

    def state(self) -> dict[str, Any]:
        return self._position.to_json()

    def _log_new_passes(self, states: dict[int, LaneState]) -> None:
        for index, ingredient in enumerate(self._ingredients):
            before, now = self._passes[index], self._latest_pass(ingredient, states)
            if now > before:
                self._passes[index] = now
                # A tiny source starts a pass at every step, so later passes are logged sparsely.
                if now <= 10 or now.bit_length() > before.bit_length():
                    logger.info("%s: starting pass %d.", ingredient.name, now)

    def _latest_pass(self, ingredient: Ingredient, states: dict[int, LaneState]) -> int:
        lanes, number = self._position.lanes, ingredient.number
        places = (
            lane + lanes * cursor.position.unit
            for lane, state in states.items()
            if (cursor := state.cursors.get(number)) and cursor.tokens
        )
        return max(places, default=0) // ingredient.source.identity.units + 1


def _bad_records(state: LaneState) -> int:
    return sum(cursor.position.bad for cursor in state.cursors.values())
