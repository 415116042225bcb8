"""Settings that apply to a launch's first start, and not to its restarts.

`checkpoint.load_step` and `checkpoint.exclude_from_loading` describe the checkpoint that the user
resumed from. Applied again after a crash or a requeue, they would throw away the run's progress.
"""

import dataclasses
import json
import logging
import os
from pathlib import Path

from flame.checkpoint.folder import own_entries
from flame.checkpoint.manifest import MANIFEST
from flame.config.checkpoint import CheckpointConfig
from flame.files import write_text_atomically

LAUNCH_VARIABLE = "FLAME_LAUNCH"
RESTART_VARIABLE = "FLAME_RESTART_COUNT"
RECORD_NAME = ".first-start.json"

_RESTART_COUNTS = (RESTART_VARIABLE, "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
# A SLURM job outlives its launchers, so its id comes first.
_LAUNCH_NAMES = ("SLURM_JOB_ID", LAUNCH_VARIABLE, "TORCHELASTIC_RUN_ID")

logger = logging.getLogger(__name__)


def _saved_steps(folder: Path) -> dict[str, int]:
    """Each step with the time of its saving, because a rewound run writes a step number again."""
    entries = own_entries(folder)
    return {str(entry.step): (entry.path / MANIFEST).stat().st_mtime_ns for entry in entries}


def settings_for_this_start(
    config: CheckpointConfig, run_folder: Path, rank: int
) -> CheckpointConfig:
    """Every rank gets the same answer, since none saves before all have asked."""
    if config.load_step == -1 and not config.exclude_from_loading:
        return config
    launch = next((os.environ[name] for name in _LAUNCH_NAMES if name in os.environ), "")
    restarted = any(os.environ.get(name, "0") not in ("", "0") for name in _RESTART_COUNTS)
    record_path = run_folder / RECORD_NAME
    saved = _saved_steps(run_folder / config.folder)
    try:
        record = json.loads(record_path.read_text(encoding="utf-8")) if restarted else {}
    except (OSError, ValueError):
        record = {}
    if record.get("launch") != launch:
        if rank == 0:
            write_text_atomically(record_path, json.dumps({"launch": launch, "saved": saved}))
        return config
    newer = [int(step) for step, written in saved.items() if record["saved"].get(step) != written]
    if not newer:
        return config
    logger.info(
        "This is a restart, and step %d has been saved since the first start. "
        "checkpoint.load_step and checkpoint.exclude_from_loading are not applied again.",
        max(newer),
    )
    return dataclasses.replace(config, load_step=-1, exclude_from_loading=())
