"""Taking over the run folder at a start: its job.toml, assets and id. Only rank 0 does this."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flame.checkpoint.history import INITIAL_PATH, Origin
from flame.checkpoint.manifest import APPENDED_RUN_FILES, stored_run_files
from flame.checkpoint.start import Start
from flame.config.schema import JobConfig
from flame.config.writing import public_toml
from flame.engine.forecast import without_stale_forecast
from flame.engine.inputs import reads_model
from flame.engine.plan import RunPlan
from flame.engine.task import Task
from flame.engine.task_definition import definition_of
from flame.errors import FlameError
from flame.export.assets import inherit_base, keep_special_stops, record_base, store_assets
from flame.files import write_files, write_text_atomically
from flame.metrics.events import add_events, keeping_own_events, parse_events
from flame.models.assets import BASE_MODELS
from flame.run_folder import (
    ASSETS,
    DIVERGED_FILE,
    JOB_FILE,
    STORED_EVENTS,
    hand_over,
    move_foreign_aside,
    set_dropped_results_aside,
)


def take_folder(plan: RunPlan, origin: Origin, start: Start | None, task: Task) -> None:
    """Write the recipe and the assets, after moving aside whatever is not this run's."""
    recipe = plan.recipe
    run, model = Path(recipe.job.dump_folder), recipe.model

    def write_assets(folder: Path) -> None:
        task.model.store_assets(folder)
        if not (start and inherit_base(folder, start.path)):
            record_base(folder, definition_of(recipe.job.task).base_models(recipe))
            if INITIAL_PATH in origin.names:  # model.pretrained has then given no weights.
                (folder / BASE_MODELS).unlink(missing_ok=True)
        if model.tokenizer_path != model.pretrained:
            keep_special_stops(folder)

    with _writing(run):
        move_foreign_aside(run)
        (run / DIVERGED_FILE).unlink(missing_ok=True)
        claim_folder(recipe, start, plan.unsaved.run_id if plan.unsaved else None)
        if start and start.own:
            restore_folder(run, start)
            if start.damaged or not start.is_latest:
                set_dropped_results_aside(run, start.step)
        write_recipe(recipe, origin, start.excluded if start else ())
        store_assets(run, write_assets)


def write_recipe(recipe: JobConfig, origin: Origin, unsaved: tuple[str, ...] = ()) -> None:
    """Write job.toml, which says how the run began and resumes it from its latest checkpoint.

    `unsaved` are the parts, such as the optimizer, that this start has begun afresh. They stay in
    checkpoint.exclude_from_loading until a checkpoint has their new state.
    """
    parts: Any = tuple(dict.fromkeys([*origin.afresh, *unsaved]))
    checkpoint = replace(recipe.checkpoint, load_step=-1, exclude_from_loading=parts)
    if path := origin.names.get(INITIAL_PATH):
        checkpoint = replace(
            checkpoint,
            initial_load_path=checkpoint.initial_load_path or path,
            initial_load_model_weights_only=origin.weights_only,
        )
    recipe, run = without_stale_forecast(recipe), Path(recipe.job.dump_folder)
    with _writing(run):  # The run folder is also the model that people upload.
        write_text_atomically(run / JOB_FILE, public_toml(recipe.with_section(checkpoint)))


def claim_folder(config: JobConfig, start: Start | None, known_id: str | None = None) -> None:
    """Give the folder this run's id. Another run's results are moved aside.

    `known_id` is for a run that has gone back to its start, where no checkpoint has its id.
    """
    run = Path(config.job.dump_folder)
    resumed = start.state["run_id"] if start and start.own and start.state else known_id
    with _writing(run), keeping_own_events(run):
        run.mkdir(parents=True, exist_ok=True)
        hand_over(run, resumed, config.metrics.save_tb_folder, partial(reads_model, config))


def restore_folder(run: Path, start: Start) -> None:
    """Fill the run folder from the copies of its files that a step on an object store has.

    The metrics here are replaced, since the run may have gone on elsewhere.
    """
    with _writing(run):
        if not (files := stored_run_files(start.path)):
            return
        move_foreign_aside(run)
        with suppress(FileNotFoundError):
            add_events(run, parse_events((start.path.parent / STORED_EVENTS).read_bytes()))
        for name in files.keys() & {JOB_FILE, *APPENDED_RUN_FILES}:
            if name != JOB_FILE or not (run / name).exists():
                (run / name).parent.mkdir(exist_ok=True)
                write_text_atomically(run / name, files[name].decode(errors="replace"))
        prefix = f"{ASSETS}/"
        assets = {n.removeprefix(prefix): files[n] for n in files if n.startswith(prefix)}
        if assets and not (run / ASSETS).exists():
            store_assets(run, lambda folder: write_files(folder, assets))


@contextmanager
def _writing(run: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FlameError(f"Could not write to {run}: {error}") from error
