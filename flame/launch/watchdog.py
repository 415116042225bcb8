"""What watches over a rank from the inside: its stop flag, its crash dumps and its heartbeat."""

import atexit
import contextlib
import faulthandler
import logging
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from flame.config.launch import CommConfig, JobSection
from flame.errors import EXIT_FAILED
from flame.files import replacing
from flame.log import FILE_ONLY, Failure, log_to_file, rank_log_path, report_failure

# The launcher's deadline in seconds since the epoch, so that the limit spans restarts.
DEADLINE_VARIABLE = "FLAME_DEADLINE"
# Until a save has been timed, this share of the limit is all that is kept back for it.
RESERVED_SHARE = 0.1
LONGEST_RESERVE_SECONDS = 300.0

logger = logging.getLogger(__name__)


class StopFlag:
    """Whether the run should save and stop, because of a request or of job.time_limit.

    Call it once a step. It times the steps, saves included, so as to stop ahead of the deadline.
    """

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self.created = clock()
        self.reason: str | None = None
        self.calls = 0
        self.deadline = float("inf")
        self.reserve = 0.0
        self.last_call = self.created
        self.longest_step = 0.0
        self.announced = False
        self.is_shown = True

    def limit_time(self, job: JobSection) -> None:
        """Set the deadline from job.time_limit, or from the launcher's if there is one."""
        limit = job.time_limit_seconds()
        if limit is not None:
            self.deadline = float(os.environ.get(DEADLINE_VARIABLE, self.created + limit))
            self.reserve = min(RESERVED_SHARE * limit, LONGEST_RESERVE_SECONDS)

    def request(self, reason: str, is_shown: bool = True) -> None:
        """Raise the flag. The first reason is logged, and on the terminal too if `is_shown`."""
        if self.reason is None:
            self.is_shown, self.reason = is_shown, reason

    def is_raised(self) -> bool:
        """Whether to stop, for work before the first step, which must not be timed as a step."""
        return self.reason is not None or self.clock() + self.reserve >= self.deadline

    def __call__(self) -> bool:
        now = self.clock()
        self.calls += 1
        latest = now - self.last_call if self.calls > 1 else 0.0
        self.last_call = now
        # The first two intervals hold start-up and compilation, which do not come again.
        if self.calls > 2:
            self.longest_step = max(self.longest_step, latest)
        # Ranks agree a step ahead, so going on costs this step and the next, with their saves.
        if now + 2 * max(self.longest_step, latest) + self.reserve >= self.deadline:
            self.request("job.time_limit is near")
        if self.reason is not None and not self.announced:
            self.announced = True
            extra = None if self.is_shown else FILE_ONLY
            logger.info("Stopping after this step: %s.", self.reason, extra=extra)
        return self.reason is not None


# torchfrtrace reads files that are named by a prefix and the rank.
TRACE_PREFIX = "flight-recorder-rank_"
TRACE_SIZE_VARIABLE = "TORCH_FR_BUFFER_SIZE"


def _flight_recorder_trace() -> bytes | None:
    """The recent collectives, as torch pickles them. torch offers only private calls for this."""
    torch = sys.modules.get("torch")
    c10d = getattr(getattr(torch, "_C", None), "_distributed_c10d", None)
    if torch is None or c10d is None:
        return None
    on_gpu = hasattr(c10d, "_dump_nccl_trace") and torch.cuda.is_initialized()
    return c10d._dump_nccl_trace() if on_gpu else c10d._dump_fr_trace()


class Dumps:
    """Writes a rank's stacks and its recent collectives to logs/, after a hang or a crash.

    Make it before torch is imported, which reads the flight recorder's variables only then.
    """

    def __init__(self, run_folder: Path, rank: int, comm: CommConfig) -> None:
        log_path = rank_log_path(run_folder, rank)
        prefix = str(log_path.parent.resolve() / TRACE_PREFIX)
        self.trace_path = Path(f"{prefix}{rank}") if comm.trace_buf_size else None
        self.writing = threading.Lock()
        # It stays open to the end, because faulthandler writes to it from a signal handler.
        self.log = os.open(log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        # An NCCL timeout ends in an abort, with no Python exception.
        faulthandler.enable(self.log, all_threads=True)
        os.environ[TRACE_SIZE_VARIABLE] = str(comm.trace_buf_size)
        os.environ["TORCH_FR_DUMP_TEMP_FILE"] = prefix
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "1" if comm.trace_buf_size else "0"
        # Tear the process down without first aborting the communicators, which can itself hang.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")

    def write_stacks(self) -> None:
        log_to_file(logging.ERROR, "The stacks of this rank's threads:")
        faulthandler.dump_traceback(self.log, all_threads=True)

    def write_trace(self) -> None:
        if self.trace_path is None:
            return
        with self.writing:
            try:
                if trace := _flight_recorder_trace():
                    with replacing(self.trace_path) as partial:
                        partial.write_bytes(trace)
                    log_to_file(logging.INFO, f"Wrote the flight recorder to {self.trace_path}")
            # A failure here must not hide the one that is being recorded.
            except Exception as error:
                log_to_file(logging.WARNING, f"Could not dump the flight recorder: {error}")


STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
DUMP_SIGNAL = signal.SIGQUIT
# A socket to flame's launcher, which gets a byte a beat, and may send a reason to stop.
LINK_VARIABLE = "FLAME_LAUNCHER_FD"
HEARTBEAT_SECONDS = 1.0
# Which beat came last decides whether the init or the train timeout applies.
TRAINING, NOT_TRAINING = b"t", b"n"
# When one rank fails, torchrun sends the others SIGTERM, and SIGKILL 30 seconds later.
TORCHRUN_DUMP_SECONDS = 10.0


def _leave_signals_to_the_parent() -> None:
    """Restore default signals in a forked worker, which must not use the rank's wake-up pipe."""
    with contextlib.suppress(ValueError):
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


class Watchdog:
    """A thread that sends the launcher heartbeats, and turns signals into stops and dumps.

    Python runs a signal handler only when the main thread returns from native code, which a hung
    rank never does. So the thread reads signals from the interpreter's wake-up pipe.
    """

    def __init__(self, stop: StopFlag) -> None:
        self.stop = stop
        self.dumps: Dumps | None = None
        self.interrupts = 0
        self.exiting = False
        self.dump_due: tuple[float, int] | None = None
        self.torchrun = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        link = os.environ.pop(LINK_VARIABLE, None)
        self.link = None if link is None else int(link)
        if self.link is not None:
            os.set_blocking(self.link, False)
        self.signals, wake_end = os.pipe()
        os.set_blocking(wake_end, False)
        signal.set_wakeup_fd(wake_end, warn_on_full_buffer=False)
        for number in (*STOP_SIGNALS, DUMP_SIGNAL):
            signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=_leave_signals_to_the_parent)
        atexit.register(self._announce_exit)
        threading.Thread(target=self._watch, name="flame-watchdog", daemon=True).start()

    def dump_to(self, dumps: Dumps) -> None:
        """From now on, answer SIGQUIT by writing these dumps."""
        self.dumps = dumps
        # This needs no interpreter lock, so it works even where the thread cannot run.
        faulthandler.register(DUMP_SIGNAL, dumps.log, all_threads=True, chain=True)

    def _watch(self) -> None:
        while True:
            self._beat()
            inputs = [self.signals] if self.link is None else [self.signals, self.link]
            for ready in select.select(inputs, [], [], HEARTBEAT_SECONDS / 2)[0]:
                if ready == self.link:
                    self._hear_launcher(ready)
                else:
                    for number in os.read(ready, 64):
                        self._handle(number)
            if self.torchrun is not None:
                self._mind_torchrun()

    def _hear_launcher(self, link: int) -> None:
        try:
            reason = os.read(link, 256).decode()
        except OSError:
            reason = ""
        if reason:
            self.stop.request(reason, is_shown=False)  # The launcher has shown it.
        else:
            self.link = None  # The launcher is gone, and this process is about to be killed.

    def _beat(self) -> None:
        training = self.stop.calls > 1 and not self.exiting
        if (link := self.link) is not None:
            with contextlib.suppress(OSError):
                os.write(link, TRAINING if training else NOT_TRAINING)

    def _announce_exit(self) -> None:
        """Tell the launcher that training is over, so that a slow exit is no freeze."""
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
        """Under torchrun, do what flame's launcher would: leave no orphan, dump a stuck rank."""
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
