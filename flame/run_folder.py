"""Which paths in a run folder are flame's, and which run wrote them.

A run deletes and overwrites only what it wrote itself. Anything else in its way is moved into a
folder named `replaced`: the user's own files, and the results of another run.
"""

import contextlib
import json
import logging
import os
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import tomli
import tomli_w

from flame.errors import UserError
from flame.files import PathLike, decode_text, free_name, write_text_atomically

logger = logging.getLogger(__name__)

JOB_FILE = "job.toml"
ASSETS = "assets"
SNAPSHOTS = "snapshot"
METRICS_FILE = "metrics.jsonl"
# A line for each start of the run, with the step that it began after.
STARTS_FILE = "logs/starts.jsonl"
EVENTS_FILE = "logs/events.jsonl"
# Its copy beside the steps on an object store.
STORED_EVENTS = ".events.jsonl"
# There, and touched every few seconds, while a command holds the folder.
HEARTBEAT_FILE = "logs/heartbeat"
# The seconds that were left to train at the last logged step.
ETA_FILE = "logs/eta"
# There while the latest start has ended because the run diverged.
DIVERGED_FILE = "logs/diverged"
REPORT_FILE = "report.png"
WANDB_ID_FILE = "wandb/run-id"
EXPORT_RECORD = "export.json"
# The id of the run whose results a folder holds. Its checkpoints and exports have the same.
RUN_RECORD = ".run.json"
# The settings that a sweep started the run with.
SWEEP_RECORD = ".sweep.json"
RECORD_VERSION = 1
REPLACED = "replaced"
# In the metadata of the pictures that flame draws.
PICTURE_MARK = "flame report"
# The assets of a transformers model hold the first, and those of a diffusers pipeline the second.
CONFIG, PIPELINE_INDEX = "config.json", "model_index.json"

_LATER_RESULTS = ("export/step-*", "samples/step-*", "eval/step-*.json")
_HEAD_BYTES = 1 << 20


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _is_job_file(path: Path) -> bool:
    """Whether flame wrote this recipe: it writes every section, in one layout, and no comments."""
    text = _head(path).decode()
    job = tomli.loads(text)
    return {"job", "checkpoint", "comm", "slurm"} <= job.keys() and tomli_w.dumps(job) == text


def _is_assets(path: Path) -> bool:
    has_model = (path / CONFIG).is_file() or (path / PIPELINE_INDEX).is_file()
    is_in_a_run = (path.parent / RUN_RECORD).is_file() or _is_job_file(path.parent / JOB_FILE)
    return has_model and is_in_a_run and not path.is_symlink()


def _is_metrics(path: Path) -> bool:
    first = _head(path).partition(b"\n")[0]
    return not path.stat().st_size or not {"data_hash", "val_tokens"}.isdisjoint(json.loads(first))


def is_own_picture(path: Path) -> bool:
    return path.is_file() and PICTURE_MARK.encode() in _head(path)


# What every run writes, and how flame's own is recognised.
WRITTEN: dict[str, Callable[[Path], bool]] = {
    JOB_FILE: _is_job_file,
    ASSETS: _is_assets,
    METRICS_FILE: _is_metrics,
    REPORT_FILE: is_own_picture,
}


def is_own(path: Path) -> bool:
    """Whether flame wrote this path, whose name is one of `WRITTEN`."""
    try:
        return WRITTEN[path.name](path)
    except (OSError, ValueError, TypeError, RecursionError):
        return False


def is_run_folder(folder: Path) -> bool:
    """Whether a run has been started in this folder, even if it has not trained yet."""
    return any((folder / SNAPSHOTS).glob("*-[0-9]*/record.json"))


def read_record(path: PathLike) -> dict[str, Any]:
    """An export's or a run's record, in today's form. Empty if missing, or not flame's."""
    try:
        record = json.loads(path.read_bytes())
        is_newer = record["format_version"] > RECORD_VERSION
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    if is_newer:
        raise UserError(f"{path} was written by a newer flame. Upgrade flame.")
    return _upgrade(record)


def _upgrade(record: dict[str, Any]) -> dict[str, Any]:
    """Add an empty run id to an export record from a release that had no run ids."""
    if isinstance(origin := record.get("origin"), dict):
        return record | {"origin": {"run": ""} | origin}
    return record


def write_record(path: Path, **fields: Any) -> None:
    record = {"format_version": RECORD_VERSION, **fields}
    write_text_atomically(path, json.dumps(record, indent=1) + "\n")


def run_id(run: Path) -> str:
    """The id of the run whose results the folder holds. Empty for a run from before ids."""
    return read_record(run / RUN_RECORD).get("id", "")


def read_job(run: Path) -> dict[str, Any]:
    """The tables of a run's job.toml, unchecked, so that any release's opens. Empty without one."""
    path = run / JOB_FILE
    try:
        return tomli.loads(decode_text(path.read_bytes())) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from error


def total_steps(job: dict[str, Any]) -> int | None:
    """The number of steps of the run whose parsed job.toml this is."""
    staged = sum(stage.get("steps", 0) for stage in job.get("stages", ()))
    return staged or job.get("training", {}).get("steps")


def home_of(run: Path, wanted: str) -> Path:
    """The folder with the job.toml, assets and metrics of the run that has this id."""
    return run if run_id(run) == wanted else next(iter(_set_aside_by(run, wanted)), run)


def move_aside(folder: Path, paths: Iterable[Path], what: str, **record: Any) -> None:
    """Move paths into a new `replaced` folder, keeping their places, and warn of it.

    `what` begins the warning. With a `record`, `hand_over` can bring them back later.
    """
    if not (names := [str(path.relative_to(folder)) for path in paths]):
        return
    target = free_name(folder, REPLACED)
    target.mkdir()
    if record:
        write_record(target / RUN_RECORD, **record, paths=names)
    _move(names, folder, target)
    listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")
    logger.warning("%s in the way, and are now in %s: %s.", what, target, listed)


def move_foreign_aside(run: Path, names: Iterable[str] = WRITTEN) -> None:
    """Move aside whatever has one of the names that a run writes, and is not flame's."""
    paths = [run / name for name in names]
    foreign = [path for path in paths if os.path.lexists(path) and not is_own(path)]
    move_aside(run, foreign, "Files that flame did not write were")


def hand_over(
    run: Path, resumed: str | None, tensorboard: str, is_read: Callable[[Path], bool]
) -> None:
    """Give the folder `run` to the run with the id `resumed`, or to a new run if that is None.

    Another run's results are moved aside, and this run's own are brought back. Exports for which
    `is_read` is true are inputs of the job, and stay where they are.
    """
    is_unclaimed = not (run / RUN_RECORD).exists()
    is_other = resumed is None or not (is_unclaimed or run_id(run) == resumed)
    # Even the empty files of a run that never trained would keep this run's from coming back.
    if is_other and (_has_results(run) or _set_aside_by(run, resumed)):
        results = _results(run, tensorboard, is_read)
        move_aside(run, results, "An earlier run's results were", id=run_id(run))
    for shelf in _set_aside_by(run, resumed):
        names = read_record(shelf / RUN_RECORD)["paths"]
        # An export's entry points leave first and arrive last.
        _move([name for name in reversed(names) if not os.path.lexists(run / name)], shelf, run)
        (shelf / RUN_RECORD).unlink()
        for folder, _, _ in os.walk(shelf, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        logger.info("This run's results are back from %s.", shelf)
    write_record(run / RUN_RECORD, id=secrets.token_hex(8) if resumed is None else resumed)


def set_dropped_results_aside(run: Path, step: int) -> None:
    """Move aside the scores and samples of the steps that a run goes back to train again."""
    paths = sorted([*run.glob("eval/step-*.json"), *run.glob("samples/step-*")])
    numbers = {path: path.name.partition(".")[0].removeprefix("step-") for path in paths}
    later = [path for path, number in numbers.items() if number.isdecimal() and int(number) > step]
    move_aside(run, later, f"The results of the steps after {step} were")


def _has_results(run: Path) -> bool:
    """Whether the run that the folder holds has logged or exported anything."""
    metrics = run / METRICS_FILE
    return bool(read_record(run / EXPORT_RECORD) or (is_own(metrics) and metrics.stat().st_size))


def _results(run: Path, tensorboard: str, is_read: Callable[[Path], bool]) -> list[Path]:
    """The paths of the run that the folder holds."""
    export = read_record(run / EXPORT_RECORD)
    exported = [*reversed(export["files"]), EXPORT_RECORD] if export and not is_read(run) else []
    paths = [run / name for name in (*exported, STARTS_FILE, EVENTS_FILE, WANDB_ID_FILE)]
    paths += [run / name for name in WRITTEN if is_own(run / name)]
    paths += [path for each in _LATER_RESULTS for path in run.glob(each) if not is_read(path)]
    if (run / tensorboard).resolve().is_relative_to(run.resolve()):
        events = (run / tensorboard).rglob("events.out.tfevents.*")
        paths += [run / os.path.relpath(path, run) for path in events]
    return [path for path in paths if path.exists()]


def _set_aside_by(run: Path, wanted: str | None) -> list[Path]:
    """The `replaced` folders that hold the results of the run with this id."""
    folders = sorted(run.glob(f"{REPLACED}*")) if wanted is not None else []
    return [folder for folder in folders if read_record(folder / RUN_RECORD).get("id") == wanted]


def _move(names: list[str], source: Path, target: Path) -> None:
    for name in names:
        if os.path.lexists(source / name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).rename(target / name)
