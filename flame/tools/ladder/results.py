"""What a ladder tells its user: the plan, the forecast in words, and its four files."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np

from flame.config.outputs import leaves_run_folder
from flame.config.schema import JobConfig
from flame.config.writing import split_secrets, to_toml
from flame.engine.forecast import digest_of_job
from flame.errors import UserError
from flame.files import write_text_atomically
from flame.run_folder import is_own_picture, move_aside
from flame.tools.ladder.forecast import Forecast, count, make_forecast, weight_of
from flame.tools.ladder.law import Runs
from flame.tools.ladder.plan import USUAL_TRIALS, Ladder
from flame.tools.ladder.runs import Outcome, final_loss
from flame.tools.ladder.shrinking import width_and_depth
from flame.tools.ladder.table import table_text
from flame.tools.results.forecast import digest_of_data
from flame.tools.results.run_log import read_run_log
from flame.tools.tables import table_lines

TABLE, PICTURE, FORECAST, RECIPE = "ladder.csv", "ladder.png", "forecast.json", "recipe.toml"
RUN_FOLDER = "run"
_OTHER_COLUMNS = ("flops", "width", "depth", "lr", "run")


def require_free_names(config: JobConfig) -> None:
    """Refuse a job whose own recipe is the one that the ladder would write."""
    recipe = Path(config.job.dump_folder, RECIPE)
    if config.job.config_file and Path(config.job.config_file).resolve() == recipe.resolve():
        raise UserError(f"The ladder would write over {recipe}. Give it another job.dump_folder.")


def plan_lines(ladder: Ladder) -> list[str]:
    """A table of the rungs and their costs, above the job's."""
    target, first = ladder.target, ladder.rungs[0]
    rows = [["", "width", "depth", "parameters", "tokens", "FLOPs"]]
    trial = first.middle[1]
    works = [("rates", first, f"about {USUAL_TRIALS} x ", [trial], USUAL_TRIALS * trial)]
    works += [
        (f"size {number}", rung, "", [end for _, end in rung.cooldowns], rung.steps)
        for number, rung in enumerate(ladder.rungs, 1)
    ]
    for name, rung, times, lengths, steps in works:
        model, tokens = rung.size.model, (count(each * ladder.step_tokens) for each in lengths)
        sizes = [str(model.width), str(model.depth), count(rung.size.parameters)]
        rows.append([name, *sizes, times + ", ".join(tokens), f"{ladder.flops(rung, steps):.2e}"])
    total = sum(ladder.flops(rung, steps) for _, rung, _, _, steps in works)
    sizes = [*map(str, width_and_depth(target.fields)), count(target.cost.parameters)]
    rows += [
        ["in all", "", "", "", "", f"{total:.2e}"],
        ["the job", *sizes, count(target.tokens), f"{target.flops:.2e}"],
    ]
    return table_lines(rows, right=(1, 2, 3, 5))


def report(ladder: Ladder, outcome: Outcome) -> str:
    """Write the ladder's files, and return the forecast in words and, on a last line, as JSON."""
    from flame.tools.ladder.picture import draw  # matplotlib is slow to import.
    from flame.tools.results.report import write_figure

    target, folder = ladder.target, Path(ladder.target.config.job.dump_folder)
    rows = [
        (
            *(point.rung.size.parameters, point.steps * ladder.step_tokens, final_loss(point.run)),
            weight_of(point.rung.size.parameters, point.steps * ladder.step_tokens),
            f"{ladder.flops(point.rung, point.steps):.4g}",
            *(point.rung.size.model.width, point.rung.size.model.depth),
            *(point.run.config.optimizer.lr, point.run.folder.name),
        )
        for point in outcome.points
    ]
    # Before the fit, so that runs that cannot be fitted are still listed.
    _write(folder, {TABLE: table_text(_OTHER_COLUMNS, rows)})
    runs = Runs(*np.array([row[:4] for row in rows], float).reshape(-1, 4).T)
    forecast = make_forecast(runs, target.cost.parameters, target.tokens)
    doubts = [*forecast.doubts(), *_doubts(ladder, outcome), *ladder.notices()]
    recipe = _recipe(ladder, outcome, forecast)
    public, secrets = split_secrets(recipe)
    spent = sum(ladder.flops(rung, rung.steps) for rung in ladder.rungs)
    spent += ladder.flops(ladder.rungs[0], len(outcome.trials) * ladder.rungs[0].middle[1])
    fields = forecast.fields() | {"flops": target.flops, "ladder_flops": spent}
    fields |= {"lr": recipe.optimizer.lr, "warnings": doubts}
    summary = json.dumps(fields, indent=1) + "\n"
    _write(folder, {FORECAST: summary, RECIPE: to_toml(public, only_changes=True)})
    if (picture := folder / PICTURE).exists() and not is_own_picture(picture):
        move_aside(folder, [picture], "Files that flame did not write were")
    write_figure(draw(forecast, outcome.trials, outcome.rate), picture)
    lines = [
        *forecast.lines(),
        *doubts,
        f"The best rate on the smallest size was {outcome.rate:.3g}, which is "
        f"{recipe.optimizer.lr:.3g} at the job's length and batch.",
        f"{folder} has {TABLE}, {PICTURE} and {FORECAST}. To train the job:",
        f"  flame train --job.config_file {shlex.quote(str(folder / RECIPE))}"
        + "".join(f" --{key} SECRET" for key in secrets),
    ]
    return "\n".join([*lines, json.dumps(fields)])


def _doubts(ladder: Ladder, outcome: Outcome) -> list[str]:
    doubts = []
    if lost := sum(len(rung.cooldowns) for rung in ladder.rungs) - len(outcome.points):
        doubts.append(f"{lost} run(s) diverged, so the job may diverge at this rate too.")
    if outcome.rate in (min(outcome.trials), max(outcome.trials)):
        doubts.append(
            f"The best rate is at the edge of the {len(outcome.trials)} that were tried. Begin "
            "another ladder with an optimizer.lr nearer to it."
        )
    return doubts


def _recipe(ladder: Ladder, outcome: Outcome, forecast: Forecast) -> JobConfig:
    """The job with the tuned rate and its forecast, in a folder of its own."""
    target, job = ladder.target, ladder.target.config
    rate = ladder.carried(outcome.rate, target.steps, target.rows)
    job = job.with_section(replace(job.optimizer, lr=rate)).with_section(ladder.scaling)
    if leaves_run_folder(store := job.checkpoint.folder):
        job = job.with_section(replace(job.checkpoint, folder=f"{store.rstrip('/')}/{RUN_FOLDER}"))
    told = {key: round(forecast.fields()[key], 4) for key in ("val_loss", "low", "high")}
    told["settings"] = digest_of_job(job, target.steps)
    told |= digest_of_data(read_run_log(outcome.points[-1].run.folder))
    folder = str(Path(job.job.dump_folder, RUN_FOLDER))
    return job.with_section(replace(job.job, dump_folder=folder, forecast=told))


def _write(folder: Path, texts: dict[str, str]) -> None:
    """Write files by name. One that differs may have been edited, and is first moved aside."""
    files = {folder / name: text for name, text in texts.items()}
    other = (p for p, new in files.items() if not (p.is_file() and p.read_bytes() == new.encode()))
    move_aside(folder, filter(Path.exists, other), "Files that say something else were")
    for path, text in files.items():
        write_text_atomically(path, text)
