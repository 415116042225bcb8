"""Doing file work on several ranks so that all of them succeed, or all raise the same error."""

import errno
import logging
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from flame.errors import FlameError
from flame.log import log_to_file

Local = TypeVar("Local")
Result = TypeVar("Result")


def explain(error: Exception, doing: str) -> FlameError:
    """One message for a failure. torch wraps a failed write in errors of its own: unwrap it."""
    if isinstance(error, FlameError):
        return error
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        log_to_file(logging.ERROR, "".join(traceback.format_exception(error)))
        return FlameError(f"Could not {doing}: {type(error).__name__}: {error}")
    full = cause.errno in (errno.ENOSPC, errno.EDQUOT)
    return FlameError(f"Could not {doing}: {cause}." + (" Free some space." if full else ""))


class Ranks:
    """The ranks of a gloo group, or this process alone if there is none."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.rank = group.rank() if group else 0
        self.size = group.size() if group else 1

    def exchange(
        self, doing: str, local: Callable[[], Local], root: Callable[[list[Local]], list[Result]]
    ) -> Result:
        """Run `local` on each rank; rank 0 then turns the results into one answer for each."""
        results = self._gather(_attempt(local, doing))
        answers: Any = None
        if self.rank == 0:
            failure = next((result for result in results if isinstance(result, FlameError)), None)
            answers = failure or _attempt(lambda: root(results), doing)
            if isinstance(answers, FlameError):
                answers = [answers] * self.size
        answer = self._scatter(answers)
        if isinstance(answer, FlameError):
            raise answer
        return answer

    def reduce(
        self, doing: str, local: Callable[[], Local], root: Callable[[list[Local]], Result]
    ) -> Result:
        """As `exchange`, with the same answer for all."""
        return self.exchange(doing, local, lambda results: [root(results)] * self.size)

    def on_each(self, doing: str, work: Callable[[], object]) -> None:
        self.reduce(doing, work, lambda _: None)

    def on_first(self, doing: str, work: Callable[[], Result]) -> Result:
        return self.reduce(doing, lambda: None, lambda _: work())

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            into = values if self.rank == 0 else None
            dist.gather_object(value, into, group=self.group, group_dst=0)
        return values

    def _scatter(self, values: list[Any]) -> Any:
        if self.size == 1:
            return values[0]
        received: list[Any] = [None]
        dist.scatter_object_list(received, values, group=self.group, group_src=0)
        return received[0]


def _attempt(work: Callable[[], Result], doing: str) -> Result | FlameError:
    try:
        return work()
    except Exception as error:
        return explain(error, doing)
