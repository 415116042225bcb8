"""The order in which a group's cases run, so that a drift in the machine favours none of them."""

import logging
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from flame.tools.bench.case import CaseError, Record, Timing, Turn, Workload
from flame.tools.bench.processes import Processes, Spawner

logger = logging.getLogger(__name__)

# OpenMP's threads spin for a moment after their last work, and would slow the next case.
SETTLE_SECONDS = 0.05
# What a case holds between its turns: libraries, and each weight with its gradient and state.
_LIBRARY_BYTES = 2**29
_PARAMETER_BYTES = 16


def can_take_turns(records: Sequence[Record], workload: Workload) -> bool:
    """Whether all the cases can stay in memory. On a GPU each would keep its whole peak."""
    if workload.device_type != "cpu":
        return False
    processes = sum(record.case.ranks for record in records)
    held = processes * (_LIBRARY_BYTES + _PARAMETER_BYTES * workload.parameters)
    return held < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2


def take_turns(
    records: Sequence[Record], workload: Workload, timing: Timing, spawner: Spawner
) -> bool:
    """Keep all cases alive, and let one run at a time. False if memory ran out in company."""
    with ExitStack() as stack:
        live = [
            (record, stack.enter_context(closing(_start(record, workload, timing, spawner))))
            for record in records
        ]
        for record, processes in live:
            with _noting_failure(record, processes):
                processes.answers()
        for number in range(-len(timing.warmup_turns), timing.rounds):
            # Each round begins with another case.
            first = max(number, 0) % len(live)
            for record, processes in live[first:] + live[:first]:
                if record.error is None:
                    with _noting_failure(record, processes):
                        _run_turn(record, processes, workload, is_timed=number >= 0)
                if len(live) > 1 and _ran_out_of_memory(record):
                    return False
    return True


def visit_one_at_a_time(
    records: Sequence[Record], workload: Workload, timing: Timing, spawner: Spawner
) -> list[Record]:
    """Start each case twice, in the order A B C C B A, for half of its rounds each time."""
    first = replace(timing, rounds=-(-timing.rounds // 2))
    second = replace(timing, rounds=timing.rounds // 2)
    visited = []
    for record in records:
        visited.append(Record(record.case))
        take_turns(visited[-1:], workload, first, spawner)
        if record.case.baseline and _ran_out_of_memory(visited[-1]):
            name = f"{record.case.name}, recomputing"
            visited.append(Record(replace(record.case, name=name, recomputes=True)))
            take_turns(visited[-1:], workload, first, spawner)
    for record in reversed(visited):
        if second.rounds and record.error is None:
            take_turns([record], workload, second, spawner)
    return visited


def _ran_out_of_memory(record: Record) -> bool:
    return record.error is not None and record.error.status == "out of memory"


def _start(record: Record, workload: Workload, timing: Timing, spawner: Spawner) -> Processes:
    case = record.case
    module = "titan" if str(case.baseline).startswith("torchtitan") else "baselines"
    work = f"flame.tools.bench.{module if case.baseline else 'own'}:train"
    is_tuned = case.is_tuned or not case.baseline
    return spawner.start(case.ranks, work, case, workload, timing, is_tuned=is_tuned)


@contextmanager
def _noting_failure(record: Record, processes: Processes) -> Iterator[None]:
    try:
        yield
    except CaseError as error:
        record.error = error
        processes.close()
        logger.info("%s: %s.", record.case.name, error.status)


def _run_turn(record: Record, processes: Processes, workload: Workload, is_timed: bool) -> None:
    time.sleep(SETTLE_SECONDS)
    processes.tell_all()
    turn = _joined(processes.answers())
    (record.timed if is_timed else record.warmup).append(turn)
    label = f"round {len(record.timed)}" if is_timed else "warm-up"
    speed = workload.step_tokens * len(turn.steps) / turn.seconds
    logger.info("%s, %s: %.2f s, %.0f tokens/s", record.case.name, label, turn.seconds, speed)


def _joined(turns: list[Turn]) -> Turn:
    """The time of the slowest rank, and the memory of the fullest."""
    return replace(
        max(turns, key=lambda turn: turn.seconds),
        losses=[statistics.fmean(step) for step in zip(*(t.losses for t in turns), strict=True)],
        memory_gib=max(turn.memory_gib for turn in turns),
        warnings=turns[0].warnings,
    )
