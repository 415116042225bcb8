"""The program behind scripts/rehearse.sh."""

import argparse
import json
import logging
import math
import sys
import tempfile
from pathlib import Path

from flame.config.loading import load_config
from flame.engine.preflight import preflight
from flame.launch.cluster import MOST_RANKS_ON_A_NODE, whole_number
from flame.log import Failure, report_failure, run_command

DESCRIPTION = """Run a job's CUDA path on a null GPU, as rank RANK (default 0) of NNODE x NGPU. It
shows crashes, launches, host syncs, graph breaks, recompiles and memory, but no values and no
speed. It takes a few steps, saves, resumes and takes a few more, all in a temporary folder."""
REPORTED = ("launches", "host_syncs", "graph_breaks", "recompiles", "peak_gib", "reserved_gib")

logger = logging.getLogger("flame.rehearsal")


def _or_failure(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return Failure.of(error)


def main(argv):
    parser = argparse.ArgumentParser(prog="bash scripts/rehearse.sh", description=DESCRIPTION)
    config = load_config(argv, parser)
    size = (whole_number("NNODE", 1) or 1) * (whole_number("NGPU", 1, MOST_RANKS_ON_A_NODE) or 1)
    rank = whole_number("RANK", 0, size - 1) or 0
    with tempfile.TemporaryDirectory(prefix="rehearsal-") as scratch:
        # Only now, so that a mistake is refused before torch is imported.
        preflight(config, size)
        from tests.null_gpu import job

        logger.info(
            "Rehearsing rank %d of %d on a null GPU: every value is 0, and speeds mean nothing. "
            "%s is left alone.",
            *(rank, size, config.job.dump_folder),
        )
        config = job.in_scratch(config, Path(scratch))
        for stop_at_step in (job.FIRST_STEPS, None):
            start = (job.one_start, config, stop_at_step, size, rank)
            (steps,) = job.on_forked_ranks(1, _or_failure, *start, timeout=math.inf)
            if isinstance(steps, Failure):
                report_failure(steps)
                return steps.status
            if not any(Path(scratch).glob("checkpoint/step-*")):
                break
    for place, count in steps[-1]["synced_at"].items():
        logger.warning("The host waits for the device %d time(s) a step at %s.", count, place)
    for reason in steps[-1]["broken_by"]:
        logger.warning("A compiled graph breaks: %s", reason)
    print(json.dumps({name: steps[-1][name] for name in REPORTED}))
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
