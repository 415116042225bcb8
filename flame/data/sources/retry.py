"""Trying a remote read again, and telling a passing failure from a lasting one."""

import logging
import random
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from flame.errors import FlameError, UserError

logger = logging.getLogger(__name__)

LONGEST_PAUSE_SECONDS = 60
LONGEST_RETRY_AFTER_SECONDS = 600
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, ImportError)
_LASTING_NAMES = ("NoCredentialsError", "ParamValidationError", "InvalidURL")

Result = TypeVar("Result")


class Unreachable(FlameError):
    """A server went on failing after every retry."""


class Closed(Exception):
    """The stream was closed while a thread was still loading."""


@dataclass(frozen=True)
class Retrier:
    retries: int
    first_pause: float
    closed: threading.Event = field(default_factory=threading.Event)

    def call(self, what: str, action: Callable[[], Result]) -> Result:
        failures = 0
        while not self.closed.is_set():
            try:
                return action()
            except (FlameError, Closed):
                raise
            except Exception as error:  # Each storage library has exceptions of its own.
                if self.closed.is_set():
                    break
                failures += 1
                self.closed.wait(self._pause(what, error, failures))
        raise Closed

    def _pause(self, what: str, error: Exception, failures: int) -> float:
        status, headers = _http_answer(error)
        reason = f"HTTP {status}" if status else _describe(error)
        if status in (401, 403):
            raise UserError(f"Access to {what} is denied ({reason}). Check your login.") from error
        if _is_lasting(error, status):
            raise UserError(f"Cannot read {what} ({reason}). Check its name.") from error
        if failures > self.retries:
            raise Unreachable(
                f"Cannot read {what} after {failures} tries ({reason}). Run the same command "
                "when the server is back, or raise training.data_retries."
            ) from error
        # Jitter keeps all the ranks from coming back at the same moment.
        pause = min(self.first_pause * 2 ** min(failures - 1, 30), LONGEST_PAUSE_SECONDS)
        pause *= random.SystemRandom().uniform(1, 1.25)
        asked = str(headers.get("Retry-After") or headers.get("retry-after") or "")
        if asked.isdigit():
            pause = max(pause, min(int(asked), LONGEST_RETRY_AFTER_SECONDS))
        logger.warning("Reading %s failed (%s); trying again in %.1f s.", what, reason, pause)
        return pause


def _is_lasting(error: Exception, status: int | None) -> bool:
    if status is not None:
        return 400 <= status < 500 and status not in (408, 425, 429)
    return isinstance(error, _LASTING) or type(error).__name__ in _LASTING_NAMES


def _http_answer(error: BaseException) -> tuple[int | None, Any]:
    """The status and headers behind an error of requests, httpx, aiohttp or botocore."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            answer = response.get("ResponseMetadata", {})
            return answer.get("HTTPStatusCode"), answer.get("HTTPHeaders", {})
        if isinstance(status := getattr(response, "status_code", None), int):
            return status, getattr(response, "headers", {})
        if isinstance(status := getattr(cause, "status", None), int):
            return status, getattr(cause, "headers", None) or {}
    return None, {}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _describe(error: Exception) -> str:
    without_queries = re.sub(r"\?\S+", "", str(error))
    return f"{type(error).__name__}: {' '.join(without_queries.split())[:200]}"


def changed_error(file: object) -> FlameError:
    return FlameError(f"{file} has changed since the run began. Restore it.")
