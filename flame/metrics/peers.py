"""This rank's measurements beside the others', and naming a rank that holds them up."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flame.log import log_to_file

logger = logging.getLogger(__name__)

# A rank is slow if it exceeds the median by this factor, and by this many seconds.
SLOW_FACTOR, SLOW_SECONDS = 1.25, 1.0
# Numbers travel as integers of this size.
_UNIT = 2**-30
_TIMES = {"rank_compute_s": "computed", "rank_data_wait_s": "waited for data"}


@dataclass
class Peers:
    rank: int = 0
    # The host of each rank.
    hosts: Sequence[str] = ("",)
    # Collective: every rank's integers, a row for each.
    gather: Callable[[Sequence[int]], np.ndarray] = np.atleast_2d
    _named: set[tuple[str, int]] = field(default_factory=set)

    def compare(
        self, memory_gib: float, compute_s: float, data_wait_s: float
    ) -> tuple[float, dict[str, Any]]:
        """Collective. The largest memory, and with several ranks the times for metrics.jsonl."""
        own = [round(value / _UNIT) for value in (memory_gib, compute_s, data_wait_s)]
        memory, *times = self.gather(own).T * _UNIT
        found = map(self._slowest, _TIMES, times) if len(self.hosts) > 1 else ()
        return float(memory.max()), dict(zip(_TIMES, found, strict=False))

    def _slowest(self, key: str, seconds: np.ndarray) -> dict[str, Any]:
        # The lower median, so that the slower of two ranks is measured against the other.
        rank, median = int(seconds.argmax()), float(np.quantile(seconds, 0.5, method="lower"))
        most = float(seconds[rank])
        line = (
            f"rank {rank} on {self.hosts[rank]} {_TIMES[key]} for {most:.3f} s, "
            f"and the median rank for {median:.3f} s"
        )
        is_slow = most > max(SLOW_FACTOR * median, median + SLOW_SECONDS)
        if is_slow and (key, rank) not in self._named:
            self._named.add((key, rank))
            logger.info("A slow rank: %s.", line)
        elif most and self.rank == 0:
            log_to_file(logging.INFO, f"The slowest: {line}.")
        return {"slowest_rank": rank, "slowest": most, "median": median}
