"""Starting a case's processes, one for each rank, and hearing how they fare.

Each process imports this module before its environment is set, so it must not import torch.
"""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import traceback
import uuid
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, get_args

from flame.errors import FlameError, UserError
from flame.launch.cluster import allocator_environment, usable_cores
from flame.launch.ports import reserved_port
from flame.profiling.memory import is_out_of_memory
from flame.tools.bench.case import CaseError, Status

_LOG_LINES_SHOWN = 10


@dataclass(frozen=True)
class Spawner:
    """Starts processes that log to `folder`. With `is_cold`, their compile caches are empty."""

    context: Any  # of multiprocessing
    folder: Path
    is_cold: bool = False

    def start(self, ranks: int, work: str, *arguments: Any, is_tuned: bool = False) -> "Processes":
        """Run `work`, a "module:function", with a channel and the arguments on each rank."""
        folder = self.folder / uuid.uuid4().hex
        folder.mkdir()
        caches = {}
        if self.is_cold:
            caches["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
            caches["TRITON_CACHE_DIR"] = str(folder / "triton")
        held = contextlib.ExitStack()
        environments, started = _environments(ranks, held.enter_context(reserved_port())), {}
        # A process inherits this as it starts, which is before it is handed its environment.
        tuning = allocator_environment() if is_tuned else {}
        os.environ.update(tuning)
        try:
            for rank, environment in enumerate(environments):
                ours, theirs = self.context.Pipe()
                log = folder / f"rank-{rank}.log"
                process = self.context.Process(
                    target=_serve, args=(theirs, environment | caches, log, work, arguments)
                )
                process.start()
                theirs.close()
                started[ours] = process, log
            return Processes(started, held)
        finally:
            for name in tuning:
                del os.environ[name]


class Processes:
    """The running ranks of one case, each with a pipe to the command."""

    def __init__(self, ranks: dict[Any, tuple[Any, Path]], held: contextlib.ExitStack) -> None:
        # Each rank's process and log file, by this end of its pipe.
        self._ranks = ranks
        self._held = held

    def tell_all(self) -> None:
        """Tell every rank to run its next turn."""
        for channel in self._ranks:
            with contextlib.suppress(OSError):  # `answers` reports a rank that has died.
                channel.send(None)

    def answers(self) -> list[Any]:
        """Wait for the next message of every rank. Raises `CaseError` as soon as one fails."""
        answers: dict[Any, Any] = {}
        while waiting := [channel for channel in self._ranks if channel not in answers]:
            sentinels = {self._ranks[channel][0].sentinel: channel for channel in waiting}
            for channel in {sentinels.get(ready, ready) for ready in wait([*waiting, *sentinels])}:
                answers[channel] = self._receive(channel)
            if errors := [answer for answer in answers.values() if isinstance(answer, CaseError)]:
                raise min(errors, key=lambda error: get_args(Status).index(error.status))
        return [answers[channel] for channel in self._ranks]

    def close(self) -> None:
        for channel, (process, _) in self._ranks.items():
            process.kill()
            process.join()
            channel.close()
        self._held.close()

    def _receive(self, channel: Connection) -> Any:
        with contextlib.suppress(EOFError, OSError):
            if channel.poll():
                return channel.recv()
        process, log = self._ranks[channel]
        process.join()
        if process.exitcode == -signal.SIGKILL:
            return CaseError("out of memory", "Killed, as the system does when memory runs out.")
        lines = log.read_text(errors="replace").splitlines() if log.exists() else []
        ending = f"The process ended with status {process.exitcode}."
        return CaseError("failed", "\n".join([*lines[-_LOG_LINES_SHOWN:], ending]))


def _environments(ranks: int, port: int) -> list[dict[str, str]]:
    """Return each rank's environment variables, which are the same for flame and a baseline."""
    shared = {"OMP_NUM_THREADS": str(max(1, usable_cores() // ranks)), **os.environ}
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        shared.pop(name, None)
    if ranks == 1:
        # A lone Trainer would spread over every GPU that it can see.
        first_gpu = shared.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        return [shared | {"CUDA_VISIBLE_DEVICES": first_gpu}]
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _serve(
    channel: Connection,
    environment: dict[str, str],
    log: Path,
    work: str,
    arguments: tuple[Any, ...],
) -> None:
    """Run `work` in a new process, with its output in `log`, and send back why it failed."""
    os.environ.clear()
    os.environ.update(environment)
    # As in any new interpreter. Under "spawn", a killed case would leave named semaphores behind.
    multiprocessing.set_start_method(None, force=True)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The command ends its cases itself.
    with contextlib.suppress(OSError):
        # When memory runs out, the kernel should end a case and not the user's other work.
        Path("/proc/self/oom_score_adj").write_text("1000")
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    try:
        pkgutil.resolve_name(work)(channel, *arguments)
    except Exception as error:
        with contextlib.suppress(OSError):
            channel.send(_explain(error))
    # A normal exit would wait for loader threads, and for ranks that have gone.
    os._exit(0)


def _explain(error: Exception) -> CaseError:
    if isinstance(error, CaseError):
        return error
    if is_out_of_memory(error):
        return CaseError("out of memory", str(error).partition("\n")[0])
    if isinstance(error, FlameError):
        return CaseError("refused" if isinstance(error, UserError) else "failed", str(error))
    return CaseError("failed", "".join(traceback.format_exception(error)).rstrip())
