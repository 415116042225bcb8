"""The manifest: a checkpoint's format version, and the size and checksum of each of its files."""

import errno
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash

from flame.errors import UserError
from flame.files import sync_path

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
STATE = "state.json"
MODEL, OPTIMIZER = "model", "optimizer"
_READ_BYTES = 4 << 20


class DamagedCheckpoint(UserError):
    """A checkpoint's files are not what its manifest says."""


@dataclass(frozen=True)
class FileRecord:
    name: str
    part: str  # model, optimizer or state: a reader checks only the parts that it reads
    size: int
    xxh128: str


@dataclass(frozen=True)
class Manifest:
    step: int
    files: tuple[FileRecord, ...]

    @property
    def parts(self) -> set[str]:
        return {file.part for file in self.files}

    @property
    def checksum(self) -> str:
        """Guards the manifest itself, and tells apart two checkpoints of one step."""
        return xxhash.xxh128_hexdigest(json.dumps(asdict(self), sort_keys=True).encode())


def describe_file(folder: Path, name: str, part: str) -> FileRecord:
    digest, size = xxhash.xxh128(), 0
    with open(folder / name, "rb") as file:
        while block := file.read(_READ_BYTES):
            digest.update(block)
            size += len(block)
    return FileRecord(name, part, size, digest.hexdigest())


def find_damage(folder: Path, record: FileRecord) -> str | None:
    """What is wrong with one file, if anything."""
    try:
        size = (folder / record.name).stat().st_size
        if size != record.size:
            return f"{record.name} has {size} bytes, not {record.size}"
        if describe_file(folder, record.name, record.part) != record:
            return f"{record.name} does not match its checksum"
    except FileNotFoundError:
        return f"{record.name} is missing"
    except OSError as error:
        # Other errors, such as a lack of permission, say nothing about the file's content.
        if error.errno != errno.EIO:
            raise
        return f"{record.name} cannot be read ({error.strerror})"
    return None


def has_manifest(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {"format_version": FORMAT_VERSION, "checksum": manifest.checksum, **asdict(manifest)}
    (folder / MANIFEST).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    sync_path(folder / MANIFEST)


def read_manifest(folder: Path) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        version = content["format_version"]
        if version > FORMAT_VERSION:
            raise UserError(
                f"{folder} has checkpoint format {version}, and this flame reads formats up to "
                f"{FORMAT_VERSION}. Upgrade flame."
            )
        manifest = Manifest(content["step"], tuple(FileRecord(**f) for f in content["files"]))
        if version == FORMAT_VERSION and content["checksum"] == manifest.checksum:
            return manifest
    except (ValueError, KeyError, TypeError):
        pass
    raise DamagedCheckpoint(f"{folder} is damaged: {MANIFEST} is corrupt.")


def read_state(step_folder: Path) -> dict[str, Any] | None:
    """The trainer's state, or None where the folder holds only weights to start from."""
    if not has_manifest(step_folder):
        return None
    for record in read_manifest(step_folder).files:
        if record.name == STATE:
            if damage := find_damage(step_folder, record):
                raise DamagedCheckpoint(f"{step_folder} is damaged: {damage}.")
            return json.loads((step_folder / STATE).read_bytes())
    return None
