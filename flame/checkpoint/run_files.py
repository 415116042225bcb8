"""The run folder's own files, which each step on an object store has a copy of.

With them a machine that has an empty disk can resume, export and report the run.
"""

from pathlib import Path

from flame.checkpoint.manifest import RUN, has_manifest, read_checked, read_manifest
from flame.checkpoint.store import Location
from flame.files import files_below
from flame.run_folder import ASSETS, JOB_FILE, METRICS_FILE, RUN_RECORD, STARTS_FILE, WANDB_ID_FILE

# What a run adds to as it goes. The rest is written anew at each start.
HISTORY = (METRICS_FILE, STARTS_FILE, WANDB_ID_FILE)


def collect(run: Path) -> dict[str, bytes]:
    """By their names within a step. Metrics of later steps do no harm, as a resume drops them."""
    names = [JOB_FILE, RUN_RECORD, *HISTORY, *files_below(run, [ASSETS])]
    return {f"{RUN}/{name}": (run / name).read_bytes() for name in names if (run / name).is_file()}


def stored_in(step: Location) -> dict[str, bytes]:
    """By their names within a run folder. Empty for a step that was saved on a disk."""
    records = read_manifest(step).files if has_manifest(step) else ()
    return {
        record.name.removeprefix(f"{RUN}/"): read_checked(step, record)
        for record in records
        if record.part == RUN
    }
