"""One rank of a training run: `python -m flame.train`, alone or under a launcher."""

import os
import sys
from pathlib import Path

from flame.config.loading import load_config
from flame.config.schema import JobConfig
from flame.config.writing import dry_run_toml
from flame.engine.held_out import check_no_overlap
from flame.engine.preflight import check_local_data, log_verdict, preflight
from flame.engine.process import launched_ranks
from flame.launch.checkouts import use_checkouts
from flame.launch.lock import LAUNCH_VARIABLE
from flame.launch.rank import holding_the_folder, run_rank
from flame.launch.snapshot import next_folder, take_snapshot
from flame.launch.watchdog import StopFlag, Watchdog
from flame.log import log_ranks, logging_to, rank_log_path, run_command


def _engine(config: JobConfig, stop: StopFlag) -> int:
    """Train, and plot a finished run. torch is imported only here, after the rank is set up."""
    from flame.engine.run import run_job

    status = run_job(config, stop, stop.is_raised)
    if status == 0 and os.environ.get("RANK", "0") == "0":
        from flame.tools.results.report import report_on_itself

        report_on_itself(Path(config.job.dump_folder))
    return status


def train_here(config: JobConfig) -> int:
    """Train inside the caller's process, as `api.train` does, leaving its signals alone."""
    stop = StopFlag()
    stop.limit_time(config.job)
    run, rank = Path(config.job.dump_folder), int(os.environ.get("RANK", 0))
    with holding_the_folder(config), logging_to(rank_log_path(run, rank), rank in log_ranks()):
        if rank == 0:
            take_snapshot(config, next_folder(run, "start"))
        return _engine(config, stop)


def main(argv: list[str]) -> int:
    watchdog = Watchdog(StopFlag())
    use_checkouts()
    config = load_config(argv)
    if config.job.dry_run:
        plan = preflight(config, launched_ranks())
        check_local_data(plan)
        check_no_overlap(plan, with_remote=False)
        if os.environ.get("RANK", "0") == "0":
            print(dry_run_toml(config), flush=True)
            log_verdict(plan)
        return 0
    if LAUNCH_VARIABLE not in os.environ:
        preflight(config, launched_ranks(), with_flops=False)
    return run_rank(config, _engine, watchdog)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
