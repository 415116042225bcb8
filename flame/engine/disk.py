"""How many checkpoints a run keeps, and the line that says what they take and a crash costs."""

import logging
import math
import shutil
from collections.abc import Sequence
from pathlib import Path

from flame.config.outputs import CheckpointConfig
from flame.config.schema import JobConfig
from flame.metrics.progress import duration, short_count

# A job with as many steps left, or as much to store, is told what is at stake.
LONG_STEPS, LARGE_BYTES = 1000, 2**30

logger = logging.getLogger(__name__)


def most_checkpoints(jobs: Sequence[JobConfig], step_seconds: Sequence[float]) -> tuple[int, ...]:
    """The checkpoints at the fullest moment: those not yet pruned, milestones, and best validated.

    `jobs` are the run's stages. `step_seconds` has each one's time for a step, to count saves at an
    interval in seconds. The checkpoint that is being written comes on top.
    """
    # A stage that keeps all its steps keeps them for good: those are `spared`.
    kept, spared, milestones, best, most = 0, 0, 0, 0, (0, 0, 0)
    for job, seconds in zip(jobs, step_seconds, strict=True):
        interval, every = job.checkpoint.interval, job.checkpoint.keep_every
        if job.checkpoint.interval_type == "seconds":
            saved = _multiples(job, math.ceil(interval / seconds))
        else:
            saved = _multiples(job, interval) - _multiples(job, math.lcm(interval, every))
        # A run that may roll back also keeps the step that it would go back to.
        limit = (job.checkpoint.keep_latest_k or math.inf) + bool(job.training.max_rollbacks)
        # A lower limit prunes only after the stage's first save.
        most = max(most, (kept + spared, milestones, best), key=sum)
        if job.checkpoint.keep_latest_k:
            kept = int(min(kept + saved, limit))
            validations = job.validation.dataset and _multiples(job, job.validation.interval)
            best += bool(validations and saved)
        else:
            spared += saved
        milestones += _multiples(job, every)
        most = max(most, (kept + spared, milestones, best), key=sum)
        # The stage's last step is a milestone, and one of the latest.
        kept, milestones = int(min(kept, limit - 1)), milestones + 1
    return most


def _multiples(job: JobConfig, factor: int) -> int:
    """Count a stage's steps, except its last, that are multiples of `factor` (none for 0)."""
    return factor and (job.stage.end - 1) // factor - job.stage.start // factor


def announce_stakes(
    jobs: Sequence[JobConfig], job: JobConfig, step: int, each: int, once: int, run: Path
) -> None:
    """If a long job starts after `step`, log its checkpoints' disk and what a crash can lose.

    `job` is the current stage. A checkpoint has `each` bytes, and `once` more are saved only once.
    """
    configs = [stage.checkpoint for stage in jobs]
    timed = [config for config in configs if config.interval_type == "seconds"]
    # The pace is not known yet, and at worst every step is saved.
    count = sum(most_checkpoints(jobs, [config.interval for config in configs])) + 1
    left, total = job.training.steps - step, count * each + once
    if left < LONG_STEPS and total < LARGE_BYTES:
        return
    if not job.checkpoint.enable_checkpoint:
        logger.info(
            "Checkpoints are off, so a crash loses all the work, up to %s steps.", f"{left:,}"
        )
        return
    disk = f"up to {in_units(total)} of disk ({count:,} of {in_units(each)})"
    if kept_whole := [config.interval for config in timed if not config.keep_latest_k]:
        daily = each * 86400 / min(kept_whole)
        disk = f"up to {in_units(daily)} of disk a day ({in_units(each)} each)"
    if "://" not in job.checkpoint.folder:
        disk += f", where {in_units(free_bytes((run / job.checkpoint.folder).resolve()))} is free"
    work = _work_between_saves(job.checkpoint, left, job.stage.step_tokens)
    logger.info("Checkpoints will take %s. A crash can lose %s.", disk, work)


def _work_between_saves(config: CheckpointConfig, left: int, step_tokens: int) -> str:
    if config.interval_type == "seconds":
        return f"about {duration(config.interval)} of work"
    steps = min(config.interval, config.keep_every or left, left)
    tokens = f" ({short_count(steps * step_tokens).replace('G', 'B')} tokens)" * (step_tokens > 0)
    return f"about {steps:,} step{'s' * (steps > 1)} of work{tokens}"


def free_bytes(folder: Path) -> int:
    """The room on the disk of an absolute path, which need not exist yet."""
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def in_units(size: float) -> str:
    units = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20}
    unit = next((name for name in units if size >= units[name]), "MiB")
    return f"{size / units[unit]:,.1f} {unit}"
