"""The one place where a process keeps decoded data, capped in bytes."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

logger = logging.getLogger(__name__)


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=Sized)


class Cache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self.is_full = False
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._locks: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._guard = threading.RLock()
        self._warned = False

    def get(self, key: Hashable, load: Callable[[], Value]) -> Value:
        """Threads that want the same key wait for one load."""
        if (value := self.find(key)) is None:
            with self.lock(key):
                if (value := self.find(key)) is None:
                    value = load()
                    self.put(key, value)
        return value

    def find(self, key: Hashable) -> Any:
        with self._guard:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Sized) -> None:
        with self._guard:
            self.pop(key)
            self._entries[key] = (value, value.nbytes)
            self.used += value.nbytes
            while self.used > self.capacity and len(self._entries) > 1:
                self.pop(next(iter(self._entries)))
                self.is_full = True

    def pop(self, key: Hashable) -> Any:
        with self._guard:
            value, size = self._entries.pop(key, (None, 0))
            self.used -= size
            return value

    def lock(self, key: Hashable) -> Any:
        with self._guard:
            return self._locks.setdefault(key, threading.RLock())

    def warn_too_small(self) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "Data in use no longer fits in training.data_cache_mib (%d) and is being read "
                "again. The rows are the same; raise it to load faster.",
                self.capacity >> 20,
            )

    def clear(self) -> None:
        with self._guard:
            self._entries.clear()
            self.used = 0
