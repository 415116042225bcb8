"""`flame validate`: the job that scores a run's step or any other model, and its ranks' work."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flame.checkpoint.manifest import read_state
from flame.checkpoint.store import locate
from flame.config import flags
from flame.config.keys import KEYS
from flame.config.loading import load_config, load_settings
from flame.config.model import ModelConfig
from flame.config.schema import JobConfig, TrainingConfig
from flame.config.stages import keys_reset_by, stage_configs
from flame.config.writing import by_dotted_key, to_dict, to_toml
from flame.data.sources.held_out import held_out_sources
from flame.data.sources.listing import runs_commands
from flame.data.sources.spec import SourceSpec, source_specs
from flame.engine.harness.library import is_task_file
from flame.engine.held_out import warn_of_trained_files
from flame.engine.task_definition import definition_of
from flame.errors import UserError
from flame.export.source import ExportSource, find_source
from flame.families.model_config import HUB_ID, read_model_fields
from flame.log import log_ranks, run_command
from flame.run_folder import CONFIG
from flame.tools.verify.small_job import on_mock_data

if TYPE_CHECKING:
    from flame.engine.task import Task
    from flame.engine.trainer import Trainer
    from flame.engine.world import World
    from flame.metrics.report import ValidationReport


# Keys of the run that say where and how it was launched.
_LEFT_BEHIND = (
    *("job.config_file", "job.time_limit", "job.debug_rank", "job.max_restarts"),
    *("job.notify_url", "distill.", "mtp."),
    *("scaling.", "init."),
    *("checkpoint.", "parallelism.", "training.stop_at_step", "training.global_batch_size"),
    # Each has a rival, and no part in validation.
    *("lr_scheduler.", "training.tokens", "training.epochs", "training.flops"),
)
_CODE_KEYS = ("job.plugins", "experimental.custom_model_path", "model.trust_remote_code")
# Keys of a recipe that belong to its own model, and to no other.
_MODEL_KEYS = (
    *("model.config", "model.tokenizer_path", "model.overrides", "model.special_tokens"),
    *("model.library", "model.trust_remote_code"),
)
_RECIPE = "job.config_file"

Settings = dict[str, Any]


@contextmanager
def job_to_score(
    model: str, step: int | None, argv: list[str], trusted: bool
) -> Iterator[list[str]]:
    """Yield the flags of a job that loads `model` and trains nothing, under the flags of `argv`.

    `model` is a run, one of its steps, or a Hugging Face model's folder or hub id.
    """
    given = dict(flags.split_flags(argv)[0])
    recipe = {}
    if path := given.get(_RECIPE):
        recipe = by_dotted_key(to_dict(stage_configs(load_settings(path, {}))[0]))
    if source := _find_step(model, step):
        job = _job_of_step(source, recipe, given, trusted)
    else:
        job = _job_of_model(model, recipe, given, trusted)
    with tempfile.TemporaryDirectory() as private:  # The recipe may hold secrets.
        (file := Path(private, "job.toml")).write_text(to_toml(job), encoding="utf-8")
        yield [f"--{_RECIPE}={file}", *flags.without_flag(flags.job_flags(argv), f"--{_RECIPE}")]


def _find_step(model: str, step: int | None) -> ExportSource | None:
    """The step of a run that `model` names, or None if it names a Hugging Face model."""
    try:
        return find_source(locate(model), step)
    except UserError:
        # A mistyped exp/name would pass for a hub id.
        is_on_hub = HUB_ID.fullmatch(model) and not os.path.exists(model.partition("/")[0])
        if step is None and (is_on_hub or os.path.isfile(os.path.join(model, CONFIG))):
            return None
        raise


def _job_of_step(
    source: ExportSource, recipe: Settings, given: Settings, trusted: bool
) -> JobConfig:
    """The job that trained a step, with the [validation] of any `recipe`, changed to load it.

    Unless it is `trusted`, a stored job that would run code or commands is refused.
    """
    if not source.state:
        raise UserError(f"{source.checkpoint} is no step that flame trained. Choose another.")
    own = {key: value for key, value in recipe.items() if key.startswith("validation.")}
    settings = _kept(by_dotted_key(source.state["config"]) | own, keys_reset_by(given))
    settings["checkpoint.initial_load_path"] = str(source.checkpoint)
    if not trusted:
        # Before the recipe is loaded, since that imports its plug-ins.
        _refuse(source, [key for key in _CODE_KEYS if settings.get(key) and key not in given])
        settings = {key: value for key, value in settings.items() if key not in _CODE_KEYS}
    own_code = {key: value for key, value in given.items() if key in _CODE_KEYS}
    stored = load_settings(None, settings | own_code)
    if not trusted:
        _refuse(source, _keys_with_commands(stored, own | given))
    return stored


def _job_of_model(model: str, recipe: Settings, given: Settings, trusted: bool) -> JobConfig:
    """The job of a `recipe`, which may be empty, with a Hugging Face model in place of its own."""
    base = recipe.get("model.pretrained")
    is_base = base and os.path.realpath(base) == os.path.realpath(model)
    settings = _kept(recipe, [*keys_reset_by(given), "lora.", *(() if is_base else _MODEL_KEYS)])
    settings |= {"model.pretrained": model} | ({"model.trust_remote_code": True} if trusted else {})
    settings["training.dataset"] = settings.get("training.dataset") or ["mock"]
    if (settings | given).get("validation.steps"):  # They count the recipe's batches.
        settings["training.global_batch_size"] = recipe.get("training.global_batch_size")
    if not recipe and "job.task" not in given:
        fields = read_model_fields(ModelConfig(pretrained=model))
        limits = (fields.get(name) for name in ("max_position_embeddings", "n_positions"))
        settings["training.seq_len"] = min([TrainingConfig.seq_len, *filter(None, limits)])
    return load_settings(None, settings)


def _kept(settings: Settings, dropped: list[str]) -> Settings:
    """A job's settings by dotted key, without those of its launch and those in `dropped`."""
    starts = (*_LEFT_BEHIND, *dropped)
    kept = {name: v for name, v in settings.items() if name in KEYS and not name.startswith(starts)}
    return kept | {"checkpoint.enable_checkpoint": False}


def _keys_with_commands(stored: JobConfig, given: dict[str, Any]) -> list[str]:
    """The checkpoint's own sources and tasks that would be read, and may run commands or code."""
    features = definition_of(stored.job.task).features
    specs = {
        "validation.dataset": [s.spec for s in held_out_sources(stored.training, stored.validation)]
    }
    # A flag may switch to a task, or to held-out data, that reads the training data.
    if "job.task" in given or not {"mock_data", "record_stream"} <= set(features):
        specs["training.dataset"] = source_specs(stored.training)

    def may_run(spec: SourceSpec) -> bool:
        # A task with readers of its own may take further sources from a JSON file.
        names_others = "record_stream" not in features and spec.dataset.lower().endswith(".json")
        return names_others or runs_commands(spec)

    keys = [key for key in specs if any(map(may_run, specs[key]))]
    # A task's file may name functions, and its templates are not sandboxed.
    keys += ["validation.tasks"] * any(map(is_task_file, stored.validation.tasks))
    return [key for key in keys if key not in given]


def _refuse(source: ExportSource, keys: list[str]) -> None:
    if keys:
        raise UserError(
            f"The recipe in {source.checkpoint} would run code or commands, through "
            f"{' and '.join(keys)}. If you trust whoever made it, add --trust_remote_code. "
            f"Otherwise give your own {' and '.join(f'--{key}' for key in keys)}."
        )


def without_training_data(config: JobConfig) -> JobConfig:
    """The job on mock data, if its task has any, so that the training data need not be there."""
    features = definition_of(config.job.task).features
    # For video, `same` stands for the training data.
    is_same = "same" in config.validation.dataset and "record_stream" not in features
    has_mock = "mock_data" in features and not is_same
    return config.with_section(on_mock_data(config.training)) if has_mock else config


def validate(config: JobConfig) -> tuple["ValidationReport", int]:
    """Score checkpoint.initial_load_path, or else model.pretrained. Also returns this rank."""
    # Only once logging is set up, since the libraries warn as they are imported.
    from flame.engine.build import build_task, build_trainer, share_tokenizer, steps_logger
    from flame.engine.validation import Validator
    from flame.engine.world import World

    steps_logger.disabled = True  # No step is trained, and the batch is not the run's.
    world, job = World(config.comm), without_training_data(config)
    share_tokenizer(job, world)
    task = world.together(lambda: build_task(job))
    build = _trainer_at_step if job.checkpoint.initial_load_path else build_trainer
    trainer = build(job, world, task)
    with closing(trainer.dataloader):
        return Validator(replace(trainer, config=config)).score(), world.rank


def _trainer_at_step(job: JobConfig, world: "World", task: "Task") -> "Trainer":
    """A trainer with the weights of checkpoint.initial_load_path, and its run's held-out rows."""
    from flame.checkpoint.checkpointer import Checkpointer
    from flame.engine.build import build_trainer
    from flame.engine.resume.before_loading import require_same_shape
    from flame.engine.resume.changes import changed_settings
    from flame.engine.trainer import Progress

    checkpointer = Checkpointer(job.checkpoint, Path(os.devnull), world.host)
    start = checkpointer.find_start()
    assert start is not None
    state = world.from_first(lambda: read_state(start.path)) or {}
    require_same_shape(replace(start, state=state), task)
    if changes := [c for c in changed_settings(state, job, task) if c.startswith("the model's")]:
        raise UserError(
            f"Since step {state['step']} was trained, {'; '.join(changes)}. Restore model.config."
        )
    task.model.restore(state.get("task", {}))
    trainer = build_trainer(job, world, task, (checkpointer, start))
    # Files that have changed are scored as they are now, and val_data_hash tells.
    fixed = {key: value for key, value in state["held_out"].items() if key != "digests"}
    progress = Progress(state["step"], state["tokens"], 0, state["validation_commits"])
    progress.held_out = fixed
    return replace(trainer, progress=progress, global_rows=state["global_rows"])


def main(argv: list[str]) -> int:
    report, rank = validate(config := load_config(argv))
    if rank == min(log_ranks()):
        step = config.checkpoint.initial_load_path
        files = warn_of_trained_files(config, locate(step)) if step else []
        print(json.dumps(report.values() | ({"trained_on": files} if files else {})), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
