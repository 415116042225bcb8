"""One start of a ladder: plan it, train or submit what is left, and report if all has ended."""

import logging
import tempfile
from pathlib import Path

from flame.config.layout import divisors
from flame.config.schema import JobConfig
from flame.launch import slurm
from flame.launch.launcher import world_size
from flame.launch.warm import warm_process
from flame.tools import submit
from flame.tools.ladder.job import Target
from flame.tools.ladder.plan import plan_ladder
from flame.tools.ladder.results import plan_lines, report, require_free_names
from flame.tools.ladder.runs import Phases
from flame.tools.sweep.grid import SweepRun
from flame.tools.sweep.running import check_runs, submit_each, train_in_turn

logger = logging.getLogger(__name__)

_RESTORE = (
    "A ladder's runs follow from the job, --flops and the number of ranks. Restore those, or give "
    "it another job.dump_folder."
)


def climb(config: JobConfig, argv: list[str], flops: float, submits: bool) -> int:
    """Take the ladder of the job `argv` as far as it can go now, and return the exit status."""
    phases, status = _plan(config, argv, flops, submits), 0
    print(*plan_lines(phases.ladder), sep="\n", flush=True)
    for notice in phases.ladder.notices():
        logger.warning("%s", notice)
    if flops > (own := phases.ladder.target.flops) / 2:
        logger.warning(
            "The ladder costs %.0f%% of the job. --flops is what the small runs may take, and a "
            "few percent of the job is usual. The job's own length is training.flops.",
            100 * flops / own,
        )
    with tempfile.TemporaryDirectory() as shown, warm_process() as warm:

        def finish(title: str, runs: list[SweepRun]) -> bool:
            nonlocal status
            for run in runs:
                run.require_same_settings(with_batch=True, cure=_RESTORE)
            if all(run.status() != "unfinished" for run in runs):
                return True
            logger.info("Next: %s.", title)
            left = check_runs(runs, lambda job: phases.ranks, Path(shown))
            if submits and not config.job.dry_run:
                print(*submit_each(left), sep="", end="")
            elif not config.job.dry_run:
                status = train_in_turn(left, runs, Path(shown), warm)
            return not status and all(run.status() != "unfinished" for run in runs)

        outcome = phases.run(finish)
    if outcome and not config.job.dry_run:
        print(report(phases.ladder, outcome))
    return status


def _plan(config: JobConfig, argv: list[str], flops: float, submits: bool) -> Phases:
    require_free_names(config)
    nodes = config.slurm.nodes
    is_for_slurm = submits or nodes > 1 or slurm.gpus_per_node(config.slurm)
    ranks = submit.world_size(config) // nodes if submits else world_size()
    target = Target.of(config, submit.world_size(config) if is_for_slurm else ranks)
    ladder = plan_ladder(target, flops, ranks)
    if not submits:
        return Phases(ladder, argv, ranks, {})
    # As many of the job's nodes as a rung's batch keeps busy.
    busy = min(nodes, max(ladder.rows // (ranks * config.training.batch_size), 1))
    nodes = max(count for count in divisors(ladder.rows // ranks) if count <= busy)
    return Phases(ladder, argv, ranks * nodes, {"slurm.nodes": nodes})
