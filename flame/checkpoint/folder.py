"""The folder of a run's checkpoints. Each change is a rename, so a kill leaves no half state."""

import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from flame.checkpoint.manifest import MANIFEST, has_manifest
from flame.files import free_name, sync_path

logger = logging.getLogger(__name__)

DAMAGED = "damaged"
SUPERSEDED = "superseded"
_STEP_NAME = re.compile(r"step-(\d+)(?:\.v(\d+))?")
_LEFTOVER_NAME = re.compile(r"\.step-\d+(\.v\d+)?\.(partial|pruned)")


@dataclass(frozen=True, order=True)
class Entry:
    step: int
    version: int  # above 1 where the plain name was taken when the step was saved
    path: Path
    own: bool  # False without a manifest: another tool wrote it


def step_of(path: Path) -> int | None:
    match = _STEP_NAME.fullmatch(path.name)
    return int(match[1]) if match else None


def list_entries(folder: Path) -> list[Entry]:
    """Every step folder that holds anything, oldest first."""
    entries = []
    for path in folder.iterdir() if folder.is_dir() else ():
        match = _STEP_NAME.fullmatch(path.name)
        if match and path.is_dir() and any(path.iterdir()):
            entries.append(Entry(int(match[1]), int(match[2] or 1), path, has_manifest(path)))
    return sorted(entries)


def own_entries(folder: Path) -> list[Entry]:
    return [entry for entry in list_entries(folder) if entry.own]


def complete_steps(folder: Path) -> list[int]:
    """The steps that have a manifest, in order. Their checksums are not read."""
    return sorted({entry.step for entry in own_entries(folder)})


def step_path(folder: Path, step: int) -> Path:
    """Where a step is: step-N, or step-N.v2 where another tool's folder has that name."""
    found = [entry.path for entry in own_entries(folder) if entry.step == step]
    return found[-1] if found else folder / f"step-{step}"


def partial_path(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


def remove_leftovers(folder: Path) -> None:
    """Remove what a killed save, or a killed pruning, left behind."""
    for path in folder.iterdir() if folder.is_dir() else ():
        if _LEFTOVER_NAME.fullmatch(path.name):
            _remove(path)


def commit(partial: Path, step: int) -> Path:
    """Give a finished folder its name. The step is never without a checkpoint, if it had one."""
    folder = partial.parent
    sync_path(partial)
    taken = [entry for entry in list_entries(folder) if entry.step == step]
    earlier = [entry.path for entry in taken if entry.own]
    plain = folder / f"step-{step}"
    target = folder / f"step-{step}.v{taken[-1].version + 1}" if taken else plain
    partial.rename(target)
    sync_path(folder)
    for path in earlier:
        if (path / MANIFEST).read_bytes() == (target / MANIFEST).read_bytes():
            _discard(path)
        else:
            logger.info("The earlier step %d is kept as %s.", step, set_aside(path, SUPERSEDED))
    if not plain.exists():
        target = target.rename(plain)
        sync_path(folder)
    return target


def prune(folder: Path, newest: int, keep: int) -> None:
    """Keep the `keep` latest of our own steps up to `newest`; all of them if `keep` is 0."""
    doomed = [step for step in complete_steps(folder) if step <= newest][:-keep] if keep else []
    for entry in own_entries(folder):
        if entry.step in doomed:
            try:
                _discard(entry.path)
            except OSError as error:
                logger.warning("Could not remove the old checkpoint %s: %s", entry.path, error)


def set_aside(path: Path, shelf: str) -> Path:
    """Move a step into a subfolder, where no resume and no pruning looks."""
    target = free_name(path.parent / shelf, path.name.partition(".")[0])
    target.parent.mkdir(exist_ok=True)
    path.rename(target)
    sync_path(target.parent)
    sync_path(path.parent)
    return target


def _discard(path: Path) -> None:
    # Renamed first: a half-deleted folder would pass for a damaged or a foreign checkpoint.
    doomed = path.with_name(f".{path.name}.pruned")
    _remove(doomed)
    path.rename(doomed)
    sync_path(path.parent)
    _remove(doomed)


def _remove(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)
