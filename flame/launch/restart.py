"""Settings that apply to a launch's first start, and not to its restarts.

`checkpoint.load_step` and `checkpoint.exclude_from_loading` describe the checkpoint that the user
resumed from. Applied again after a crash or a requeue, they would throw away the run's progress.
"""

import dataclasses
import hashlib
import json
import logging
import os
from pathlib import Path

from flame.checkpoint.folder import own_entries
from flame.checkpoint.manifest import MANIFEST
from flame.checkpoint.store import Location, locate
from flame.checkpoint.url import Url
from flame.config.checkpoint import CheckpointConfig

LAUNCH_VARIABLE = "FLAME_LAUNCH"
RESTART_VARIABLE = "FLAME_RESTART_COUNT"
RECORD_NAME = ".first-start.json"

_RESTART_COUNTS = (RESTART_VARIABLE, "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
# A SLURM job outlives its launchers, so its id comes first.
_LAUNCH_NAMES = ("SLURM_JOB_ID", LAUNCH_VARIABLE, "TORCHELASTIC_RUN_ID")

logger = logging.getLogger(__name__)


def _saved_steps(folder: Location) -> dict[str, int | str]:
    """Each step with a stamp of its saving, because a rewound run writes a step number again."""

    def stamp(manifest: Location) -> int | str:
        if isinstance(manifest, Url):  # There it also covers the times of the run's starts.
            return hashlib.sha256(manifest.read_bytes()).hexdigest()
        return manifest.stat().st_mtime_ns

    return {str(entry.step): stamp(entry.path / MANIFEST) for entry in own_entries(folder)}


def settings_for_this_start(
    config: CheckpointConfig, run_folder: Path, rank: int
) -> CheckpointConfig:
    """Only rank 0 has the answer, which the engine hands to the others."""
    if rank or (config.load_step == -1 and not config.exclude_from_loading):
        return config
    launch = next((os.environ[name] for name in _LAUNCH_NAMES if name in os.environ), "")
    restarted = any(os.environ.get(name, "0") not in ("", "0") for name in _RESTART_COUNTS)
    folder = locate(config.folder, run_folder)
    # A restart may have another disk.
    record_path = (folder if isinstance(folder, Url) else run_folder) / RECORD_NAME
    saved = _saved_steps(folder)
    try:
        record = json.loads(record_path.read_bytes()) if restarted else {}
    except (OSError, ValueError):
        record = {}
    if record.get("launch") != launch:
        record_path.write_bytes(json.dumps({"launch": launch, "saved": saved}).encode())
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
