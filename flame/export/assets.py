"""The files that a run keeps beside its weights, so that an export needs nothing else."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from flame.checkpoint.ranks import explain
from flame.export.source import ExportSource
from flame.files import free_name, is_same_file, sync_path
from flame.models.assets import DERIVED_FILES
from flame.run_folder import ASSETS, CONFIG, PIPELINE_INDEX, REPLACED

logger = logging.getLogger(__name__)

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
            _retire(previous, target)
            target.rename(previous)
        partial.rename(target)
        sync_path(run_folder)
        _retire(previous, target)
    except Exception as error:  # tokenizers reports a full disk as a bare Exception
        shutil.rmtree(partial, ignore_errors=True)
        raise explain(error, f"store the model config and tokenizer in {target}") from error


def _retire(previous: Path, current: Path) -> None:
    """Older assets are kept if they hold anything that neither the new nor a checkpoint has."""
    names = [path.relative_to(previous) for path in previous.rglob("*") if not path.is_dir()]
    if all(str(n) in DERIVED_FILES or is_same_file(previous / n, current / n) for n in names):
        shutil.rmtree(previous, ignore_errors=True)
    else:
        kept = free_name(current.parent, REPLACED) / ASSETS
        kept.parent.mkdir()
        previous.rename(kept)
        logger.warning("The earlier assets held other files, and are now in %s.", kept)


def assets_of(source: ExportSource) -> Path | None:
    """An imported step brings its own."""
    step = source.checkpoint
    return (find_assets(step) if isinstance(step, Path) else None) or find_assets(source.home)


def find_assets(folder: Path) -> Path | None:
    candidates = (folder / ASSETS, folder / _PREVIOUS)
    marks = (CONFIG, PIPELINE_INDEX)
    return next((path for path in candidates for mark in marks if (path / mark).is_file()), None)
