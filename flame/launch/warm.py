"""A process that imports a rank's libraries once, and forks the ranks of one run after another.

It never loads a recipe or a plug-in, and never computes. So a forked rank starts as a new process
would after its imports, and nothing that it does reaches a later run.

    launcher -> warm process -> a keeper for each rank, which reports its exit status -> the rank
"""

import atexit
import contextlib
import gc
import importlib
import os
import runpy
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO

from flame.launch.checkouts import PACKAGE, checkouts
from flame.launch.cluster import visible_gpus
from flame.launch.watchdog import LINK_VARIABLE, STOP_SIGNALS
from flame.log import setup_logging
from flame.plugins import imported_paths

# What nearly every run imports sooner or later.
_PRELOADED = (
    "flame.engine.run",
    "flame.launch.rank",
    "flame.tasks.text.task",
    "flame.tools.results.figure",
    "flame.tools.results.report",
    "matplotlib.backends.backend_agg",
    "pandas",
    "tabulate",
    "transformers.models.llama.modeling_llama",
)


class ForkedRank:
    """A rank that the warm process has forked, with as much of `Popen` as the launcher uses."""

    def __init__(self, keeper: Connection, outputs: Sequence[IO[bytes] | None]) -> None:
        self._keeper = keeper
        self.stdout, self.stderr = outputs
        self.pid: int = keeper.recv()
        self.returncode: int | None = None

    def poll(self) -> int | None:
        return self.wait(0)

    def wait(self, timeout: float) -> int | None:
        if self.returncode is None and self._keeper.poll(timeout):
            self.returncode = -signal.SIGKILL  # Unless the keeper lives to say otherwise.
            with self._keeper, contextlib.suppress(EOFError, OSError):
                self.returncode = self._keeper.recv()
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


class WarmProcess:
    """The launcher's side of the warm process, which ends with `close` or with the launcher."""

    def __init__(self, modules: Sequence[str] = _PRELOADED) -> None:
        self._modules = modules
        self._process: subprocess.Popen[bytes] | None = None
        self._made_from: object = None

    def start(self, environment: Mapping[str, str]) -> None:
        """Start the process, unless one lives that has these variables and today's code."""
        # A run's snapshot must hold the code that trained it, also after an edit during a sweep.
        files = (file for root in (PACKAGE, *checkouts()) for file in root.rglob("*.py"))
        made_from = environment, {file: file.lstat().st_mtime_ns for file in files}
        if self._process and self._process.poll() is None and made_from == self._made_from:
            return
        self.close()
        self._made_from = made_from
        self._socket, theirs = socket.socketpair()
        with theirs:
            # Python notes at its start whether its output can seek, and a rank's cannot.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *self._modules],
                env=environment,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=theirs.fileno(),
                process_group=0,
            )

    def is_ready(self, timeout: float) -> bool:
        """Whether the imports are over, after waiting up to `timeout` seconds for that."""
        return bool(wait([self._socket], timeout))

    def fork(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        piped: Sequence[bool],
        descriptors: Sequence[int],
        process_group: int,
    ) -> ForkedRank | None:
        """Run `python -m MODULE ...` in a fork. Returns None if the warm process has died.

        `piped` says whether to capture stdout, and stderr. The rank keeps `descriptors` open, of
        which the first is its link to the launcher.
        """
        keeper, theirs = Pipe()
        pipes = [os.pipe() if is_piped else None for is_piped in piped]
        outputs = [os.fdopen(pipe[0], "rb") if pipe else None for pipe in pipes]
        ends = [pipe[1] if pipe else os.dup(own) for own, pipe in enumerate(pipes, 1)]
        try:
            with theirs:
                socket.send_fds(self._socket, [b"."], [theirs.fileno(), *ends, *descriptors])
            keeper.send((command, environment, process_group))
            return ForkedRank(keeper, outputs)
        except (EOFError, OSError):
            return None
        finally:
            for end in ends:
                os.close(end)

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._socket.close()


def warm_process() -> contextlib.AbstractContextManager[WarmProcess | None]:
    """Return a context that gives a warm process for `launch`, or None where ranks must be new."""
    # The imports start CUDA, or macOS's frameworks, and neither survives a fork.
    can_fork = sys.platform == "linux" and not visible_gpus()
    return contextlib.closing(WarmProcess()) if can_fork else contextlib.nullcontext()


def _reap_keepers(number: int, frame: object) -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _serve() -> list[int]:
    """Import, and fork a keeper at each request. Only a keeper returns, with its descriptors."""
    for number in STOP_SIGNALS:  # A scheduler signals every process, and a keeper must report.
        signal.signal(number, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as launcher:
        with open(os.devnull, "r+b") as nothing:
            for standard in range(3):
                os.dup2(nothing.fileno(), standard)
        setup_logging(terminal=False)
        gc.disable()
        for module in sys.argv[1:]:
            with contextlib.suppress(ImportError):  # A run that needs it will say so.
                importlib.import_module(module)
        for each in gc.get_objects():
            if type(each) is weakref.finalize:  # Unregistering torch's operators takes seconds.
                each.atexit = False
        gc.freeze()  # Otherwise each rank would walk the libraries' objects, and copy their pages.
        gc.enable()
        signal.signal(signal.SIGCHLD, _reap_keepers)
        launcher.send(b".")
        while descriptors := socket.recv_fds(launcher, 1, 8)[1]:
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return descriptors
            for descriptor in descriptors:
                os.close(descriptor)
    os._exit(0)


def _keep(descriptors: list[int]) -> list[str]:
    """Fork a rank, and report its id and exit status. Only the rank returns, with its command."""
    report, stdout, stderr, link, *_ = descriptors
    with Connection(report) as launcher:
        command, environment, process_group = launcher.recv()
        if rank := os.fork():
            try:
                for descriptor in descriptors[1:]:
                    os.close(descriptor)
                launcher.send(rank)
                launcher.send(os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1]))
            finally:
                os._exit(0)
    os.setpgid(0, process_group)
    for standard, descriptor in enumerate((stdout, stderr), 1):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    os.environ.update(environment | {LINK_VARIABLE: str(link)})
    importlib.import_module("numpy.random").seed()  # As in a new process. `random` sees to itself.
    return command


def _exit_at_once(statuses: list[int]) -> None:
    """End a rank without taking the libraries apart, which takes longer than a small run."""
    if statuses and not imported_paths:  # A user's code may count on Python to close its files.
        os._exit(statuses[0])
    gc.unfreeze()  # Otherwise Triton reports its frozen objects as leaks, in 30 lines.


def main() -> None:
    statuses: list[int] = []
    atexit.register(_exit_at_once, statuses)  # The first to register is the last to run.
    sys.orig_argv = command = _keep(_serve())
    sys.argv = command[command.index("-m") + 1 :]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as end:
        statuses += [end.code] if isinstance(end.code, int) else []
        raise


if __name__ == "__main__":
    main()
