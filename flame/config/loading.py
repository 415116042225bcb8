"""Loading a `JobConfig` from a command line. Flags beat the recipe, which beats the defaults.

`flags.py` splits the command line and `recipe.py` reads the files. `settings.py` checks each value,
and `_build` here lays them over each other and makes the sections.
"""

import argparse
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from flame.config import flags, reference, stages
from flame.config.aliases import FLA_ALIASES, LENGTH_KEYS, OFF, find_unavailable, refusal_of_value
from flame.config.files import read_text
from flame.config.keys import (
    CHAT_TEMPLATE,
    CHATML,
    KEYS,
    SECTIONS,
    SPECIAL_TOKENS,
    sections_of_other_tasks,
)
from flame.config.model import BUILTIN_MODEL
from flame.config.recipe import (
    EXTENDS,
    Recipe,
    default_run_folder,
    follow_copied_run,
    leave_parents_folders,
    read_recipe,
)
from flame.config.schema import JobConfig, Stage
from flame.config.settings import Fault, Settings, explain, overlay, read_pairs
from flame.config.stages import STAGES, WrittenStage, idle_keys, judge_flags
from flame.config.values import show
from flame.config.writing import or_empty
from flame.errors import UserError
from flame.plugins import OPTIMIZERS, TASKS, import_plugins

QUICKSTART_RECIPE = Path(__file__).with_name("quickstart.toml")
# What the quickstart has in place of efficient.toml, under flags which that does not suit.
PLAIN = {
    "optimizer.lr": 2e-3,
    "lr_scheduler.warmup_fraction": 0.05,
    "lr_scheduler.decay_ratio": 0.4,
}

Pairs = list[tuple[str, Any]]


def load_config(
    argv: Sequence[str],
    parser: argparse.ArgumentParser | None = None,
    hidden: Collection[str] = ("slurm",),
) -> JobConfig:
    """The job that a command line describes, for a command with no flags of its own."""
    return load_command(argv, parser or argparse.ArgumentParser(prog="flame train"), hidden)[1]


def load_command(
    argv: Sequence[str], parser: argparse.ArgumentParser, hidden: Collection[str] = ("slurm",)
) -> tuple[argparse.Namespace, JobConfig]:
    """Read the job's flags, and leave the others to the command's own `parser`.

    `hidden` are the sections that the command has no use for, which --help leaves out.
    """
    if "--help" in argv or "-h" in argv:
        others = sections_of_other_tasks(_task_named_in(argv))
        print(f"{parser.format_help()}\n{reference.help_text({*hidden, *others})}")
        raise SystemExit(0)
    pairs, rest = flags.split_flags(argv)
    parser.allow_abbrev = False
    arguments, unexpected = parser.parse_known_args(rest)
    if unexpected:
        faults: list[Fault] = []
        read_pairs(_without_stages(pairs), flags.SOURCE, faults)
        task = _task_named_in(argv)
        raise UserError(explain([*faults, flags.unexpected_word(unexpected[0], task)], task))
    return arguments, _build(pairs, flags.SOURCE)


def load_settings(recipe: str | None, overrides: Mapping[str, Any]) -> JobConfig:
    """The job of a recipe with `overrides` on top: JSON values by dotted key, or None to unset."""
    pairs = [*([("job.config_file", recipe)] if recipe else []), *overrides.items()]
    return _build([(name, or_empty(value)) for name, value in pairs], "overrides")


def _task_named_in(argv: Sequence[str]) -> str:
    """Return the job.task in `argv` for help and hints, or the default if it cannot be read."""
    try:
        pairs = flags.split_flags(argv)[0]
        return _build(
            [pair for pair in pairs if pair[0].startswith(("job.", "model."))], ""
        ).job.task
    except UserError:
        return KEYS["job.task"].default


def is_quickstart(config: JobConfig) -> bool:
    """Whether the job trains the quickstart's built-in model."""
    return config.model.config == BUILTIN_MODEL


def _without_stages(pairs: Pairs) -> Pairs:
    return [pair for pair in pairs if not pair[0].startswith(f"{STAGES}.")]


def _build(pairs: Pairs, source: str) -> JobConfig:
    """Lay the given pairs over their recipe. All faults are raised together, in one error."""
    faults: list[Fault] = []
    given = read_pairs(general := _without_stages(pairs), source, faults)
    if EXTENDS in given and given[EXTENDS].value:
        faults.append(f"{source}: {EXTENDS} belongs in a recipe. Give that as job.config_file.")
    base, notices = _base_recipe(given, faults)
    settings = overlay(base.settings, given)
    for_stages = [pair for pair in pairs if pair not in general]
    written = stages.with_flags(base.stages or [], for_stages, source, faults)
    if written:
        notices += _judge_stages(written, settings, faults)
        settings, written[0] = _with_first_stage(settings, written[0])
        notices += judge_flags(given, settings, written, faults)
    notices += _judge_unavailable(settings, faults)
    values = _values(settings)
    recipe = values.get("job.config_file")
    if base.parents:
        notices += leave_parents_folders(Path(recipe or ""), base, values)
    _fill_in(values)
    if recipe and "job.dump_folder" not in given:
        notices += follow_copied_run(Path(recipe), values)

    import_plugins(values.get("job.plugins", ()))
    for name, registry in {"job.task": TASKS, "optimizer.name": OPTIMIZERS}.items():
        values[name] = registry.spelling(values.get(name, KEYS[name].default))

    has_flas_keys = any(setting.spelling in FLA_ALIASES for setting in settings.values())
    is_from_fla = has_flas_keys or Path(recipe or "").name == "fla.toml"
    staged = tuple(Stage(each.name, _values(each.settings), each.place) for each in written)
    idle = tuple(idle_keys(settings, written, given))
    config = JobConfig(stages=staged, notices=tuple(notices), idle=idle, is_from_fla=is_from_fla)
    for section, kind in SECTIONS.items():
        own = {KEYS[name].field: values[name] for name in values if KEYS[name].section == section}
        try:
            config = config.with_section(kind(**own))
        except UserError as error:
            faults.append(str(error))
    if faults:
        raise UserError(explain(faults, values["job.task"]))
    return config


def _base_recipe(given: Settings, faults: list[Fault]) -> tuple[Recipe, list[str]]:
    """Return the recipe that the flags `given` are laid over, and any notice.

    That is job.config_file's, an empty one if only a model is named, or else the quickstart's.
    """
    # An unset shell variable must not start the quickstart in place of the user's job.
    choices = ("job.config_file", "model.config", "model.pretrained")
    chosen = {name: given[name].value for name in choices if name in given}
    if chosen and not any(chosen.values()):
        raise UserError(f"{flags.SOURCE}: --{next(iter(chosen))} is empty. Give it a value.")
    if chosen:
        recipe = chosen.get("job.config_file")
        return read_recipe(Path(recipe), faults) if recipe else Recipe({}), []
    base = read_recipe(QUICKSTART_RECIPE, faults).settings
    if "training.dataset" in given and "validation.dataset" not in given:
        # A model of the user's own text is not to be judged on Python source.
        base = {name: base[name] for name in base if not name.startswith("validation.")}
    notice = "Neither job.config_file nor model.config is given: the quickstart recipe is the base."
    if flag := _unsuited_to_efficient(given):
        base = {name: each for name, each in base.items() if each.source == str(QUICKSTART_RECIPE)}
        base |= read_pairs(PLAIN.items(), str(QUICKSTART_RECIPE), faults)
        notice += f" With {flag}, it does not extend efficient.toml."
    return Recipe(base), [notice]


def _unsuited_to_efficient(given: Settings) -> str | None:
    """The flag, if any, that chooses the optimizer, or anything but pretraining from scratch."""
    values = {name: setting.value for name, setting in given.items()}
    names = ["optimizer.name", "lora.rank"]
    if values.get("job.task") != KEYS["job.task"].default:
        names.append("job.task")
    # A branch that takes its parent's optimizer state goes on with the same recipe.
    if values.get("checkpoint.initial_load_model_weights_only", True):
        names.append("checkpoint.initial_load_path")
    return next((name for name in names if values.get(name)), None)


def _judge_stages(
    written: list[WrittenStage], settings: Settings, faults: list[Fault]
) -> list[str]:
    """Add what is wrong with the stages to `faults`, and return their notices."""
    for setting in (settings[name] for name in LENGTH_KEYS if name in settings):
        faults.append(
            f"{setting.source}: {setting.spelling} cannot stand beside [[stages]], whose lengths "
            "add up to the run's. Set stages.NAME.steps, or end early with training.stop_at_step."
        )
    notices = []
    for stage in written:
        stages.check_stage(stage, faults)
        notices += _judge_unavailable(stage.settings, faults)
    return notices


def _with_first_stage(settings: Settings, first: WrittenStage) -> tuple[Settings, WrittenStage]:
    """Move the first stage's settings into the job's, where commands like `flame verify` look."""
    reset = stages.keys_reset_by([name for name in first.settings if name in settings])
    changes = dict(first.settings)
    length = {name: changes.pop(name) for name in LENGTH_KEYS if name in changes}
    if (own := changes.get(SPECIAL_TOKENS)) and (base := settings.get(SPECIAL_TOKENS)):
        changes[SPECIAL_TOKENS] = replace(own, value=stages.joined(base.value, own.value))
    kept = {name: setting for name, setting in settings.items() if name not in reset}
    return overlay(kept, changes), replace(first, settings=length)


def _values(settings: Settings) -> dict[str, Any]:
    values = {name: setting.value for name, setting in settings.items() if name in KEYS}
    # The text goes into the run's job.toml, so that the run no longer depends on the file.
    template = values.get(CHAT_TEMPLATE)
    if template and template != CHATML and not re.search("{[{%]", template):
        values[CHAT_TEMPLATE] = read_text(Path(template).expanduser(), CHAT_TEMPLATE)
    if template == CHATML:  # Among the special tokens, its name stands for those that it needs.
        values[SPECIAL_TOKENS] = stages.joined(values.get(SPECIAL_TOKENS), [CHATML])
    return values


def _fill_in(values: dict[str, Any]) -> None:
    for name in ("model.config", "model.tokenizer_path"):
        values[name] = values.get(name) or values.get("model.pretrained")
    values["job.dump_folder"] = values.get("job.dump_folder") or default_run_folder(values)


def _judge_unavailable(settings: Settings, faults: list[Fault]) -> list[str]:
    """Add other projects' keys to `faults`, but return notices for those that are harmless."""
    idle: dict[str, list[str]] = {}
    for name, setting in settings.items():
        start = f"{setting.source}: {setting.spelling} is {show(setting.value)}"
        rule = find_unavailable(name)
        if rule is None:
            if refusal := refusal_of_value(name, setting.value):
                faults.append(f"{start}: {refusal}.")
        elif not rule.accepts(setting.value):
            faults.append(f"{start}, but flame has no such key: {rule.cure}.")
        elif rule.harmless != OFF:
            idle.setdefault(rule.cure, []).append(name)
    return [f"No effect: {', '.join(names)} ({cure})." for cure, names in idle.items()]
