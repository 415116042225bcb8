"""Reading a sweep back from its runs' folders: what each run varied, and how far it has come."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from flame.config.keys import KEYS
from flame.run_folder import (
    DIVERGED_FILE,
    EXPORT_RECORD,
    SWEEP_RECORD,
    read_job,
    read_record,
    total_steps,
)
from flame.tools.sweep.axes import Values

Status = Literal["done", "diverged", "unfinished"]


def status_of(run: Path) -> Status:
    if (run / DIVERGED_FILE).exists():
        return "diverged"
    if not (origin := read_record(run / EXPORT_RECORD).get("origin")):
        return "unfinished"
    return "done" if origin["step"] == total_steps(read_job(run)) else "unfinished"


def recorded_settings(record: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in a run's record. A key that is newer than it had its default."""
    # Records once left job.* out. A source of long conversations may now need a choice to go on.
    unknown = ("job.", "training.long_conversations")
    defaults = {name: key.default for name, key in KEYS.items() if not name.startswith(unknown)}
    return json.loads(json.dumps(defaults)) | record["settings"]


def runs_in(sweep: Path) -> dict[Path, Values]:
    """Return the runs that any `flame sweep` has made in this folder, with their varied values.

    Unless all come from one job, the values are whatever settings the runs differ in.
    """
    found = {path.parent: read_record(path) for path in sorted(sweep.glob(f"*/{SWEEP_RECORD}"))}
    records = {run: record for run, record in found.items() if "settings" in record}
    jobs = {record.get("job") for record in records.values()}
    if len(jobs) == 1 and all(jobs):
        values = {run: record["values"] for run, record in records.items()}
        values = dict(zip(values, _in_one_spelling(list(values.values())), strict=True))
    else:
        values = dict(zip(records, _differences(list(records.values())), strict=True))
    # A setting with the same seed again is no further sample. The one that has ended stands.
    kept: dict[object, Path] = {}
    for run in sorted(records, key=lambda run: status_of(run) == "unfinished"):
        seed = records[run]["settings"].get("training.seed")
        kept.setdefault((frozenset(values[run].items()), seed), run)
    return {run: values[run] for run in records if run in kept.values()}


def _in_one_spelling(runs: Sequence[Values]) -> list[Values]:
    """Return the values with the keys in one order, and each number as it was first typed."""
    order, typed = list(dict.fromkeys(key for run in runs for key in run)), dict[object, str]()

    def first(key: str, value: str) -> str:
        return (
            value
            if (number := as_number(value)) is None
            else typed.setdefault((key, number), value)
        )

    return [{key: first(key, run[key]) for key in order if key in run} for run in runs]


def as_number(value: str) -> float | None:
    try:
        return number if math.isfinite(number := float(value)) else None
    except ValueError:
        return None


def _differences(records: Sequence[dict[str, Any]]) -> list[Values]:
    """Return, for each record, its values of the settings that are not the same in all."""
    runs = [dict(_flattened("", recorded_settings(record))) for record in records]
    if all("global_rows" in record for record in records):  # The ranks may have set the batch.
        for run, record in zip(runs, records, strict=True):
            run["training.global_batch_size"] = ",".join(map(str, record["global_rows"]))
    keys = dict.fromkeys(key for run in runs for key in run if key != "training.seed")
    differ = [key for key in keys if len({run.get(key, "unset") for run in runs}) > 1]
    for key in dict.fromkeys(key for record in records for key in record.get("inputs", ())):
        digests = ["".join(record.get("inputs", {}).get(key, ())) for record in records]
        if key not in differ and len(set(digests) - {""}) > 1:
            differ.append(name := f"{key}'s contents")
            for run, digest in zip(runs, digests, strict=True):
                run[name] = f"#{digest[-6:]}"
    return [{key: run.get(key, "unset") for key in differ} for run in runs]


def _flattened(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield a setting as text, or each of those in a table. Stages are numbered from 1."""
    if name == "stages":
        value = dict(enumerate(value, 1))
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flattened(f"{name}.{key}" if name else key, inner)
    elif value not in (None, []):
        single = value[0] if isinstance(value, list) and len(value) == 1 else value
        yield name, single if isinstance(single, str) else json.dumps(single)
