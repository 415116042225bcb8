"""Reading what a run has logged: its metrics, recipe and scores. It may still be writing them."""

import json
import logging
import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from flame.checkpoint.history import History, Stretch, edited_keys
from flame.engine.harness.library import scores_in
from flame.errors import UserError
from flame.export.source import RunSettings, find_source
from flame.launch.status import Status, folder_status
from flame.metrics.events import Event, read_events
from flame.metrics.lines import last_line_with
from flame.run_folder import (
    ASSETS,
    CONFIG,
    DIVERGED_FILE,
    JOB_FILE,
    METRICS_FILE,
    STARTS_FILE,
    read_job,
    total_steps,
)
from flame.tools.results.columns import Lines, read_lines
from flame.tools.tables import table_lines

logger = logging.getLogger(__name__)

# In `RunLog.recipe`, between a key and the last step of a value that it no longer has.
UP_TO = " up to step "
# They differ between any two runs, or between two installations.
_NOT_RECIPE = {
    "job.dump_folder",
    "job.forecast",
    "model's transformers_version",
    "model's _name_or_path",
}
_FIRST_LISTED = (
    "optimizer",
    "lr_scheduler",
    "training",
    "stages",
    "model",
    "lora",
    "float8",
    "validation",
)


@dataclass(frozen=True)
class RunLog:
    """All that a report or a sweep knows of one run, as read from the run's folder."""

    run: Path
    training: Lines
    validation: Lines
    # The steps that the run was started again after.
    restarts: np.ndarray
    # The settings by dotted key, with the fields of the model's config.
    recipe: dict[str, Any]
    # The run's planned length, and for each stage the number of steps before it.
    steps: int | None = None
    stages: dict[str, int] = field(default_factory=dict)
    parameters: int | None = None
    # The run and the step that it is a branch of.
    parent: tuple[Path, int] | None = None
    # The scores of flame eval: by task and metric, and then by step.
    scores: dict[str, dict[int, float]] = field(default_factory=dict)
    # Likewise, the scores on validation.tasks.
    tasks: dict[tuple[str, ...], dict[int, float]] = field(default_factory=dict)
    # The hash of the rows that the last validation scored.
    val_data_hash: str | None = None
    # What trained each step. Empty if its checkpoints are not at hand.
    stretches: Sequence[Stretch] = ()
    events: Sequence[Event] = ()
    # None if its job.toml cannot be read.
    status: Status | None = None
    # Its job.forecast.
    forecast: dict[str, Any] = field(default_factory=dict)

    @property
    def earlier_settings(self) -> list[str]:
        """A line for each value that a setting had before a resume changed it."""
        return [f"{key}: {_spell(self, key)}" for key in self.recipe if UP_TO in key]

    @property
    def has_diverged(self) -> bool:
        return (self.run / DIVERGED_FILE).exists()

    def tokens_at(self, steps: np.ndarray) -> np.ndarray:
        """Return the tokens trained on by these steps, interpolated between logged ones."""
        known = np.isfinite(self.training["tokens"])
        logged, tokens = (np.append(0, self.training[key][known]) for key in ("step", "tokens"))
        return np.interp(steps, logged, tokens)

    @property
    def skips(self) -> np.ndarray:
        """The logged steps at which, or shortly before which, a step was skipped."""
        counts = np.nan_to_num(self.training["skipped_steps"])
        return self.training["step"][np.diff(counts, prepend=0) > 0]

    @property
    def mix(self) -> dict[str, np.ndarray]:
        """Each source's tokens since the line before, for each line of `training`."""
        lines, names = self.training, self.training.names_under("source_tokens")
        if not names:
            return {}
        logged, totals = (
            np.nan_to_num([lines[key, name] for name in names])
            for key in ("source_tokens", "source_totals")
        )
        counted, trained = np.diff(totals, prepend=0), np.diff(lines["tokens"], prepend=0)
        # Earlier releases logged no totals. A logged step then stands for those before it.
        estimated = logged * np.diff(lines["step"], prepend=lines["step"][0] - 1)
        return dict(
            zip(names, np.where(counted.sum(0) == trained, counted, estimated), strict=True)
        )


def read_run_log(run: Path) -> RunLog:
    """Read a run's folder, or raise `UserError` if it is none or has logged no step."""
    path = run / METRICS_FILE
    if not run.is_dir():
        raise UserError(f"{run} is not a folder. Give a run's job.dump_folder.")
    if not path.is_file() and not (run / JOB_FILE).is_file():
        inside = sorted(str(file.parent) for file in run.glob(f"*/{METRICS_FILE}"))
        hint = f", such as {inside[0]}" if inside else ""
        raise UserError(f"{run} is no run: it has no {METRICS_FILE}. Give a job.dump_folder{hint}.")
    try:
        lines, unreadable = read_lines(path)
        starts = read_lines(run / STARTS_FILE)[0]
        job, recipe = _read_recipe(run)
        trained = _trained(run)
        recipe |= _earlier_settings(trained)
        first_start = _first_start(run)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or run}: {error.strerror}.") from None
    if unreadable:
        logger.warning("%s: left out %d half-written or damaged line(s).", path, unreadable)
    is_training = np.isfinite(lines["loss"]) | np.isfinite(lines["lr"])
    if not is_training.any():
        raise UserError(f"{run} has logged no step yet. Try again once it has, or see its logs/.")
    tasks = {key[1:]: _by_step(lines, key) for key in lines.columns if key[0] == "tasks"}
    has_tasks = np.isin(lines["step"], [step for by_step in tasks.values() for step in by_step])
    has_loss = np.isfinite(lines["val_tokens"]) | ~has_tasks
    is_validation = np.isfinite(lines["val_loss"]) | (~is_training & has_loss)
    lengths = {stage.get("name"): stage.get("steps", 0) for stage in job.get("stages", ())}
    events = read_events(run)
    parent = first_start.get("parent")
    if recipe and "ranks" in first_start and "training.global_batch_size" not in recipe:
        recipe["training's ranks, which set the batch"] = first_start["ranks"]
    return RunLog(
        run,
        lines.only(is_training),
        lines.only(is_validation),
        _restarts(starts, events),
        recipe,
        steps=total_steps(job),
        stages=dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False)),
        parameters=first_start.get("parameters"),
        parent=(Path(parent), first_start["parent_step"]) if parent else None,
        scores=_read_scores(run, list(zip(starts["step"], starts["time"], strict=True))),
        tasks={key: by_step for key, by_step in tasks.items() if by_step},
        val_data_hash=last_line_with("val_loss", path).get("val_data_hash"),
        stretches=trained.stretches,
        events=events,
        status=folder_status(run) if job else None,
        forecast=job.get("job", {}).get("forecast", {}),
    )


def _restarts(starts: Lines, events: Sequence[Event]) -> np.ndarray:
    """The steps of all starts but the first. starts.jsonl has those of releases without events."""
    known = [event for event in events if event.event == "start"]
    earlier = starts["step"][~(starts["time"] >= (known[0].time if known else math.inf))]
    return np.append(earlier, [event.step for event in known])[1:]


def _by_step(lines: Lines, key: tuple[str, ...]) -> dict[int, float]:
    known = np.isfinite(lines[key])
    return dict(zip(map(int, lines["step"][known]), lines[key][known].tolist(), strict=True))


def with_ancestors(log: RunLog, seen: Collection[Path] = ()) -> RunLog:
    """Return a branch's log with its parent's lines, up to the branch, put before its own."""
    seen = [*seen, log.run.resolve()]
    if log.parent is None or log.parent[0] in seen:
        return log
    run, step = log.parent
    try:
        own = read_run_log(run)
    except UserError:
        logger.info("%s is drawn alone, as its parent is no longer in %s.", log.run, run)
        return log
    parent = with_ancestors(own, seen)
    step += int(parent.training["step"][-1] - own.training["step"][-1])
    # A branch from weights alone counts its steps and tokens from 0.
    counts_anew = log.training["step"][0] == 1
    steps, tokens = (step, float(parent.tokens_at(np.array(step)))) if counts_anew else (0, 0)

    def joined(before: Lines, after: Lines) -> Lines:
        before = before.only(before["step"] <= step)
        offsets: dict[tuple[str, ...], float] = {("step",): steps, ("tokens",): tokens}
        keys = before.columns | after.columns
        return Lines({k: np.append(before[k], after[k] + offsets.get(k, 0)) for k in keys})

    return replace(
        log,
        training=joined(parent.training, log.training),
        validation=joined(parent.validation, log.validation),
        restarts=log.restarts + steps,
        events=[replace(event, step=event.step + steps) for event in log.events],
        stages={name: start + steps for name, start in log.stages.items()},
        parent=(run, step),
        scores={n: {at + steps: v for at, v in s.items()} for n, s in log.scores.items()},
        tasks={n: {at + steps: v for at, v in s.items()} for n, s in log.tasks.items()},
    )


def _trained(run: Path) -> History:
    """Return the history in the run's latest checkpoint, or an empty one."""
    with suppress(UserError):  # The checkpoints may be gone. Those on a store are not fetched.
        if isinstance(RunSettings.read(run).checkpoints, Path):
            return find_source(run, None).history
    return History()


def _earlier_settings(trained: History) -> dict[str, Any]:
    """Return the former values of settings that a resume changed within a stage."""
    stretches = [each for each in trained.stretches if each.end > trained.origin.step]
    return {
        f"{key}{UP_TO}{before.end:,}": before.settings[key]
        for before, after in pairwise(stretches)
        if before.stage == after.stage
        for key in edited_keys(before.settings, after.settings)
    }


def _first_start(run: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError), open(run / STARTS_FILE, "rb") as file:
        return json.loads(file.readline())
    return {}


def labels(logs: Sequence[RunLog]) -> list[str]:
    """Return a name for each run: the shortest ends of their paths that tell them apart."""
    paths = [log.run.resolve().parts for log in logs]
    for length in range(1, max(map(len, paths))):
        ends = ["/".join(path[-length:]) for path in paths]
        if len(set(ends)) == len(set(paths)):
            return ends
    return [str(log.run) for log in logs]


def differences(logs: Sequence[RunLog]) -> dict[str, list[str]]:
    """Return each run's value, as text, of every setting that is not the same in all."""
    keys = sorted({key for log in logs for key in log.recipe}, key=_importance)
    spelt = {key: [_spell(log, key) for log in logs] for key in keys}
    return {key: values for key, values in spelt.items() if len(set(values) - {"?"}) > 1}


def difference_lines(logs: Sequence[RunLog]) -> list[str]:
    """Return a heading and a line for each setting that differs, or nothing if none does."""
    rows = [(key, " | ".join(values)) for key, values in differences(logs).items()]
    heading = f"Settings that differ ({' | '.join(labels(logs))})"
    return [heading, *table_lines(rows)] if rows else []


def _importance(key: str) -> tuple[int, str]:
    """Sort first the keys that change the curves, since a picture has room for only a few."""
    first = (place for place, start in enumerate(_FIRST_LISTED) if key.startswith(start))
    return next(first, len(_FIRST_LISTED)), key


def _spell(log: RunLog, key: str) -> str:
    """Return a run's value of a setting as text, or a question mark if it is not known."""
    if not log.recipe:
        return "?"
    value = log.recipe.get(key)
    name, _, step = key.partition(UP_TO)
    if step and key not in log.recipe:  # Another run changed the key there.
        later = (each for each in log.stretches if each.end >= int(step.replace(",", "")))
        then = next(later, log.stretches[-1]).settings if log.stretches else {}
        if not then and log.stages:
            return "?"
        value = (then or log.recipe).get(name)
    if isinstance(value, list):
        return ",".join(map(str, value)) or "unset"
    if value in (None, ""):
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _read_recipe(run: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return job.toml's tables, and its values and the model's fields by dotted key."""
    recipe: dict[str, Any] = {}
    model = run / ASSETS / CONFIG
    try:
        sections = read_job(run)
        fields = json.loads(model.read_bytes()) if model.is_file() else {}
    except (UserError, ValueError) as error:
        logger.warning("The recipe of %s is left out, as it cannot be read: %s.", run, error)
        return {}, {}
    homes = {"": sections} | {f"stages.{s.get('name')}.": s for s in sections.get("stages", ())}
    for prefix, tables in homes.items():
        recipe |= {f"{prefix}steps": tables["steps"]} if prefix and "steps" in tables else {}
        for section, keys in tables.items():
            if isinstance(keys, dict):
                recipe |= {f"{prefix}{section}.{key}": value for key, value in keys.items()}
    recipe |= {f"model's {name}": value for name, value in fields.items()}
    # The model's own fields say the same, one at a time.
    recipe.pop("model.overrides" if fields else "", None)
    return sections, {key: value for key, value in recipe.items() if key not in _NOT_RECIPE}


def _read_scores(run: Path, starts: Sequence[tuple[float, float]]) -> dict[str, dict[int, float]]:
    """Return the scores that `flame eval` has kept: by task and metric, and then by step.

    Other shots, a limit or a length make another score. `starts` has the step and the time of each
    start. One that went back has abandoned the weights of later steps, and so their scores.
    """
    found: dict[str, dict[int, float]] = {}
    for path in sorted(run.glob("eval/step-*.json")):
        try:
            step = int(path.name.partition(".")[0].removeprefix("step-"))
            how = re.findall(r"\.(\d+-shot|limit-\d+|length-\d+)", path.name)
            results = json.loads(path.read_bytes())
            if any(at < step and time > results.get("date", math.inf) for at, time in starts):
                continue
            for task, metric, value, _ in scores_in(results):
                found.setdefault(" ".join([task, metric, *how]), {})[step] = value
        except (ValueError, KeyError, TypeError, AttributeError):
            logger.warning("%s is left out, as it holds no results of lm-eval.", path)
    return {name: dict(sorted(by_step.items())) for name, by_step in found.items()}
