"""`flame sweep`: run each combination of settings with several seeds, and rank them."""

import argparse
import logging
import tempfile
from pathlib import Path

from flame.cli.arguments import within
from flame.config.flags import job_flags
from flame.config.loading import load_command
from flame.launch.launcher import world_size
from flame.launch.warm import warm_process
from flame.tools import submit
from flame.tools.sweep.grid import make_runs, speed_notices
from flame.tools.sweep.running import check_runs, submit_each, train_in_turn
from flame.tools.tables import table_lines

logger = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="flame sweep",
        usage="flame sweep [job flags] --vary KEY=A,B [with KEY=C,D] ... [--ablate KEY=A ...] "
        "--seeds N [--slurm]",
        description="Train each combination and seed under job.dump_folder, and rank the settings "
        "by held-out loss. Run it again to go on: what is done is skipped.",
    )
    add = parser.add_argument
    for flag, text in (
        ("--vary", "a list as [a,b]; keys that are joined by the word `with` change together"),
        ("--ablate", "try each of these values alone, and compare it with the job seed by seed"),
    ):
        add(flag, nargs="+", action="extend", default=[], metavar="KEY=A,B", help=text)
    add("--seeds", type=within(int, 1), default=1, metavar="N", help="from training.seed on")
    add("--slurm", action="store_true", help="submit the runs; run it again for the results")
    arguments, base = load_command(argv, parser, hidden=())
    ranks = submit.world_size if arguments.slurm else lambda config: world_size()
    runs = make_runs(
        base, job_flags(argv), arguments.vary, arguments.seeds, ranks, arguments.ablate
    )
    status, notices = 0, speed_notices(runs)
    with tempfile.TemporaryDirectory() as shown:
        left = check_runs(runs, ranks, Path(shown))
        for notice in notices:
            logger.warning("%s", notice)
        if base.job.dry_run:
            print(*table_lines((run.status(), str(run.folder)) for run in runs), sep="\n")
            return 0
        if arguments.slurm:
            for text in submit_each(left):
                print(text, end="")
        else:
            with warm_process() as warm:
                status = train_in_turn(left, runs, Path(shown), warm)
    from flame.tools.sweep.results import report  # matplotlib is slow to import.

    for text in report({run.folder: run.values for run in runs}, Path(base.job.dump_folder)):
        print(text, flush=True)
    for notice in notices:
        print(notice)
    return status
