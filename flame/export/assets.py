"""The files that a run keeps beside its weights, so that an export needs nothing else."""

import shutil
from collections.abc import Callable
from pathlib import Path

from flame.checkpoint.ranks import explain
from flame.files import sync_path

ASSETS = "assets"
# The assets of a transformers model hold the first, and those of a diffusers pipeline the second.
CONFIG = "config.json"
PIPELINE_INDEX = "model_index.json"
_PREVIOUS = f".{ASSETS}.previous"


def store_assets(run_folder: Path, write: Callable[[Path], None]) -> None:
    """Replace the run's assets: `find_assets` gives the old ones or the new, never a mixture."""
    target, previous = run_folder / ASSETS, run_folder / _PREVIOUS
    partial = run_folder / f".{ASSETS}.partial"
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write(partial)
        for path in [*partial.rglob("*"), partial]:
            sync_path(path)
        if target.exists():
            shutil.rmtree(previous, ignore_errors=True)
            target.rename(previous)
        partial.rename(target)
        sync_path(run_folder)
        shutil.rmtree(previous, ignore_errors=True)
    except Exception as error:  # tokenizers reports a full disk as a bare Exception
        shutil.rmtree(partial, ignore_errors=True)
        raise explain(error, f"store the model config and tokenizer in {target}") from error


def find_assets(folder: Path) -> Path | None:
    candidates = (folder / ASSETS, folder / _PREVIOUS)
    marks = (CONFIG, PIPELINE_INDEX)
    return next((path for path in candidates for mark in marks if (path / mark).is_file()), None)
