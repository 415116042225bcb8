"""Digests of the local files that a job reads, by which a sweep notices that one was edited."""

import json
import os
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import xxhash

from flame.config.distill import TEACHER
from flame.config.keys import KEYS
from flame.config.schema import JobConfig
from flame.config.stages import stage_configs
from flame.data.sources.held_out import held_out_sources, is_remote, source_locations
from flame.data.sources.spec import SourceSpec, source_specs
from flame.data.tokenizers.files import tiktoken_name
from flame.engine.resume.fingerprints import teacher_fingerprint
from flame.errors import UserError
from flame.launch.snapshot import needed_files
from flame.plugins import plugin_path
from flame.run_folder import CONFIG

# Of a model's or a checkpoint's folder, which may also be a run's that is still written to.
_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".model", ".py", ".jinja")
# All files count by their size, and this many also by their beginning.
_SAMPLED_FILES, _SAMPLE_BYTES = 32, 1 << 20


class InputDigests:
    """Digests jobs' files. It reads each path and source once, however many runs name it."""

    def __init__(self) -> None:
        self._known: dict[str | SourceSpec, str] = {}
        self._of_teacher = cache(teacher_fingerprint)

    def of(self, config: JobConfig) -> dict[str, list[str]]:
        """Return the digests of a job's local files, by the config key that names them."""
        found, jobs = self._of_keys(config, KEYS), stage_configs(config)
        for stage, job in zip(config.stages, jobs, strict=False):
            own = self._of_keys(job, stage.changes)
            found |= {f"stages.{stage.name}.{name}": digests for name, digests in own.items()}
        for job in jobs:
            held_out = [each.spec for each in held_out_sources(job.training, job.validation)]
            for section, specs in (
                ("training", source_specs(job.training)),
                ("validation", held_out),
            ):
                found.setdefault(f"{section}.dataset", []).extend(
                    self._digest(spec, partial(_files_of, spec, job)) for spec in specs
                )
        return found

    def _of_keys(self, job: JobConfig, names: Container[str]) -> dict[str, list[str]]:
        """Return the digests of the models, code and other files that these keys name."""
        found = {}
        for name, key in KEYS.items():
            is_code = name in ("job.plugins", "experimental.custom_model_path")
            is_read = key.rules.local_path in ("model", "input") and key.section != "job"
            if name in names and (is_code or is_read):
                values = filter(None, key.value_in(job) if key.is_list else [key.value_in(job)])
                found[name] = [
                    self._of_teacher(at)
                    if name == TEACHER and Path(at, CONFIG).is_file()
                    else self._digest(at, partial(_files_at, at, is_code))
                    for at in values
                ]
        return found

    def _digest(self, name: str | SourceSpec, files: Callable[[], Sequence[Path]]) -> str:
        if name not in self._known:
            paths = files()
            hasher, stride = xxhash.xxh3_64(), len(paths) // _SAMPLED_FILES + 1
            for number, path in enumerate(paths):
                hasher.update(b"%d," % path.stat().st_size if number % stride else _sample(path))
            self._known[name] = hasher.hexdigest()
        return self._known[name]


def _files_at(location: str, is_code: bool) -> list[Path]:
    if is_code:
        path = plugin_path(location)
        return sorted(needed_files(path, lambda package: package.rglob("*.py"))) if path else []
    path = Path(tiktoken_name(location))
    if path.is_dir():
        return sorted(file for file in path.glob("[!.]*") if file.suffix in _MODEL_SUFFIXES)
    return [path] if path.is_file() else []


def _files_of(spec: SourceSpec, job: JobConfig) -> list[Path]:
    locations: list[str] = []
    with suppress(UserError):  # The job's own checks say it better.
        locations = [] if is_remote(spec) else source_locations(spec, job.training)
    folders = (file for at in locations if os.path.isdir(at) for file in _files_at(at, False))
    return [*map(Path, filter(os.path.isfile, locations)), *folders]


def _sample(path: Path) -> bytes:
    """Return the bytes to hash for a file: a JSON file's values, or else its start and size."""
    with path.open("rb") as file:
        content = file.read(_SAMPLE_BYTES)
    with suppress(ValueError, RecursionError):
        return json.dumps(json.loads(content), sort_keys=True).encode()
    return content + b"%d" % path.stat().st_size
