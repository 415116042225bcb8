"""`flame data`: show the rows of a run's steps, or write pre-tokenised shards."""

import argparse
import json
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

from flame.checkpoint.folder import complete_steps, step_path
from flame.checkpoint.manifest import read_state
from flame.checkpoint.store import Location, locate
from flame.config.layout import plan_batch, resolve_layout
from flame.config.loading import load_command
from flame.config.paths import local_path
from flame.config.schema import CORE_SECTIONS, JobConfig
from flame.config.writing import to_dict
from flame.data.sources.retry import Retrier
from flame.data.stream.batch import Batch
from flame.data.stream.origins import OriginWriter
from flame.data.stream.packed import RowOrigins
from flame.data.stream.position import PREPROCESSING
from flame.data.stream.ragged import is_ragged
from flame.engine.preflight import with_first_tokenizer
from flame.engine.spans import jobs_after, plan_run
from flame.errors import UserError
from flame.launch.launcher import world_size
from flame.task_definition import definition_of, require_feature

logger = logging.getLogger(__name__)

USAGE = """usage: flame data show [job flags] --from A --to B
       flame data tokenize [job flags] --output DIR"""

UNUSED_SECTIONS = CORE_SECTIONS.keys() - {"job", "model", "training", "parallelism", "checkpoint"}
# The keys whose change between a run's stages gives other rows from the same files.
ROW_KEYS = ("seq_len", "varlen", "context_len", "data_probs", "mix_by", "text_field")


def main(argv: list[str]) -> int:
    if argv[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    if argv[:1] == ["show"]:
        return show(argv[1:])
    if argv[:1] == ["tokenize"]:
        return tokenize(argv[1:])
    raise UserError(f"Name show or tokenize.\n{USAGE}")


def show(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="flame data show", description="Print the rows of steps, one JSON object a line."
    )
    parser.add_argument("--from", dest="first", type=int, default=1, help="the first step (1)")
    parser.add_argument("--to", dest="last", type=int, help="the last step (the first)")
    arguments, config = load_command(argv, parser, UNUSED_SECTIONS)
    first = arguments.first
    last = first if arguments.last is None else arguments.last
    if not 1 <= first <= last:
        raise UserError(f"--from {first} --to {last}: steps count from 1, and --to is the later.")
    writer = OriginWriter(Retrier(config.training.data_retries, config.training.data_retry_seconds))
    try:
        for step, batch, origins, tokenizer in replay(with_first_tokenizer(config), first, last):
            for row, ids in enumerate(batch.arrays["input_ids"].tolist()):
                line = {"step": step, "row": row, "input_ids": ids, "text": tokenizer.decode(ids)}
                for name, array in batch.arrays.items():
                    if is_ragged(array):
                        line[f"{name}_shape"] = array[row].shape
                    else:
                        line[name] = array[row].tolist()
                line["origins"] = [writer.describe(*each) for each in origins[row]]
                print(json.dumps(line))
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as head, has all it wants. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def replay(
    config: JobConfig, first: int, last: int
) -> Iterator[tuple[int, Batch, RowOrigins, Any]]:
    """The global batches of steps, with the tokenizer that made them.

    Each stretch between checkpoints goes on from the earlier.
    """
    saved, jobs = _checkpoints(config), [config]
    if config.stages:
        jobs = plan_run(config, world_size(), _state(saved, max(saved, default=None)))
    done, position = max((step for step in saved if step < first), default=0), None
    rows_of_stage = cache(lambda index: definition_of(config.job.task).open_rows(jobs[index]))
    while done < last:
        job = jobs_after(done, jobs)[0]
        tokenizer, open_rows = rows_of_stage(job.span_index)
        end = last if job is jobs[-1] else job.span.end
        ahead = (step for step in saved if done < step and (job is jobs[-1] or step <= end))
        before = _state(saved, done if done in saved else None)
        position = before["data"] if before else position
        if after := _state(saved, min(ahead, default=None)):
            until = min(after["step"], last)
            global_rows, position = _start_of_stretch(job, done, position, after)
            _warn_if_other_stage(job, after, max(first, done + 1))
        else:
            layout = resolve_layout(job.parallelism, world_size())
            resumed = before["global_rows"] if before else job.span.global_rows or None
            plan = plan_batch(job.training, job.parallelism, layout, resumed)
            global_rows, until = plan.global_rows, min(end, last)
            if before and "dataloader" in config.checkpoint.exclude_from_loading:
                position = None
        with closing(open_rows(global_rows=global_rows, state=position)) as stream:
            for step in range(done + 1, until + 1):
                if step >= first:
                    yield step, stream.peek(), stream.peek_origins(), tokenizer
                next(stream)
            done, position = until, stream.state()


def tokenize(argv: list[str]) -> int:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    from flame.data.stream.tokenizing import checked_tokenizer, tokenize_sources

    parser = argparse.ArgumentParser(
        prog="flame data tokenize", description="Write the job's sources as shards of ids."
    )
    parser.add_argument(
        "--output", type=local_path, required=True, help="a new folder for the shards"
    )
    arguments, config = load_command(argv, parser, UNUSED_SECTIONS)
    require_feature(config.job.task, "language_model", "flame data tokenize")
    tokenizer = checked_tokenizer(config.training, config.model)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.percentage:3.0f}% {task.fields[tokens]:,} tokens"),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=Console(stderr=True)) as progress:
        tasks: dict[str, Any] = {}

        def report(name: str, share: float, tokens: int) -> None:
            if name not in tasks:
                tasks[name] = progress.add_task(name[-40:], total=1, tokens=0)
            progress.update(tasks[name], completed=share, tokens=tokens)

        folders = tokenize_sources(config.training, tokenizer, arguments.output, report)
    print(f"Train on them with --training.dataset {shlex.quote(','.join(map(str, folders)))}")
    return 0


def _checkpoints(config: JobConfig) -> dict[int, Location]:
    """The checkpoints on the way of a run with this config, by step."""
    settings = config.checkpoint
    folder = locate(settings.folder, Path(config.job.dump_folder))
    steps = [step for step in complete_steps(folder) if step > 0]
    if settings.load_step >= 0:
        steps = [step for step in steps if step <= settings.load_step]
    saved = {step: step_path(folder, step) for step in steps}
    keeps_place = not settings.initial_load_model_weights_only
    if settings.initial_load_path and keeps_place:
        initial = locate(settings.initial_load_path)
        if (state := read_state(initial)) and "train_state" not in settings.exclude_from_loading:
            saved.setdefault(state["step"], initial)
    return saved


def _state(saved: dict[int, Location], step: int | None) -> dict[str, Any] | None:
    return None if step is None else read_state(saved[step])


def _start_of_stretch(
    config: JobConfig, step: int, position: dict[str, Any] | None, after: dict[str, Any]
) -> tuple[int, dict[str, Any] | None]:
    """The global batch and the position with which a run went from a step to a checkpoint."""
    global_rows, end = after["global_rows"], after["data"]
    taken = (after["step"] - step) * global_rows
    if end["rows"] == taken:  # The data began here, with a seed and sources that it has kept.
        start = end | {"rows": 0, "lane_states": {}}
        if "dataloader" in config.checkpoint.exclude_from_loading:  # Any files and tokenizer do.
            processor = {
                key: value for key, value in end["tokenizer"].items() if key in PREPROCESSING
            }
            start |= {"sources": [], "tokenizer": processor}
        return global_rows, start
    if end["rows"] != taken + (position["rows"] if position else 0):
        logger.warning(
            "Between steps %d and %d the global batch changed or the data started afresh, at a "
            "step whose checkpoint is gone. With the earlier training.global_batch_size, the rows "
            "up to that step are right; the later ones cannot be replayed.",
            *(step + 1, after["step"]),
        )
        return config.training.global_batch_size or global_rows, position
    return global_rows, position


def _warn_if_other_stage(config: JobConfig, state: dict[str, Any], first: int) -> None:
    then, now = state["config"]["training"], to_dict(config)["training"]
    if changed := [key for key in (*ROW_KEYS, "dataset") if then.get(key) != now.get(key)]:
        logger.warning(
            "Steps %d to %d were trained with other values of %s. The rows follow the flags "
            "given here; give that stage's to see its rows.",
            *(first, state["step"], ", ".join(f"training.{key}" for key in changed)),
        )
