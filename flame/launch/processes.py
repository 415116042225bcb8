"""The rank processes of one node: starting them, copying their output, and ending them."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from flame.config.launch import CommConfig
from flame.errors import EXIT_BAD_INPUT, EXIT_STOPPED
from flame.launch.warm import WarmProcess
from flame.launch.watchdog import DUMP_SIGNAL, HEARTBEAT_SECONDS, LINK_VARIABLE, TRAINING
from flame.log import FAILURE_FILE_VARIABLE, Failure, log_ranks, rank_log_path
from flame.redaction import redact

# Leads the ranks' process group and kills it when its input closes, which happens however the
# launcher ends. That also reaches the processes that the ranks have started.
_REAPER = "trap '' HUP INT QUIT TERM USR1 USR2; read -r _; kill -s KILL 0"


class RankProcess:
    """One rank's process, with its output, its heartbeat and its report of a failure."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        process_group: int,
        scratch: Path,
        run_folder: Path | None,
        lock: int | None,
        warm: WarmProcess | None,
    ) -> None:
        self.rank = int(environment["RANK"])
        self.failure_file = scratch / f"{self.rank}.json"
        self.log_file = rank_log_path(run_folder, self.rank) if run_folder else None
        self.last_lines: deque[str] = deque(maxlen=30)
        self.last_beat = b""
        self.silence = 0.0
        self.link, ranks_end = socket.socketpair()
        self.link.setblocking(False)
        shown = self.rank in log_ranks()
        # A terminal is handed over for colours and progress bars. All else is redacted on its way.
        piped = [not (shown and stream.isatty()) for stream in (sys.stdout, sys.stderr)]
        kept = [ranks_end.fileno(), *([] if lock is None else [lock])]
        environment = {**environment, FAILURE_FILE_VARIABLE: str(self.failure_file)}
        forked = warm.fork(command, environment, piped, kept, process_group) if warm else None
        self.process = forked or subprocess.Popen(
            command,
            env={**environment, LINK_VARIABLE: str(ranks_end.fileno())},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if piped[0] else None,
            stderr=subprocess.PIPE if piped[1] else None,
            pass_fds=kept,
            process_group=process_group,
        )
        ranks_end.close()
        self.copiers = [
            threading.Thread(target=self._copy, args=(pipe, own if shown else None), daemon=True)
            for pipe, own in ((self.process.stdout, sys.stdout), (self.process.stderr, sys.stderr))
            if pipe is not None
        ]
        for copier in self.copiers:
            copier.start()

    def _copy(self, pipe: IO[bytes], terminal: IO[str] | None) -> None:
        with pipe:
            for raw in pipe:
                line = redact(raw.decode(errors="replace"))
                with contextlib.suppress(OSError, ValueError):
                    if terminal is not None:
                        terminal.write(line)
                        terminal.flush()
                        continue
                    self.last_lines.append(line)
                    if self.log_file is not None:
                        self.log_file.parent.mkdir(parents=True, exist_ok=True)
                        with self.log_file.open("a", encoding="utf-8") as file:
                            file.write(line)

    def listen(self, elapsed: float) -> None:
        """Read new heartbeats, or else add `elapsed` seconds to the rank's silence."""
        try:
            beats = self.link.recv(4096)
        except OSError:  # Nothing new, or the rank has ended.
            beats = b""
        if beats:
            self.last_beat, self.silence = beats[-1:], 0.0
        elif self.last_beat:
            self.silence += elapsed

    def failure(self, comm: CommConfig) -> Failure | None:
        """Why this rank has failed, or None if it is healthy or has ended well."""
        status = self.process.poll()
        with contextlib.suppress(FileNotFoundError):
            report = Failure(**json.loads(self.failure_file.read_text(encoding="utf-8")))
            if report.kind != "crash":
                return report
            return Failure("crash", f"Rank {self.rank} failed:\n{report.message}", when=report.when)
        if status is None:
            training = self.last_beat == TRAINING
            key = "train_timeout_seconds" if training else "init_timeout_seconds"
            limit = getattr(comm, key)
            if self.silence < limit + HEARTBEAT_SECONDS:
                return None
            return Failure("hang", f"Rank {self.rank} was frozen for {limit} s (comm.{key}).")
        if status in (0, EXIT_STOPPED):
            return None
        return self._unreported(status)

    def _unreported(self, status: int) -> Failure:
        """Describe, from its exit status and last output, a rank that died without a report."""
        for copier in self.copiers:
            copier.join(0.2)
        output = "".join(self.last_lines).rstrip()
        ending = f" Its last output:\n{output}" if output else ""
        if status == EXIT_BAD_INPUT:
            return Failure("mistake", f"Rank {self.rank} refused its input.{ending}", status)
        if status > 0:
            return Failure("crash", f"Rank {self.rank} exited with status {status}.{ending}")
        name = {known.value: known.name for known in signal.Signals}.get(
            -status, f"signal {-status}"
        )
        hint = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
        message = f"Rank {self.rank} was killed by {name}{hint}.{ending}"
        # NCCL and gloo abort when another rank has failed, so an abort is seldom the cause.
        return Failure("crash" if -status == signal.SIGABRT else "killed", message)


class LocalRanks:
    """All ranks of this node. After `close` none of them is left, and none of their children."""

    def __init__(
        self,
        command: Sequence[str],
        environments: Sequence[Mapping[str, str]],
        comm: CommConfig,
        run_folder: Path | None,
        lock: int | None,
        warm: WarmProcess | None = None,
    ) -> None:
        self.comm = comm
        self.ranks: list[RankProcess] = []
        self.failures: dict[int, Failure] = {}
        self.scratch = tempfile.TemporaryDirectory(prefix="flame-", ignore_cleanup_errors=True)
        self.reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER], stdin=subprocess.PIPE, process_group=0
        )
        try:
            for environment in environments:
                rank = RankProcess(
                    command,
                    environment,
                    process_group=self.reaper.pid,
                    scratch=Path(self.scratch.name),
                    run_folder=run_folder,
                    lock=lock,
                    warm=warm,
                )
                self.ranks.append(rank)
        except BaseException:
            self.close()
            raise

    @property
    def running(self) -> list[RankProcess]:
        return [rank for rank in self.ranks if rank.process.poll() is None]

    @property
    def stopped_early(self) -> bool:
        return any(rank.process.returncode == EXIT_STOPPED for rank in self.ranks)

    def inspect(self, elapsed: float) -> None:
        """Note the ranks that have failed since the last call."""
        for rank in self.ranks:
            rank.listen(elapsed)
            if rank.rank not in self.failures and (failure := rank.failure(self.comm)):
                self.failures[rank.rank] = failure

    def ask_to_stop(self, reason: str) -> None:
        """Tell each rank to save and stop. A signal would kill one that is still starting."""
        for rank in self.ranks:
            with contextlib.suppress(OSError):
                rank.link.send(reason.encode())

    def ask_for_dumps(self) -> None:
        """Have each live rank write its stacks and recent collectives to logs/."""
        for rank in self.running:
            if rank.last_beat and not rank.failure_file.exists():
                rank.process.send_signal(DUMP_SIGNAL)
                rank.process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        if self.reaper.returncode is not None:
            return
        # The reaper is not reaped yet, so its number still names this group and no other.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.reaper.pid, signal.SIGKILL)
        self.reaper.communicate()
        for rank in self.ranks:
            rank.process.kill()
            # A process inside a hung driver cannot be killed.
            with contextlib.suppress(subprocess.TimeoutExpired):
                rank.process.wait(30)
            for copier in rank.copiers:
                copier.join(2)
            rank.link.close()
        self.scratch.cleanup()
