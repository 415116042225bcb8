"""Logging to the terminal and to a file, and turning a failure into a message and exit status."""

import contextlib
import hashlib
import io
import json
import logging
import os
import sys
import textwrap
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from flame.errors import EXIT_FAILED, FlameError, Unreachable, UserError
from flame.files import write_text_atomically
from flame.redaction import redact

# Set by flame's launcher, which collects its ranks' failures and shows the one that came first.
FAILURE_FILE_VARIABLE = "FLAME_FAILURE_FILE"
# Set by `showing_once`, for this process and its ranks: its arguments, as JSON.
SHOWN_VARIABLE = "FLAME_SHOWN_MESSAGES"

# In the order in which they are taken for the cause, when several ranks fail.
FailureKind = Literal["mistake", "interrupt", "lost", "killed", "hang", "outage", "error", "crash"]

# As a logging call's `extra`, these keep a message off the terminal, but not out of the log file:
# always, or if the run has logged the same and then trained.
FILE_ONLY = {"file_only": True}
ONCE_A_RUN = {"once_a_run": True}
# How the log file marks the line of a trained step.
_STEP_MARK = b" INFO flame.metrics.progress: "

_QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
    "DATASETS_VERBOSITY": "error",
    "DIFFUSERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
}
# These print through handlers of their own, about other libraries' imports.
_NOISY_LOGGERS = ("torch.utils._pytree",)
_COLOURS = {logging.WARNING: "\033[33m", logging.ERROR: "\033[31m"}
_LOADING = "Loading PyTorch and transformers, which takes a few seconds."
_ERASE_LINE = "\r\033[K"
_handlers: list[logging.Handler] = []

logger = logging.getLogger(__name__)


class _FileFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


class _TerminalHandler(logging.Handler):
    """Writes flame's own records to whatever `sys.stderr` is at the time.

    The cursor rests at the start of the status line, so another process's message replaces it too.
    """

    def __init__(self, colour: bool) -> None:
        super().__init__()
        self.colour = colour and not os.environ.get("NO_COLOR")
        self.status = ""
        self._notices: set[str] = set()
        self.addFilter(lambda record: record.name.partition(".")[0] in ("flame", "__main__"))

    def emit(self, record: logging.LogRecord) -> None:
        text = redact(self.format(record))
        if hasattr(record, "once_a_run"):
            if text in self._notices or _has_trained_since(text):
                return
            self._notices.add(text)
        if hasattr(record, "file_only") or _is_withheld(record.levelno, text):
            return
        if record.levelno >= logging.WARNING:
            text = f"{record.levelname.lower()}: {text}"
        stamp, columns = f"{time.strftime('%H:%M:%S')} ", _terminal_columns()
        if columns is None:
            return _write(f"{stamp}{text}\n")
        text = _wrapped(stamp, text, columns)
        if self.colour and record.levelno in _COLOURS:
            text = f"{_COLOURS[record.levelno]}{text}\033[0m"
        status = self.status and f"{self.status[: columns - 1]}\r"
        _write(f"{_ERASE_LINE}{stamp}{text}\n{status}")


def _has_trained_since(text: str) -> bool:
    """Whether the log file, to which every start of a run appends, has this message and a step."""
    for handler in _handlers:
        if isinstance(handler, logging.FileHandler):
            with contextlib.suppress(OSError), open(handler.baseFilename, "rb") as lines:
                ending = f": {text}\n".encode(errors="backslashreplace")
                is_logged = any(line.endswith(ending) for line in lines)
                # This goes on from the message's line.
                return is_logged and any(_STEP_MARK in line for line in lines)
    return False


@contextlib.contextmanager
def showing_once(folder: Path, level: int = logging.INFO, ignoring: str = "") -> Iterator[None]:
    """Show on the terminal only messages of at least `level`, and each of those only once.

    This holds for the ranks that are started meanwhile too, which is why the shown messages are
    noted in `folder`. Messages that differ only in the text `ignoring`, such as a run's name, count
    as one. Log files still get every message.
    """
    os.environ[SHOWN_VARIABLE] = json.dumps([str(folder), level, ignoring])
    try:
        yield
    finally:
        del os.environ[SHOWN_VARIABLE]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence the log during a check, whose messages the real work will give again."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _is_withheld(level: int, text: str) -> bool:
    """Whether `showing_once` keeps this message off the terminal."""
    if SHOWN_VARIABLE not in os.environ:
        return False
    folder, least, ignoring = json.loads(os.environ[SHOWN_VARIABLE])
    return level < least or not _is_new(text.replace(ignoring, ""), Path(folder))


def _is_new(message: str, folder: Path) -> bool:
    """Record `message` in a `folder` that processes share, and return whether none had before."""
    digest = hashlib.sha256(message.encode(errors="replace")).hexdigest()
    try:
        (folder / digest).touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def _write(text: str) -> None:
    # A terminal that has gone away must not end the run.
    with contextlib.suppress(OSError):
        sys.stderr.write(text)
        sys.stderr.flush()


def _terminal_columns() -> int | None:
    """The terminal's width, or None unless stderr is a terminal that can redraw a line."""
    try:
        if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
            return None
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except (OSError, ValueError):
        return None


def _wrapped(stamp: str, text: str, columns: int) -> str:
    """The text wrapped to the terminal, never within a path or flag that someone may copy."""
    width = max(columns - len(stamp), 20)
    if "\n" in text or len(text) <= width:
        return text
    lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
    return f"\n{' ' * len(stamp)}".join(lines)


def status_columns() -> int | None:
    """The room for a status line, or None if this process has no terminal to draw one on."""
    is_shown = any(isinstance(handler, _TerminalHandler) for handler in _handlers)
    columns = _terminal_columns() if is_shown else None
    return columns and columns - 1


def show_status(text: str) -> None:
    """Keep one line below the messages, in place of the last. An empty one clears it."""
    for handler in _handlers:
        if isinstance(handler, _TerminalHandler) and (room := status_columns()):
            with handler.lock or contextlib.nullcontext():
                handler.status = text
                _write(f"{_ERASE_LINE}{text[:room]}\r")


def announce_start(ranks: int, run_folder: Path | None) -> None:
    """Say that ranks are starting, since they print nothing while they import their libraries."""
    count = "1 rank" if ranks == 1 else f"{ranks} ranks"
    place = f" for the run in {run_folder}" if run_folder else ""
    logger.info("Starting %s%s. %s", count, place, _LOADING)


def announce_loading() -> None:
    """Explain the pause that importing torch is about to cause in this process."""
    if "torch" not in sys.modules:
        logger.info("%s", _LOADING)


def log_ranks() -> frozenset[int]:
    """The ranks whose messages reach the terminal."""
    text = os.environ.get("LOG_RANK", "").strip() or "0"
    entries = [entry.strip() for entry in text.split(",")]
    if not all(entry.isdecimal() for entry in entries):
        raise UserError(f"LOG_RANK is {text!r}. Set it to a rank, such as 0, or to several: 0,3.")
    return frozenset(map(int, entries))


def rank_log_path(run_folder: Path, rank: int) -> Path:
    return run_folder / "logs" / f"rank-{rank}.log"


def _divert_to_file(record: logging.LogRecord) -> bool:
    """A logging filter that writes the record to the log file, and drops it everywhere else."""
    for handler in _handlers:
        if isinstance(handler, logging.FileHandler):
            handler.handle(record)
    return False


def setup_logging(file: Path | None = None, *, terminal: bool = True, colour: bool = True) -> None:
    """Send flame's messages to stderr and `file`, and libraries' warnings to `file` alone.

    A later call replaces an earlier one.
    """
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    root = logging.getLogger()
    _remove_handlers()
    _handlers.append(_TerminalHandler(colour) if terminal else logging.NullHandler())
    if file is not None:
        file.parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(_FileFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        _handlers.append(handler)
    for added in _handlers:
        root.addHandler(added)
    for name in ("flame", "__main__"):
        logging.getLogger(name).setLevel(logging.INFO)
    for name in _NOISY_LOGGERS:
        logging.getLogger(name).addFilter(_divert_to_file)
    logging.captureWarnings(True)
    # On a full disk, logging would print a traceback for each line that it cannot write.
    logging.raiseExceptions = False


def _remove_handlers() -> None:
    while _handlers:
        logging.getLogger().removeHandler(old := _handlers.pop())
        old.close()


@contextlib.contextmanager
def logging_to(file: Path, terminal: bool) -> Iterator[None]:
    """Set up logging for a run inside the user's program, which gets its own back afterwards."""
    setup_logging(file, terminal=terminal)
    try:
        yield
    finally:
        _remove_handlers()
        logging.captureWarnings(False)


@dataclass(frozen=True)
class Failure:
    """Why a process failed. A "mistake" is the user's, and a "crash" carries a traceback."""

    kind: FailureKind
    message: str
    status: int = EXIT_FAILED
    when: float = field(default_factory=time.time)

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Classify an exception as a failure."""
        if isinstance(error, Unreachable):
            return cls("outage", str(error))
        if isinstance(error, FlameError):
            mistake = isinstance(error, UserError)
            return cls("mistake" if mistake else "error", str(error), error.exit_status)
        if isinstance(error, KeyboardInterrupt):
            return cls("interrupt", "Interrupted.")
        return cls("crash", "".join(traceback.format_exception(error)).rstrip())


def log_to_file(level: int, message: str) -> None:
    """Write a message to the log file alone, if one is open."""
    _divert_to_file(logger.makeRecord(logger.name, level, "", 0, message, (), None))


def _first_to_say(message: str) -> bool:
    """Whether no other rank under this torchrun agent has shown the message."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not error_file or "attempt_" not in error_file:
        return True
    return _is_new(message, Path(error_file).parent.parent)


def report_failure(failure: Failure) -> None:
    """Log a failure, and hand it to flame's launcher or, without one, show it."""
    log_to_file(logging.ERROR, failure.message)
    message = redact(failure.message)
    with contextlib.suppress(OSError):
        if path := os.environ.get(FAILURE_FILE_VARIABLE):
            write_text_atomically(Path(path), json.dumps(asdict(failure) | {"message": message}))
            return
    with contextlib.suppress(OSError):
        if _first_to_say(message) and not _is_withheld(logging.ERROR, message):
            show_status("")  # A rank that was killed has left its line.
            print(message if failure.kind == "crash" else f"error: {message}", file=sys.stderr)


def _flush_output() -> None:
    """Flush stdout and stderr, or discard them if their reader is gone, as after Ctrl-C on `| tee`.

    Python would otherwise exit with status 120.
    """
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def run_command(main: Callable[[list[str]], int], argv: list[str]) -> int:
    """Run a command's `main`. Only a fault in a program shows a traceback."""
    on_terminal = True
    if isinstance(sys.stdout, io.TextIOWrapper):  # TOML and JSON are UTF-8 under any locale.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    try:
        if "RANK" in os.environ and "LOCAL_RANK" in os.environ:
            on_terminal = int(os.environ["RANK"]) in log_ranks()
        setup_logging(terminal=on_terminal)
        return main(argv)
    except (Exception, KeyboardInterrupt) as error:
        failure = Failure.of(error)
        report_failure(failure)
        return failure.status
    finally:
        _flush_output()
