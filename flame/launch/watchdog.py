"""A rank's signals and heartbeat.

Python runs a signal handler only when the main thread returns from native code, which a hung rank
never does. So signals are read from the interpreter's wake-up pipe, on a thread.
"""

import atexit
import contextlib
import faulthandler
import os
import select
import signal
import threading
import time

from flame.errors import EXIT_FAILED
from flame.launch.dumps import Dumps
from flame.launch.stop import StopFlag
from flame.log import Failure, report_failure

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
DUMP_SIGNAL = signal.SIGQUIT
# A pipe to flame's launcher, which gets a byte a beat.
HEARTBEAT_VARIABLE = "FLAME_HEARTBEAT_FD"
HEARTBEAT_SECONDS = 1.0
# Which beat came last decides whether the init or the train timeout applies.
TRAINING, NOT_TRAINING = b"t", b"n"
# When one rank fails, torchrun sends the others SIGTERM, and SIGKILL 30 seconds later.
TORCHRUN_DUMP_SECONDS = 10.0


def _leave_signals_to_the_parent() -> None:
    """In a forked worker, which must not write to the rank's wake-up pipe."""
    with contextlib.suppress(ValueError):
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


class Watchdog:
    def __init__(self, stop: StopFlag) -> None:
        self.stop = stop
        self.dumps: Dumps | None = None
        self.interrupts = 0
        self.exiting = False
        self.dump_due: tuple[float, int] | None = None
        self.torchrun = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        heartbeat = os.environ.pop(HEARTBEAT_VARIABLE, None)
        self.heartbeat = None if heartbeat is None else int(heartbeat)
        if self.heartbeat is not None:
            os.set_blocking(self.heartbeat, False)
        self.signals, wake_end = os.pipe()
        os.set_blocking(wake_end, False)
        signal.set_wakeup_fd(wake_end, warn_on_full_buffer=False)
        for number in (*STOP_SIGNALS, DUMP_SIGNAL):
            signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=_leave_signals_to_the_parent)
        atexit.register(self._announce_exit)
        threading.Thread(target=self._watch, name="flame-watchdog", daemon=True).start()

    def dump_to(self, dumps: Dumps) -> None:
        self.dumps = dumps
        # This needs no interpreter lock, so it works even where the thread cannot run.
        faulthandler.register(DUMP_SIGNAL, dumps.log, all_threads=True, chain=True)

    def _watch(self) -> None:
        while True:
            self._beat()
            if select.select([self.signals], [], [], HEARTBEAT_SECONDS / 2)[0]:
                for number in os.read(self.signals, 64):
                    self._handle(number)
            if self.torchrun is not None:
                self._mind_torchrun()

    def _beat(self) -> None:
        training = self.stop.calls > 1 and not self.exiting
        if self.heartbeat is not None:
            with contextlib.suppress(OSError):
                os.write(self.heartbeat, TRAINING if training else NOT_TRAINING)

    def _announce_exit(self) -> None:
        """The thread ends before the interpreter does, which must not look like a freeze."""
        self.exiting = True
        # The interpreter drops its handlers on the way out, and a late signal would then kill it.
        for number in (*STOP_SIGNALS, DUMP_SIGNAL):
            signal.signal(number, signal.SIG_IGN)
        self._beat()

    def _handle(self, number: int) -> None:
        if number == DUMP_SIGNAL and self.dumps is not None:
            self.dumps.write_trace()
        if number in STOP_SIGNALS:
            self.stop.request(f"received {signal.Signals(number).name}")
        if number == signal.SIGTERM:
            self.dump_due = (time.monotonic() + TORCHRUN_DUMP_SECONDS, self.stop.calls)
        self.interrupts += number == signal.SIGINT
        if self.interrupts > 1:
            report_failure(Failure("interrupt", "Stopped at once, without saving."))
            os._exit(EXIT_FAILED)

    def _mind_torchrun(self) -> None:
        """Do what flame's launcher would: leave no orphan, and dump a rank that is stuck."""
        if os.getppid() != self.torchrun:
            # torchrun gives each rank a process group, which also holds the rank's workers.
            if os.getpgrp() == os.getpid():
                os.killpg(0, signal.SIGKILL)
            os._exit(EXIT_FAILED)
        if self.dump_due is not None and time.monotonic() > self.dump_due[0]:
            if self.dumps is not None and self.stop.calls == self.dump_due[1]:
                self.dumps.write_stacks()
                self.dumps.write_trace()
            self.dump_due = None
