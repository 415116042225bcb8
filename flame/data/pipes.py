"""The output of a `pipe:` command, as a file that fails if the command does."""

import io
import os
import selectors
import signal
import subprocess
import tempfile
import threading
from contextlib import suppress
from typing import Any

from flame.errors import UserError
from flame.redaction import redact

STALL_SECONDS = 300
_LAST_WORDS_BYTES = 160
# The shell's statuses for a program that it cannot run, or cannot find.
_CANNOT_RUN = (126, 127)
# It waits for the end of its input, which comes even when this process is killed outright.
_WARDEN = "trap '' HUP INT TERM USR1 USR2; read -r line; kill -s KILL 0"


class PipeFailed(Exception):
    """Worth another try."""


class PipeFile(io.RawIOBase):
    """The command runs in a process group of its own, which ends when the file is closed."""

    def __init__(self, command: str) -> None:
        self._command = command
        self._guard = threading.Lock()
        self._children: list[subprocess.Popen[bytes]] = []
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        group = self._start(_WARDEN, 0, subprocess.PIPE, subprocess.DEVNULL).pid
        self._process = self._start(command, group, subprocess.DEVNULL, subprocess.PIPE)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        output: Any = self._process.stdout
        with selectors.PollSelector() as selector:
            selector.register(output, selectors.EVENT_READ)
            if not selector.select(STALL_SECONDS):
                raise PipeFailed(f"it gave nothing for {STALL_SECONDS} s")
        if not (count := output.readinto(buffer)):
            self._check_status()
        return count

    def kill(self) -> None:
        """Safe while another thread reads, which then gets a failure."""
        with self._guard:
            for child in self._children:
                # Once a child is reaped, its number may be someone else's.
                if child.returncode is None:
                    # The warden leads the group. A command such as timeout starts another.
                    with suppress(ProcessLookupError):
                        os.killpg(child.pid, signal.SIGKILL)
                    child.wait()

    def close(self) -> None:
        self.kill()
        for child in self._children:
            for end in filter(None, (child.stdin, child.stdout)):
                end.close()
        self._errors.close()
        super().close()

    def _start(self, command: str, group: int, stdin: int, stdout: int) -> subprocess.Popen[bytes]:
        child = subprocess.Popen(
            command,
            shell=True,
            bufsize=0,
            stdin=stdin,
            stdout=stdout,
            stderr=self._errors,
            process_group=group,
        )
        self._children.append(child)
        return child

    def _check_status(self) -> None:
        if not (status := self._process.wait(STALL_SECONDS)):
            return
        self._errors.seek(max(self._errors.seek(0, os.SEEK_END) - 4096, 0))
        said = redact(" ".join(self._errors.read().decode(errors="replace").split()))
        reason = f"it ended with status {status}" + (said and f": {said[-_LAST_WORDS_BYTES:]}")
        if status in _CANNOT_RUN:
            raise UserError(
                f"Cannot run pipe:{redact(self._command)} ({reason}). "
                "Install the program on every node, or correct the command."
            )
        raise PipeFailed(reason)
