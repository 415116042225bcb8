"""Writing files so that a crash leaves the old content or the new, never a part."""

import filecmp
import itertools
import os
from pathlib import Path


def sync_path(path: Path) -> None:
    """Force a file's bytes, or a folder's entries, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        partial.write_text(text, encoding="utf-8")
        sync_path(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def free_name(folder: Path, stem: str, suffix: str = "") -> Path:
    versions = itertools.chain([""], (f".v{n}" for n in itertools.count(2)))
    paths = (folder / f"{stem}{version}{suffix}" for version in versions)
    return next(path for path in paths if not os.path.lexists(path))


def is_same_file(first: Path, second: Path) -> bool:
    """By content. False unless both are files."""
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)
