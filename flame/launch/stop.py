"""A rank's stop flag, raised by a signal or by the time limit."""

import logging
import os
import time
from collections.abc import Callable

from flame.config.launch import JobSection

# The launcher's deadline in seconds since the epoch, so that the limit spans restarts.
DEADLINE_VARIABLE = "FLAME_DEADLINE"
# Until a save has been timed, this share of the limit is all that is kept back for it.
RESERVED_SHARE = 0.1
LONGEST_RESERVE_SECONDS = 300.0

logger = logging.getLogger(__name__)


class StopFlag:
    """Call it once a step. It times the steps, saves included, to stop ahead of the deadline."""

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

    def limit_time(self, job: JobSection) -> None:
        limit = job.time_limit_seconds()
        if limit is not None:
            self.deadline = float(os.environ.get(DEADLINE_VARIABLE, self.created + limit))
            self.reserve = min(RESERVED_SHARE * limit, LONGEST_RESERVE_SECONDS)

    def request(self, reason: str) -> None:
        self.reason = self.reason or reason

    def is_raised(self) -> bool:
        """For work before the first step, which must not be timed as steps."""
        return self.reason is not None or self.clock() + self.reserve >= self.deadline

    def __call__(self) -> bool:
        now = self.clock()
        self.calls += 1
        latest = now - self.last_call if self.calls > 1 else 0.0
        self.last_call = now
        # The first two spans hold start-up and compilation, which do not come again.
        if self.calls > 2:
            self.longest_step = max(self.longest_step, latest)
        # Ranks agree a step ahead, so going on costs this step and the next, with their saves.
        if now + 2 * max(self.longest_step, latest) + self.reserve >= self.deadline:
            self.request("job.time_limit is near")
        if self.reason is not None and not self.announced:
            self.announced = True
            logger.info("Stopping after this step: %s.", self.reason)
        return self.reason is not None
