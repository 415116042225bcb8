"""The `Store` of a file system. Each change is a rename, so a kill leaves no half state."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from flame.files import sync_path

READERS = 1
_LEFTOVER_NAME = re.compile(r"\.step-\d+(\.v\d+)?\.(partial|pruned)")


def folders(parent: Path) -> list[Path]:
    return [path for path in parent.iterdir() if path.is_dir()] if parent.is_dir() else []


def blocks(file: Path, size: int) -> Iterator[bytes]:
    with open(file, "rb") as opened:
        while block := opened.read(size):
            yield block


def begin(folder: Path) -> Path:
    draft = folder.with_name(f".{folder.name}.partial")
    abandon(draft)
    draft.mkdir(parents=True)
    return draft


def put(local: Path, file: Path) -> None:
    """It was written in place."""
    sync_path(file)


def commit(draft: Path) -> Path:
    sync_path(draft)
    folder = draft.rename(draft.with_name(draft.stem.removeprefix(".")))
    sync_path(folder.parent)
    return folder


def abandon(draft: Path) -> None:
    if draft.is_symlink():
        draft.unlink()
    else:
        shutil.rmtree(draft, ignore_errors=True)


def move(folder: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    folder.rename(target)
    for parent in {target.parent, folder.parent}:
        sync_path(parent)


def remove(folder: Path) -> None:
    # Renamed first: a half-deleted folder would pass for a damaged or a foreign checkpoint.
    doomed = folder.with_name(f".{folder.name}.pruned")
    abandon(doomed)
    move(folder, doomed)
    abandon(doomed)


def remove_leftovers(parent: Path) -> None:
    for path in parent.iterdir() if parent.is_dir() else ():
        if _LEFTOVER_NAME.fullmatch(path.name):
            abandon(path)
