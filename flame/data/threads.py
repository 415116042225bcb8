"""Daemon threads, because the standard pools keep a process alive until a stuck read returns."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_background(function: Callable[[], Result]) -> Future[Result]:
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="flame-data", daemon=True).start()
    return future


def parallel_map(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int
) -> list[Result]:
    """Like map. Of several failures it raises the earliest item's, whatever the timing."""
    if workers <= 1 or len(items) <= 1:
        return [function(item) for item in items]
    results: dict[int, Result] = {}
    failures: dict[int, Exception] = {}
    pending = iter(range(len(items)))

    def work() -> None:
        while not failures and (index := next(pending, None)) is not None:
            try:
                results[index] = function(items[index])
            except Exception as error:
                failures[index] = error

    helpers = [in_background(work) for _ in range(min(workers, len(items)) - 1)]
    work()
    for helper in helpers:
        helper.result()
    if failures:
        raise failures[min(failures)]
    return [results[index] for index in range(len(items))]
