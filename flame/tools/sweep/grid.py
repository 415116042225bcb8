"""The runs of a sweep: their flags and folders, how far each has come, and whether they compare."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import xxhash

from flame.config.data import PER_SOURCE_KEYS
from flame.config.layout import resolve_layout
from flame.config.loading import load_config
from flame.config.outputs import leaves_run_folder
from flame.config.schema import JobConfig
from flame.config.stages import stage_configs
from flame.config.values import show
from flame.config.writing import by_dotted_key, split_secrets, to_dict
from flame.engine.task_definition import definition_of
from flame.errors import FlameError, UserError
from flame.metrics.lines import last_line_with
from flame.redaction import redact
from flame.run_folder import (
    METRICS_FILE,
    SWEEP_RECORD,
    read_record,
    write_record,
)
from flame.tools.sweep.axes import combinations, spelt
from flame.tools.sweep.folder import Status, recorded_settings, status_of
from flame.tools.sweep.inputs import InputDigests

# What changes only where and how fast a run goes.
_NOT_OF_THE_RESULT = re.compile(
    r"(slurm|comm|metrics|profiling|parallelism|activation_\w+|checkpoint(?!.initial_))\."
    r"|job\.(?!task|plugins)"
    r"|training.(stop_at_step|num_workers|prefetch_factor|compile|gc_freq)"
)
# They change the result only through the global batch.
_BATCH_KEYS = (
    "training.batch_size",
    "training.gradient_accumulation_steps",
    "training.global_batch_size",
)
# Other ways to compute the same step.
_IMPLEMENTATION_KEYS = ("model.attention", "optimizer.implementation", "training.deterministic")


@dataclass(frozen=True)
class SweepRun:
    """One run of a sweep: one combination of the varied values, with one seed."""

    # The varied keys' values, as they were typed.
    values: dict[str, str]
    argv: list[str]
    config: JobConfig
    # The rows of a step in each stage, on the ranks that the sweep now has.
    global_rows: list[int]
    # Digests of the local files that it reads, by key.
    inputs: dict[str, list[str]]
    # A digest of the job that the values are laid over. Several sweeps may share a folder.
    job: str = ""

    @property
    def folder(self) -> Path:
        return Path(self.config.job.dump_folder)

    @property
    def setting(self) -> str:
        return spelt(self.values)

    def status(self) -> Status:
        return status_of(self.folder)

    def require_same_settings(
        self,
        with_batch: bool,
        cure: str = "Restore that, or give the sweep another job.dump_folder.",
    ) -> None:
        """Refuse a run that began with other settings or files, and would be ranked falsely.

        `with_batch` is off when no run is left to train. The number of ranks then does not matter.
        """
        record, metrics = read_record(self.folder / SWEEP_RECORD), self.folder / METRICS_FILE
        if not record or (self.status() == "unfinished" and not last_line_with("loss", metrics)):
            return  # Whatever made it fail may have been mended.
        then, now = recorded_settings(record), _settings(self.config)
        rows = record.get("global_rows")
        changes = [
            f"other values of {key} ({show(then[key])})"
            for key in then
            if then[key] != now.get(key, then[key]) and not (rows and key in _BATCH_KEYS)
        ]
        if not changes:
            edited = (k for k, v in record.get("inputs", {}).items() if v != self.inputs.get(k, v))
            changes = [f"other contents in the files of {key}" for key in edited]
        if with_batch and rows and rows != self.global_rows:
            sizes = (", then ".join(map(str, each)) for each in (rows, self.global_rows))
            changes.append(
                "a training.global_batch_size of {}, where it would now be {}".format(*sizes)
            )
        if changes:
            raise UserError(f"{self.folder} was run with {' and '.join(changes)}. {cure}")

    def claim_folder(self) -> None:
        """Make the run's folder, and record there what the run is started with."""
        self.folder.mkdir(parents=True, exist_ok=True)
        write_record(
            self.folder / SWEEP_RECORD,
            settings=_settings(self.config),
            global_rows=self.global_rows,
            inputs=self.inputs,
            values={key: redact(value) for key, value in self.values.items()},
            job=self.job,
        )


def _settings(config: JobConfig) -> dict[str, Any]:
    """Return the settings that decide a run's result, in JSON's types and without secrets."""
    public = split_secrets(config)[0]
    flat = by_dotted_key(to_dict(public))
    flat = {key: value for key, value in flat.items() if not _NOT_OF_THE_RESULT.match(key)}
    return json.loads(json.dumps(flat | {"stages": [s.changes for s in public.stages]}))


def _job_digest(base: JobConfig, digests: InputDigests, rows: list[int]) -> str:
    """Return a digest of a job, its files and its batch. A key that is new does not change it."""
    defaults = recorded_settings({"settings": {}})
    own = {key: v for key, v in _settings(base).items() if v != defaults.get(key)}
    own.pop("training.seed", None)
    files = {key: found for key, found in digests.of(base).items() if found}
    return xxhash.xxh64_hexdigest(json.dumps([own, files, rows], sort_keys=True).encode())


def make_runs(
    base: JobConfig,
    argv: list[str],
    varied: Sequence[str],
    seeds: int,
    world_size: Callable[[JobConfig], int],
    ablated: Sequence[str] = (),
) -> list[SweepRun]:
    """Return every run of the sweep that the words of `--vary` and `--ablate` describe.

    All settings of a seed come before the next seed, so that a part of a sweep says most.
    """
    settings = combinations(varied, ablated, seeds)
    runs, digests, argv = list[SweepRun](), InputDigests(), [*argv, *_held_out_flags(base)]
    for seed, values in product(range(base.training.seed, base.training.seed + seeds), settings):
        name = f"{_folder_name(values)}seed={seed}"
        # Values may hold the separators, and some file systems ignore case.
        if any(run.folder.name.casefold() == name.casefold() for run in runs):
            name = f"{xxhash.xxh64_hexdigest(repr(values).encode())}_{name}"
        flags = [*argv, f"--training.seed={seed}"]
        runs.append(make_run(values, flags, Path(base.job.dump_folder, name), world_size, digests))
    _require_comparable(runs)
    job = _job_digest(base, digests, runs[0].global_rows)
    return [replace(run, job=job) for run in runs]


def make_run(
    values: dict[str, str],
    argv: list[str],
    folder: Path,
    world_size: Callable[[JobConfig], int],
    digests: InputDigests,
) -> SweepRun:
    """Return the run in `folder` of the job `argv`, with `values` laid over its settings."""
    own = values | {"job.dump_folder": str(folder)}
    flags = [*argv, *(f"--{key}={value}" for key, value in own.items())]
    if leaves_run_folder(store := (config := load_config(flags)).checkpoint.folder):
        flags.append(f"--checkpoint.folder={store.rstrip('/')}/{folder.name}")
        config = load_config(flags)
    with naming_setting(values):
        rows = [_global_rows(job, world_size(config)) for job in stage_configs(config)]
        run = SweepRun(values, flags, config, rows, digests.of(config))
    if not stage_configs(config)[-1].validation.dataset:
        raise UserError("A sweep ranks its settings by held-out loss. Set validation.dataset.")
    return run


def speed_notices(runs: list[SweepRun]) -> list[str]:
    """Return a notice for each varied key whose values all train the same run."""
    notices = []
    for key in dict.fromkeys(key for run in runs for key in run.values):
        # By the values of the other keys: this key's values, and the batch that each gives.
        rows: dict[frozenset[tuple[str, str]], dict[str | None, tuple[int, ...]]] = {}
        for run in runs:
            others = frozenset(entry for entry in run.values.items() if entry[0] != key)
            rows.setdefault(others, {})[run.values.get(key)] = tuple(run.global_rows)
        field = re.sub(r"^stages\.[^.]+\.", "", key)
        is_idle = field in (*_BATCH_KEYS, *_IMPLEMENTATION_KEYS) or _NOT_OF_THE_RESULT.match(field)
        # A recipe's name is no part of the result, but all that it holds is.
        is_varied = key != "job.config_file" and any(len(sizes) > 1 for sizes in rows.values())
        if is_idle and is_varied and all(len({*sizes.values()}) == 1 for sizes in rows.values()):
            cure = " To vary the batch, vary training.global_batch_size." * (field in _BATCH_KEYS)
            notices.append(
                f"{key} changes only speed and rounding here, so its values train the same run, "
                f"and their ranking means nothing.{cure}"
            )
    return notices


@contextmanager
def naming_setting(values: dict[str, str]) -> Iterator[None]:
    """Begin the message of an error in this block with the varied values."""
    try:
        yield
    except FlameError as error:
        raise type(error)(f"With {spelt(values)}: {error}") from error


def _global_rows(job: JobConfig, world_size: int) -> int:
    training, replicas = job.training, resolve_layout(job.parallelism, world_size).replicas
    as_given = training.batch_size * training.gradient_accumulation_steps * replicas
    return training.global_batch_size or as_given


def _held_out_flags(base: JobConfig) -> list[str]:
    """Return flags that keep the old default of validation.steps for a sweep that began with it."""
    if base.validation.steps is None and base.validation.tokens is None:
        for path in Path(base.job.dump_folder).glob(f"*/{SWEEP_RECORD}"):
            if read_record(path).get("settings", {}).get("validation.steps") == 20:
                return ["--validation.steps=20"]
    return []


def _require_comparable(runs: list[SweepRun]) -> None:
    """Refuse runs that will not be comparable, as far as that shows before any has trained."""
    first = runs[0]
    for run in runs:
        varied = [key for key in run.values if run.values[key] != first.values.get(key)]
        if run.global_rows != first.global_rows and not any(
            k.endswith(_BATCH_KEYS) for k in varied
        ):
            raise UserError(
                f"With {run.setting} a step has {run.global_rows[0]} rows, and with "
                f"{first.setting} {first.global_rows[0]}. Set training.global_batch_size."
            )
        ours, theirs = _what_is_scored(run), _what_is_scored(first)
        if cure := next((cure for cure in ours if ours[cure] != theirs[cure]), None):
            raise UserError(
                f"With {run.setting} and with {first.setting}, runs would be scored on different "
                f"held-out documents, and could not be ranked. {cure}"
            )


def _what_is_scored(run: SweepRun) -> dict[str, object]:
    """Return the settings that choose a run's last held-out rows.

    Each is keyed by the advice to show if it differs between the runs.
    """
    jobs = stage_configs(run.config)
    first, validation = jobs[0], jobs[-1].validation
    keys = [*PER_SOURCE_KEYS, "tokens", "steps"]
    is_packed = "packing" in definition_of(first.job.task).features
    step_size = run.global_rows[0] * (first.training.seq_len if is_packed else 1)
    return {
        "Give all runs the same validation keys.": [getattr(validation, key) for key in keys],
        "Set validation.tokens in place of validation.steps, which counts batches.": (
            (validation.steps or 0) > 0 and step_size
        ),
    }


def _folder_name(values: dict[str, str]) -> str:
    """Return a name that a setting has in any sweep over these keys, so one can be widened."""
    exact = "".join(f"{key}={values[key]}_" for key in sorted(values))
    plain = re.sub(r"[^A-Za-z0-9_.=+-]+", "-", redact(exact))[:180]
    return plain if plain == exact else f"{plain}{xxhash.xxh32_hexdigest(exact.encode())}_"
