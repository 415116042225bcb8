"""The rows of a run's steps: those that it has trained, as it trained them, and those to come."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from flame.checkpoint.folder import complete_steps, step_path
from flame.checkpoint.history import INITIAL_PATH, History, Stretch, changed_keys, edited_keys
from flame.checkpoint.manifest import read_state
from flame.checkpoint.store import Location, locate
from flame.config.schema import JobConfig
from flame.config.skips import Skips
from flame.data.formats.records import ByteOffset, Origin
from flame.data.plan.identity import WAY_FORWARD, describe_change
from flame.data.plan.position import StreamPosition
from flame.data.sources.listing import runs_commands
from flame.data.sources.retry import Retrier
from flame.data.sources.spec import is_url, source_specs
from flame.data.sources.storage import DataFile, Storage
from flame.data.stream.batch import Batch, RowOrigins
from flame.data.task_data import RowStream
from flame.engine.plan import RunPlan, settings_of
from flame.engine.resume.branching import Position, shares_a_source
from flame.engine.resume.fingerprints import fingerprint
from flame.engine.task_definition import definition_of
from flame.errors import FlameError, UserError
from flame.run_folder import METRICS_FILE


def replay(plan: RunPlan, first: int, last: int) -> Iterator[tuple[int, Batch, RowOrigins, Any]]:
    """The global batches of steps, with the tokenizer that made them.

    It reads on from the last checkpoint before `first`. A trained step whose rows cannot be made
    again is refused.
    """
    saved, hashes = _checkpoints(plan), _logged_hashes(plan, first, last)
    is_afresh = plan.start is not None and "dataloader" in plan.start.excluded
    done = max((step for step in saved if step < first), default=0)
    position = None if done else _first_position(plan)
    skips = Skips.of(plan.config.training.skip_batches).by_step()
    while done < last:
        job = plan.after(done)[0]
        until = last if job is plan.jobs[-1] else min(job.stage.end, last)
        if done in saved:
            position = _state(saved[done])["data"]
        if ahead := [step for step in saved if step > done]:
            after = _state(saved[min(ahead)])
            stretch = History.of(after).at(done + 1)
            until = min(stretch.end, last)
            position = _start_of_stretch(job, done, position, after)
            tokenizer, stream = _open_as_trained(job, stretch, position, after)
        else:
            position = None if is_afresh and done == plan.done else position
            tokenizer, stream = _open(job, job.stage.global_rows, position)
        with closing(stream):
            for step in range(done + 1, until + 1):
                for _ in skips.get(step, ()):
                    next(stream)
                if step >= first:
                    batch = stream.peek()
                    if hashes.get(step, batch.digest % 2**64) != batch.digest % 2**64:
                        raise UserError(
                            f"The rows of step {step} cannot be shown: they no longer have the "
                            f"data_hash in {METRICS_FILE}. Restore the data files, tokenizer, chat "
                            f"template and transforms that it had, or give --from {plan.done + 1}."
                        )
                    yield step, batch, stream.peek_origins(), tokenizer
                next(stream)
            done, position = until, stream.state()


def _logged_hashes(plan: RunPlan, first: int, last: int) -> dict[int, int]:
    """The data hashes of trained steps. They show what fingerprints miss, such as a deep edit."""
    path, hashes = Path(plan.config.job.dump_folder, METRICS_FILE), dict[int, int]()
    last = min(last, plan.done)
    if not (first <= last and plan.start and plan.start.own and path.is_file()):
        return hashes
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError):
                values = json.loads(line)
                if values["step"] > last:
                    break
                if values["step"] >= first:
                    hashes[values["step"]] = int(values["data_hash"], 16)
    return hashes


def _checkpoints(plan: RunPlan) -> dict[int, Location]:
    """The checkpoints on the run's way up to its start, by step."""
    if not (plan.start and plan.done):
        return {}
    folder = locate(plan.config.checkpoint.folder, Path(plan.config.job.dump_folder))
    steps = complete_steps(folder) if plan.start.own else []
    saved = {step: step_path(folder, step) for step in steps if 0 < step < plan.done}
    return saved | {plan.done: plan.start.path}


def _state(path: Location) -> dict[str, Any]:
    return read_state(path) or {}


def _first_position(plan: RunPlan) -> Position | None:
    """Where the data stands before step 1, which for a branch may be where its parent left it."""
    start, origin = plan.start, plan.history.origin
    if start is None:
        return None
    if start.own:
        has_counted_anew = "train_state" in origin.afresh and "dataloader" not in origin.afresh
        goes_on = origin.continues_data or (has_counted_anew and not origin.weights_only)
        path = plan.config.checkpoint.initial_load_path or origin.names.get(INITIAL_PATH, "")
        first = origin.fingerprints.get(INITIAL_PATH)
        is_there = goes_on and first and fingerprint(INITIAL_PATH, path) == first
        return _state(locate(path))["data"] if is_there else None
    if start.state:
        return None if plan.done else start.state["data"]
    for job in plan.jobs if start.parents_data else ():
        with closing(_open(job, job.stage.global_rows, None)[1]) as stream:
            if shares_a_source(start, stream.state()):
                return start.parents_data
    return None


def _open(job: JobConfig, rows: int, position: Position | None) -> tuple[Any, RowStream]:
    """The job's tokenizer, and its stream of whole batches from a position on."""
    data = definition_of(job.job.task).build_data(job)
    return data.tokenizer, data.open_stream(data.plan(rows, position))


def _open_as_trained(
    job: JobConfig, stretch: Stretch, position: Position | None, after: dict[str, Any]
) -> tuple[Any, RowStream]:
    """Open the stream that trained a stretch: where its files were, or else where they are now."""
    then, now, errors = stretch.settings, settings_of(job), []
    for keys in dict.fromkeys(tuple(find(then, now)) for find in (changed_keys, edited_keys)):
        try:
            as_trained = _with_settings(job, stretch, keys)
            tokenizer, stream = _open(as_trained, _rows(stretch, job), position)
        except FlameError as error:
            errors.append(error)
            continue
        if not (change := _other_source(as_trained, stream.state(), stretch, after)):
            return tokenizer, stream
        stream.close()
        errors.append(UserError(f"{change}. Restore them, {WAY_FORWARD}."))
    reason = str(errors[0]).replace(WAY_FORWARD, f"or give --from {stretch.end + 1}")
    steps = f"steps {stretch.start + 1} to {stretch.end}"
    raise type(errors[0])(f"The rows of {steps} cannot be shown. {reason}") from errors[0]


def _other_source(job: JobConfig, opened: Position, stretch: Stretch, after: dict[str, Any]) -> str:
    """How the opened sources differ from those that trained the stretch. Empty if they do not."""
    names = [spec.name for spec in source_specs(job.training)]
    before = {each.name: each.identity for each in StreamPosition.from_json(after["data"]).sources}
    for source in StreamPosition.from_json(opened).sources:
        if source.name in names and source.identity.fingerprint not in stretch.sources:
            old = before.get(source.name)
            change = f": {describe_change(old, source.identity)}" if old else ""
            return f"The files of {source.name} have changed since they were trained on{change}"
    return ""


def _with_settings(job: JobConfig, stretch: Stretch, keys: tuple[str, ...]) -> JobConfig:
    then = stretch.settings
    values: Any = {
        key.removeprefix("training."): tuple(then[key]) if type(then[key]) is list else then[key]
        for key in keys
        if key.startswith("training.")
    }
    training = replace(job.training, **values)
    # The checkpoint may be someone else's.
    own = {(spec.dataset, spec.data_dir, spec.data_files) for spec in source_specs(job.training)}
    for spec in source_specs(training):
        if (spec.dataset, spec.data_dir, spec.data_files) not in own and runs_commands(spec):
            raise UserError(
                f"Steps {stretch.start + 1} to {stretch.end} read {spec.name}, whose commands only "
                "the checkpoint names. To run them, give that source in training.dataset. "
                f"Otherwise give --from {stretch.end + 1}."
            )
    return job.with_section(training)


def _rows(stretch: Stretch, job: JobConfig) -> int:
    return stretch.settings.get("training.global_batch_size", job.stage.global_rows)


def _start_of_stretch(
    job: JobConfig, step: int, position: Position | None, after: dict[str, Any]
) -> Position | None:
    """Return the data position from which training went on after `step`.

    `position` is where the data stood at `step`, and `after` the state of a later checkpoint. The
    result differs from `position` if the data was started afresh there.
    """
    own, *later = (each for each in History.of(after).stretches if each.end > step)
    if any("dataloader" in each.afresh for each in later):
        return None if step == own.start and "dataloader" in own.afresh else position
    batch_of = Skips.of(History.of(after).skipped).batch_of
    taken = sum(
        (batch_of(each.end) - batch_of(max(each.start, step))) * _rows(each, job)
        for each in (own, *later)
    )
    end = after["data"]
    if end["rows"] == taken:  # The data began here, with a seed and sources that it has kept.
        return end | {"rows": 0, "lane_states": {}, "prepacked": {}}
    if end["rows"] != taken + (position["rows"] if position else 0):
        raise UserError(
            f"The rows of steps {step + 1} to {after['step']} cannot be told. They follow from a "
            "checkpoint that is gone: the one that this run branched from, or one at which an "
            f"earlier release changed the batch. Restore it, or give --from {after['step'] + 1}."
        )
    return position


# The most bytes that one command reads to count lines, and how many a remote byte counts as.
MOST_COUNTED_BYTES, _REMOTE_COST = 8 << 30, 32
_STEP_BYTES = 8 << 20
_BLANK_LINE = re.compile(rb"\n(?:\xef\xbb\xbf)?[^\S\n]*(?=\n)")


class OriginWriter:
    """Describes where a document comes from. It counts lines where only a byte is known."""

    def __init__(self, retrier: Retrier) -> None:
        self._storage, self._budget = Storage(retrier), MOST_COUNTED_BYTES
        # For each file, offsets at which a line begins, and the records before them.
        self._counted: dict[DataFile, dict[int, int]] = {}

    def describe(self, source: str, origin: Origin) -> dict[str, Any]:
        file, record = origin
        described = {"source": source, "file": file and str(file), "record": record}
        if isinstance(record, ByteOffset) and isinstance(file, DataFile):
            return described | {"record": self._records_before(file, record), "byte": record}
        return described

    def _records_before(self, file: DataFile, offset: int) -> int | None:
        counted = self._counted.setdefault(file, {0: 0})
        at = max(start for start in counted if start <= offset)
        if (cost := (offset - at) * (_REMOTE_COST if is_url(file.location) else 1)) > self._budget:
            return None
        self._budget -= cost
        with self._storage.open(file) as stream:
            stream.seek(at)
            while at < offset:
                lines = _whole_lines(stream, offset - at)
                blank = len(_BLANK_LINE.findall(b"\n" + lines)) if file.format != "text" else 0
                counted[at + len(lines)] = counted[at] + lines.count(b"\n") - blank
                at += len(lines)
        return counted[offset]


def _whole_lines(stream: io.BufferedReader, most: int) -> bytes:
    content = stream.read(min(most, _STEP_BYTES))
    return content + stream.readline(most - len(content))
