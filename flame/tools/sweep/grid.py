"""The runs of a sweep, and how far each has come."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal

import tomli
import xxhash

from flame.config.loading import load_config
from flame.config.schema import JobConfig
from flame.config.stages import stage_configs
from flame.config.writing import by_dotted_key, split_secrets, to_dict
from flame.errors import UserError
from flame.redaction import redact
from flame.run_folder import (
    DIVERGED_FILE,
    EXPORT_RECORD,
    JOB_FILE,
    read_record,
    total_steps,
    write_record,
)

MOST_RUNS = 1000
# In a run's folder: the settings that the sweep started it with.
RECORD = ".sweep.json"
# A comma within brackets or braces belongs to a value.
_VALUE = re.compile(r",((?:\[[^\]]*\]|\{[^}]*\}|[^,])*)")
_SET_BY_SWEEP = {"training.seed": "Use --seeds", "job.dump_folder": "Each run gets its own"}
# What changes only where and how fast a run goes.
_NOT_OF_THE_RESULT = re.compile(
    r"(job|slurm|comm|metrics|profiling|parallelism|activation_\w+|checkpoint(?!.initial_))\."
    r"|training.(stop_at_step|num_workers|prefetch_factor|compile|gc_freq)"
)

Status = Literal["done", "diverged", "unfinished"]


@dataclass(frozen=True)
class Trial:
    # The varied keys' values, as they were typed.
    values: dict[str, str]
    argv: list[str]
    config: JobConfig

    @property
    def folder(self) -> Path:
        return Path(self.config.job.dump_folder)

    @property
    def setting(self) -> str:
        return redact(" ".join(f"{key}={value}" for key, value in self.values.items())) or "base"

    def status(self) -> Status:
        if (self.folder / DIVERGED_FILE).exists():
            return "diverged"
        if not (origin := read_record(self.folder / EXPORT_RECORD).get("origin")):
            return "unfinished"
        steps = total_steps(tomli.loads((self.folder / JOB_FILE).read_text("utf-8-sig")))
        return "done" if origin["step"] == steps else "unfinished"

    def require_same_settings(self) -> None:
        """Otherwise a run that is done would be ranked as what it is not."""
        then, now = read_record(self.folder / RECORD).get("settings", {}), self._settings()
        if changed := [key for key in then if then[key] != now.get(key, then[key])]:
            raise UserError(
                f"{self.folder} was run with other values of {', '.join(changed)}. Restore them, "
                "or give the sweep another job.dump_folder."
            )

    def claim_folder(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_record(self.folder / RECORD, settings=self._settings())

    def _settings(self) -> dict[str, Any]:
        public = split_secrets(self.config)[0]
        flat = by_dotted_key(to_dict(public))
        flat = {key: value for key, value in flat.items() if not _NOT_OF_THE_RESULT.match(key)}
        return json.loads(json.dumps(flat | {"stages": [s.changes for s in public.stages]}))


def make_trials(base: JobConfig, argv: list[str], varied: Sequence[str], seeds: int) -> list[Trial]:
    """All settings of a seed come before the next seed, so that a part of a sweep says most."""
    axes = _axes(varied)
    if (count := math.prod(map(len, axes.values())) * seeds) > MOST_RUNS:
        raise UserError(f"The sweep has {count:,} runs, and the limit is {MOST_RUNS:,}. Split it.")
    trials = []
    for seed, *chosen in product(
        range(base.training.seed, base.training.seed + seeds), *axes.values()
    ):
        values = dict(zip(axes, map(str, chosen), strict=True))
        folder = Path(base.job.dump_folder, f"{_folder_name(values)}seed={seed}")
        own = values | {"training.seed": str(seed), "job.dump_folder": str(folder)}
        if "://" in (store := base.checkpoint.folder) or Path(store).is_absolute():
            own["checkpoint.folder"] = f"{store.rstrip('/')}/{folder.name}"
        flags = [*argv, *(f"--{key}={value}" for key, value in own.items())]
        trials.append(Trial(values, flags, load_config(flags)))
        if not stage_configs(trials[-1].config)[-1].validation.dataset:
            raise UserError("A sweep ranks its settings by held-out loss. Set validation.dataset.")
    return trials


def _axes(varied: Sequence[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for entry in varied:
        key, _, listed = entry.partition("=")
        values = [value.strip() for value in _VALUE.findall(f",{listed}")]
        if "." not in key or not listed:
            raise UserError(f"--vary {entry}: write it as KEY=A,B, such as optimizer.lr=1e-3,3e-3.")
        if key in _SET_BY_SWEEP:
            raise UserError(f"--vary cannot take {key}. {_SET_BY_SWEEP[key]}.")
        if key in axes or len(set(values)) < len(values):
            raise UserError(f"--vary {entry} repeats a key or a value. Give each once.")
        axes[key] = values
    return axes


def _folder_name(values: dict[str, str]) -> str:
    """The same for a setting in any sweep over the same keys, so that one can be widened."""
    exact = "".join(f"{key}={values[key]}_" for key in sorted(values))
    plain = re.sub(r"[^A-Za-z0-9_.=+-]+", "-", redact(exact))[:180]
    return plain if plain == exact else f"{plain}{xxhash.xxh32_hexdigest(exact.encode())}_"
