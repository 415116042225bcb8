"""Doing file work on several ranks so that all of them succeed, or all raise the same error."""

import errno
import logging
import pickle
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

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
    """The ranks of a gloo group, or this process alone if there is none.

    They send messages and use no collectives. With a `tag` of its own, a second thread can
    therefore share the group, where another group would cost each rank a socket for each rank.
    """

    def __init__(self, group: dist.ProcessGroup | None, tag: int = 0) -> None:
        self.group, self._tag = group, tag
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
        if self.rank == 0:
            return [value, *self._receive(range(1, self.size))]
        self._send([value], [0])
        return []

    def _scatter(self, values: list[Any]) -> Any:
        if self.rank != 0:
            return self._receive([0])[0]
        self._send(values[1:], range(1, self.size))
        return values[0]

    def _send(self, values: list[Any], peers: Sequence[int]) -> None:
        parcels = [torch.frombuffer(bytearray(pickle.dumps(v)), dtype=torch.uint8) for v in values]
        self._move("send", [torch.tensor([len(each)], device="cpu") for each in parcels], peers)
        self._move("send", parcels, peers)

    def _receive(self, peers: Sequence[int]) -> list[Any]:
        sizes = self._move("recv", [torch.tensor([0], device="cpu") for _ in peers], peers)
        parcels = [torch.empty(int(size), dtype=torch.uint8, device="cpu") for size in sizes]
        return [pickle.loads(each.numpy().data) for each in self._move("recv", parcels, peers)]

    def _move(self, way: str, tensors: list[Tensor], peers: Sequence[int]) -> list[Tensor]:
        pairs = zip(tensors, peers, strict=True)
        for work in [getattr(self.group, way)([each], peer, self._tag) for each, peer in pairs]:
            work.wait()
        return tensors


def _attempt(work: Callable[[], Result], doing: str) -> Result | FlameError:
    try:
        return work()
    except Exception as error:
        return explain(error, doing)
