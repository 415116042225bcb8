"""A run's job.toml names the folder that it was written in, which a copy or a move outdates."""

import contextlib
import json
from pathlib import Path
from typing import Any

from flame.config.checkpoint import CheckpointConfig
from flame.run_folder import JOB_FILE, METRICS_FILE


def follow_copied_run(recipe: Path, values: dict[str, Any]) -> list[str]:
    """Point job.dump_folder at the run that `recipe` lies in. Returns the notice, if any."""
    home, named = recipe.parent, values["job.dump_folder"]
    is_in_a_run = recipe.name == JOB_FILE and (home / METRICS_FILE).is_file()
    if not is_in_a_run or home.resolve() == Path(named).resolve():
        return []
    checkpoints = home / values.get("checkpoint.folder", CheckpointConfig.folder)
    # Any other folder than the checkpoints' own has been edited in on purpose.
    if checkpoints.resolve().is_relative_to(home.resolve()) and _was_run_in(named, checkpoints):
        values["job.dump_folder"] = str(home)
        return [
            f"{recipe} was written in {named}, so this run has been copied or moved. It goes on in "
            f"{home}. Give --job.dump_folder for another folder."
        ]
    return [
        f"{recipe} lies in a run's folder, but its job.dump_folder is {named}, so the job runs "
        f"there. To run it in {home}, give that as --job.dump_folder."
    ]


def _was_run_in(folder: str, checkpoints: Path) -> bool:
    for state in checkpoints.glob("step-*/state.json"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            if json.loads(state.read_bytes())["config"]["job"]["dump_folder"] == folder:
                return True
    return False
