"""Checking a sweep's runs, and training or submitting those that are left."""

import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from flame.config.schema import JobConfig
from flame.config.stages import stage_configs
from flame.engine.held_out import check_no_overlap
from flame.engine.preflight import log_notices, preflight
from flame.errors import EXIT_FAILED, EXIT_STOPPED
from flame.launch import slurm
from flame.launch.attempt import catching_signals
from flame.launch.launcher import TRAINING_MODULE, launch
from flame.launch.warm import WarmProcess
from flame.log import setup_logging, showing_once
from flame.metrics.lines import last_line_with
from flame.metrics.progress import duration
from flame.run_folder import METRICS_FILE
from flame.tools import submit
from flame.tools.results.ranking import require_same_documents
from flame.tools.results.run_log import read_run_log
from flame.tools.sweep.grid import SweepRun, naming_setting

logger = logging.getLogger(__name__)


def check_runs(
    runs: list[SweepRun], ranks: Callable[[JobConfig], int], shown: Path
) -> list[SweepRun]:
    """Return the runs that are left, having refused a mistake in any before the first starts.

    `shown` is the folder for `showing_once`, so that a notice of many runs appears once.
    """
    left = [run for run in runs if run.status() == "unfinished"]
    for run in runs:
        run.require_same_settings(with_batch=bool(left))
    with showing_once(shown):
        for run in left:
            with naming_setting(run.values):
                plan = preflight(run.config, ranks(run.config))
                check_no_overlap(plan, with_remote=False)
                # Epochs are not counted here, and would be taken for one step.
                if not any(job.training.epochs for job in stage_configs(run.config)):
                    log_notices(plan, with_stages=False)
    logger.info("There are %d runs, of which %d are left.", len(runs), len(left))
    return left


def train_in_turn(
    left: list[SweepRun], runs: list[SweepRun], shown: Path, warm: WarmProcess | None
) -> int:
    """Train the runs that are `left` one after another, and return the sweep's exit status.

    Each gets a line as it starts and one as it ends. Of its own messages, the terminal gets only
    new warnings and errors, and the progress bar. Its folder has the full log.
    """
    failed = 0
    for run in left:  # So that flame status lists those that have not begun.
        run.claim_folder()
    with catching_signals() as requests:
        for number, run in enumerate(left, 1):
            name, began = f"Run {number} of {len(left)}", time.monotonic()
            logger.info("%s: %s", name, run.folder)
            with showing_once(shown, logging.WARNING, run.folder.name):
                status = launch(
                    run.config,
                    TRAINING_MODULE,
                    run.argv,
                    training=True,
                    requests=requests,
                    warm=warm,
                )
            setup_logging(colour=not run.config.metrics.disable_color_printing)
            if status == EXIT_STOPPED or requests.cancelled:
                logger.info("Stopped with runs left. Run the same command to go on.")
                return status or EXIT_STOPPED
            logger.info("%s %s", name, _outcome(run, status, duration(time.monotonic() - began)))
            failed += bool(status) and run.status() != "diverged"
            if run.status() == "done":
                first = next(each for each in runs if each.status() == "done")
                require_same_documents([read_run_log(each.folder) for each in (first, run)])
    if failed:
        logger.warning("%d run(s) failed. The same command tries them again.", failed)
    return EXIT_FAILED if failed else 0


def submit_each(left: list[SweepRun]) -> Iterator[str]:
    """Submit each run that is not in SLURM's queue already, and yield what to tell the user."""
    if not left:
        return
    queued = slurm.logs_of_queued_jobs()
    for run in left:
        if slurm.log_path(run.folder.resolve()) not in queued:
            run.claim_folder()
            yield submit.submit(run.config)
    logger.info("Run the same command again for the results.")


def _outcome(run: SweepRun, status: int, took: str) -> str:
    """Return how a run ended, as the rest of a sentence that begins with its name."""
    if status:
        ending = "diverged" if run.status() == "diverged" else "failed"
        return f"{ending} after {took}. Its logs are in {run.folder / 'logs'}."
    if run.status() == "unfinished":
        return f"stopped before its last step, after {took}."
    loss = last_line_with("val_loss", run.folder / METRICS_FILE).get("val_loss")
    return f"took {took}. Its held-out loss is {'not finite' if loss is None else f'{loss:.4f}'}."
