"""One group, from its cases to its results."""

import logging
import tempfile
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flame.tools.bench.case import Case, CaseError, Record, Timing, Workload
from flame.tools.bench.processes import Spawner
from flame.tools.bench.results import GroupResult, summarise
from flame.tools.bench.schedule import can_take_turns, take_turns, visit_one_at_a_time
from flame.tools.bench.sweep import Group

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Method:
    timing: Timing
    context: Any  # of multiprocessing
    baselines: tuple[str, ...] = ()
    baseline_attention: str | None = None
    tunes_baselines: bool = False
    order: str = "auto"
    is_cold: bool = False


def measure(group: Group, method: Method) -> GroupResult:
    if all(record.error for record in group.records):
        return summarise(group, group.records, None, None)
    own = [_long_enough(record.case, method.timing) for record in group.records]
    records = [Record(case) for case in [*own, *_baselines(own[0], method)]]
    with tempfile.TemporaryDirectory(prefix="flame-bench-") as name:
        spawner = Spawner(method.context, Path(name), method.is_cold)
        try:
            workload = _prepare(own[0], method, spawner)
        except CaseError as error:
            return summarise(group, [Record(r.case, error=error) for r in records], None, None)
        left_out = []
        if workload.obstacle:
            refusal = CaseError("refused", workload.obstacle)
            left_out = [Record(record.case, error=refusal) for record in records[len(own) :]]
            records = records[: len(own)]
        order = method.order
        if order == "auto":
            order = "turns" if can_take_turns(records, workload) else "visits"
        if order == "turns" and not take_turns(records, workload, method.timing, spawner):
            logger.info("Memory ran out with all cases alive. Running them one at a time.")
            order = "visits"
        if order == "visits":
            records = visit_one_at_a_time(records, workload, method.timing, spawner)
    return summarise(group, records + left_out, workload, order)


def _prepare(case: Case, method: Method, spawner: Spawner) -> Workload:
    arguments = case, method.timing, spawner.folder, bool(method.baselines)
    with closing(spawner.start(1, "flame.tools.bench.prepare:prepare", *arguments)) as processes:
        return processes.answers()[0]


def _long_enough(case: Case, timing: Timing) -> Case:
    training = case.config.training
    training = replace(training, steps=max(training.steps, timing.total_steps))
    return replace(case, config=replace(case.config, training=training))


def _baselines(own: Case, method: Method) -> list[Case]:
    attention, is_tuned = method.baseline_attention, method.tunes_baselines
    return [
        replace(own, name=name, baseline=name, attention=attention, is_tuned=is_tuned)
        for name in method.baselines
    ]
