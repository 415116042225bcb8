"""Hashes by which a run knows a model's weights again, after a move too. They need no torch."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from flame.checkpoint.history import INITIAL_PATH
from flame.checkpoint.manifest import DamagedCheckpoint, has_manifest, read_manifest
from flame.checkpoint.store import locate
from flame.config.distill import TEACHER
from flame.config.files import read_json
from flame.families.model_config import find_config_file

_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.distcp")
_SAMPLES, _SAMPLE_BYTES = 64, 1024
# Enough for the whole of a norm or a bias.
_TENSOR_SAMPLE_BYTES = 2**15


def fingerprint(key: str, name: str) -> str | None:
    """A hash that identifies the weights at `name` even after a move. None if none are there."""
    path = locate(name)
    if key == INITIAL_PATH and has_manifest(path):
        with suppress(DamagedCheckpoint):
            return read_manifest(path).checksum
    if not isinstance(path, Path):
        return None
    # A diffusers pipeline has its weights in subfolders.
    patterns = (*_WEIGHT_FILES, "*/*.safetensors")
    files = next(filter(None, (sorted(path.glob(pattern)) for pattern in patterns)), [])
    digest = xxhash.xxh3_128()
    for file in filter(Path.is_file, files):
        with file.open("rb") as opened:
            size = file.stat().st_size
            for sample in range(_SAMPLES):
                opened.seek(size * sample // _SAMPLES)
                digest.update(opened.read(_SAMPLE_BYTES))
    return digest.hexdigest() if files else None


def teacher_fingerprint(name: str) -> str:
    """A hash of a teacher's config and of each of its tensors. Its files must be on this host."""
    config = find_config_file(name, TEACHER)
    fields = read_json(config, TEACHER) | {"transformers_version": None, "_name_or_path": None}
    # Mistral's second copy of the weights is not loaded, and so may not have been downloaded.
    files = (f for f in config.parent.glob("*.safetensors") if "consolidated" not in f.name)
    tensors = []
    with suppress(ValueError):  # Loading will say that a file is damaged.
        tensors = sorted(each for file in files for each in _tensor_hashes(file))
    weights = tensors or fingerprint(TEACHER, str(config.parent))
    return xxhash.xxh3_128_hexdigest(json.dumps([fields, weights], sort_keys=True).encode())


def _tensor_hashes(file: Path) -> Iterator[tuple[str, str]]:
    """The name of each tensor in a safetensors file, with a hash of the bytes in its middle."""
    with file.open("rb") as opened:
        length = min(int.from_bytes(opened.read(8), "little"), 10**8)  # The format's limit.
        for name, entry in json.loads(opened.read(length)).items():
            if name != "__metadata__":
                start, end = entry["data_offsets"]
                size = min(end - start, _TENSOR_SAMPLE_BYTES)
                opened.seek(8 + length + (start + end - size) // 2)
                yield name, xxhash.xxh3_64_hexdigest(opened.read(size))
