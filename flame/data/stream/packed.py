"""The stream of batches. Row n of a run comes from lane n mod L, whichever rank reads it."""

import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from flame.config.data import DataConfig
from flame.data.shuffle import hash_seed
from flame.data.sources.spec import source_specs
from flame.data.stream.batch import Batch
from flame.data.stream.lanes import LaneState, MixedSource
from flame.data.stream.loader import Loader, Share
from flame.data.stream.packing import Packing
from flame.data.stream.position import SavedSource, StreamPosition, describe_progress, merge_states
from flame.data.stream.source import check_bad_records
from flame.data.threads import parallel_map
from flame.data.tokenizers.tokenizer import Tokenizer

__all__ = [
    "PackedStream",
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
) -> "PackedStream":
    return open_packed_stream(Packing(config, tokenizer), global_rows, replica, replicas, state)


def open_packed_stream(
    packing: Packing, global_rows: int, replica: int, replicas: int, state: dict[str, Any] | None
) -> "PackedStream":
    config = packing.config
    specs = source_specs(config)
    if state is None:
        position = StreamPosition(global_rows, config.seed, packing.describe())
    else:
        position = StreamPosition.from_json(state)
        position.check_resume(packing.describe(), global_rows, config.seed)
    opener = packing.opener(position.lanes, position.version, position.saved_surveys())
    try:
        sources = parallel_map(
            lambda spec: opener.open(spec, position.saved_commit(spec.name)), specs, workers=8
        )
        pairs = list(zip(specs, sources, strict=True))
        numbers = position.enrol([SavedSource(spec.name, s.identity) for spec, s in pairs])
    except BaseException:
        opener.close()
        raise
    mixture = [
        MixedSource(number, spec.name, source, hash_seed(position.seed, number), spec.share)
        for number, (spec, source) in zip(numbers, pairs, strict=True)
    ]
    share = Share(global_rows, position.lanes, replica, replicas)
    return PackedStream(Loader(packing, opener, mixture, position, share), position)


class _Prefetcher:
    """Runs the loader in a thread, a few steps ahead. With no workers, it loads when asked."""

    def __init__(self, loader: Loader) -> None:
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

    def peek(self) -> tuple[Batch, dict[int, LaneState]]:
        self.wait(None)
        with self._changed:
            item = self._ready[0]
        if isinstance(item, Exception):
            raise item  # It stays in the queue: a stream that has failed stays failed.
        return item

    def take(self) -> tuple[Batch, dict[int, LaneState]]:
        item = self.peek()
        with self._changed:
            self._ready.popleft()
            if not self._loader.config.num_workers:
                self._thread = None
            self._changed.notify_all()
        return item

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSE_WAIT_SECONDS
        self._loader.close(_CLOSE_WAIT_SECONDS)
        with self._changed:
            self._ready.clear()
            self._ready.append(ValueError("The stream is closed."))
            self._changed.notify_all()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(max(deadline - time.monotonic(), 0))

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
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A panic in Rust. The step would wait for ever.
            item = RuntimeError(f"Loading data failed: {error!r}")
            item.__cause__ = error
        with self._changed:
            self._ready.append(item)
            self._changed.notify_all()
        return not isinstance(item, Exception)


class PackedStream:
    """One replica's batches. Its state is that of the last batch taken, not the last loaded."""

    def __init__(self, loader: Loader, position: StreamPosition) -> None:
        self.source_names = [mixed.name for mixed in loader.mixture]
        self._mixture, self._global_rows = loader.mixture, loader.share.global_rows
        self._position = replace(position, lane_states=dict(loader.first_states))
        self._passes = [self._latest_pass(each, loader.first_states) for each in self._mixture]
        self._prefetcher = _Prefetcher(loader)
        self.close = weakref.finalize(self, self._prefetcher.close)

    def __iter__(self) -> "PackedStream":
        return self

    def peek(self) -> Batch:
        return self._prefetcher.peek()[0]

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
        for index, mixed in enumerate(self._mixture):
            before, now = self._passes[index], self._latest_pass(mixed, states)
            if now > before:
                self._passes[index] = now
                # A tiny source starts a pass at every step, so later passes are logged sparsely.
                if now <= 10 or now.bit_length() > before.bit_length():
                    logger.info("%s: starting pass %d.", mixed.name, now)

    def _latest_pass(self, mixed: MixedSource, states: dict[int, LaneState]) -> int:
        lanes, number = self._position.lanes, mixed.number
        places = (
            lane + lanes * cursor.position.unit
            for lane, state in states.items()
            if (cursor := state.cursors.get(number)) and cursor.tokens
        )
        return max(places, default=0) // mixed.source.identity.units + 1
