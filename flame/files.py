"""Writing files so that a crash leaves the old content or the new, never a part."""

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
