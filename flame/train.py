"""One rank of a training run: `python -m flame.train`, alone or under a launcher."""

import os
import sys
from pathlib import Path

from flame.config.loading import load_config
from flame.config.schema import JobConfig
from flame.config.writing import public_toml
from flame.engine.preflight import preflight
from flame.launch.checkouts import use_checkouts
from flame.launch.rank import run_rank
from flame.launch.stop import StopFlag
from flame.launch.watchdog import Watchdog
from flame.log import run_command


def _engine(config: JobConfig, stop: StopFlag) -> int:
    from flame.engine.run import run_job

    status = run_job(config, stop, stop.is_raised)
    if status == 0 and os.environ.get("RANK", "0") == "0":
        from flame.results.report import report_on_itself

        report_on_itself(Path(config.job.dump_folder))
    return status


def main(argv: list[str]) -> int:
    watchdog = Watchdog(StopFlag())
    use_checkouts()
    config = load_config(argv)
    preflight(config, int(os.environ.get("WORLD_SIZE", 1)))
    if config.job.dry_run:
        if os.environ.get("RANK", "0") == "0":
            print(public_toml(config))
        return 0
    return run_rank(config, _engine, watchdog)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
