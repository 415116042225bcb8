"""Putting a model's files into a folder that holds other things, such as the run itself."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from flame.checkpoint.folder import free_name
from flame.errors import UserError
from flame.files import sync_path, write_text_atomically

logger = logging.getLogger(__name__)

RECORD = "export.json"
RECORD_VERSION = 1
# A loader starts from these. They are the first to go and the last to come, so that the folder
# holds the old model, or the new one, or nothing that loads.
_ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "pytorch_lora_weights.safetensors",
    "config.json",
    "adapter_config.json",
    "model_index.json",
)
_OTHER_MODELS_FILES = (
    "model-*-of-*.safetensors",
    "pytorch_model*.bin*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
)


def read_record(output: Path) -> dict[str, Any]:
    """What the last export into `output` wrote; empty if there was none."""
    try:
        record = json.loads((output / RECORD).read_bytes())
        newer = record["format_version"] > RECORD_VERSION
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    if newer:
        raise UserError(f"{output / RECORD} was written by a newer flame. Upgrade flame.")
    return record


@contextmanager
def publishing(output: Path, origin: dict[str, Any]) -> Iterator[Path]:
    """Give a folder to write a model in, and move its files into `output` if all went well."""
    is_new = not output.exists()
    output.mkdir(parents=True, exist_ok=True)
    staging, lock = output / ".export.partial", filelock.FileLock(output / ".export.lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(f"Another export is writing to {output}. Wait for it to end.") from None
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        yield staging
        _move_in(staging, output, origin)
    except BaseException:
        if is_new:
            shutil.rmtree(output, ignore_errors=True)
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        lock.release()


def _move_in(staging: Path, output: Path, origin: dict[str, Any]) -> None:
    for path in staging.rglob("*"):
        sync_path(path)
    names = sorted((path.name for path in staging.iterdir()), key=_arrival)
    present = {path.name for path in output.iterdir()}
    ours = present & set(read_record(output).get("files", ()))
    leftovers = [path.name for pattern in _OTHER_MODELS_FILES for path in output.glob(pattern)]
    if others := present & {*names, *_ENTRY_POINTS, *leftovers} - ours:
        shelf = free_name(output, "replaced")
        shelf.mkdir()
        for name in sorted(others, key=_arrival, reverse=True):
            (output / name).rename(shelf / name)
        logger.warning("Files that flame did not write were in the way, and are now in %s.", shelf)
    _write_record(output, sorted({*names, *ours}), None)
    for name in sorted(ours, key=_arrival, reverse=True):
        if (output / name).is_dir():
            shutil.rmtree(output / name)
        else:
            (output / name).unlink()
    sync_path(output)
    for name in names:
        (staging / name).rename(output / name)
    sync_path(output)
    _write_record(output, names, origin)


def _arrival(name: str) -> tuple[int, str]:
    return _ENTRY_POINTS.index(name) if name in _ENTRY_POINTS else -1, name


def _write_record(output: Path, files: list[str], origin: dict[str, Any] | None) -> None:
    record = {"format_version": RECORD_VERSION, "origin": origin, "files": files}
    write_text_atomically(output / RECORD, json.dumps(record, indent=1) + "\n")
