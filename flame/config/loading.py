"""From a command line to a JobConfig. Flags beat the file, and the file beats the defaults."""

import argparse
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from flame.config import flags, reference, sources, unavailable
from flame.config.aliases import FLA_ALIASES
from flame.config.copied_run import follow_copied_run
from flame.config.keys import KEYS, SECTIONS
from flame.config.schema import BUILTIN_MODEL, JobConfig
from flame.config.sources import Settings
from flame.config.task_keys import sections_of_other_tasks
from flame.config.values import show
from flame.errors import UserError
from flame.plugins import OPTIMIZERS, TASKS, import_plugins

QUICKSTART_RECIPE = Path(__file__).with_name("quickstart.toml")


def load_config(
    argv: Sequence[str],
    parser: argparse.ArgumentParser | None = None,
    hidden: Collection[str] = ("slurm",),
) -> JobConfig:
    return load_command(argv, parser or argparse.ArgumentParser(prog="flame train"), hidden)[1]


def load_command(
    argv: Sequence[str], parser: argparse.ArgumentParser, hidden: Collection[str] = ("slurm",)
) -> tuple[argparse.Namespace, JobConfig]:
    """Read the job's flags, and leave the others to the command's own `parser`.

    `hidden` are the sections that the command has no use for, which --help leaves out.
    """
    if "--help" in argv or "-h" in argv:
        others = sections_of_other_tasks(_task_for_help(argv))
        print(f"{parser.format_help()}\n{reference.help_text({*hidden, *others})}")
        raise SystemExit(0)
    pairs, rest = flags.split_flags(argv)
    faults: list[str] = []
    given = sources.read_pairs(pairs, flags.SOURCE, faults)
    parser.allow_abbrev = False
    arguments, unexpected = parser.parse_known_args(rest)
    if unexpected:
        raise UserError("\n".join([*faults, flags.unexpected_word(unexpected[0])]))
    return arguments, _build(given, faults)


def load_settings(recipe: str | None, overrides: Mapping[str, Any]) -> JobConfig:
    """`overrides` are by dotted key, with values as a recipe would have them."""
    faults: list[str] = []
    pairs = [*([("job.config_file", recipe)] if recipe else []), *overrides.items()]
    return _build(sources.read_pairs(pairs, "overrides", faults), faults)


def _task_for_help(argv: Sequence[str]) -> str:
    try:
        return _build(sources.read_pairs(flags.split_flags(argv)[0], "", []), []).job.task
    except UserError:
        return KEYS["job.task"].default


def is_quickstart(config: JobConfig) -> bool:
    return config.model.config == BUILTIN_MODEL


def _build(given: Settings, faults: list[str]) -> JobConfig:
    # An unset shell variable must not start the quickstart in place of the user's job.
    choices = ("job.config_file", "model.config", "model.pretrained")
    chosen = {name: given[name].value for name in choices if name in given}
    if chosen and not any(chosen.values()):
        raise UserError(f"{flags.SOURCE}: --{next(iter(chosen))} is empty. Give it a value.")
    base: Settings = {}
    notices = []
    if recipe := chosen.get("job.config_file"):
        base = sources.read_file(Path(recipe), faults)
    elif not chosen:
        base = sources.read_file(QUICKSTART_RECIPE, faults)
        if "training.dataset" in given and "validation.dataset" not in given:
            # A model of the user's own text is not to be judged on Python source.
            base = {name: base[name] for name in base if not name.startswith("validation.")}
        notices.append(
            "Neither job.config_file nor model.config is given: the quickstart recipe is the base."
        )
    settings = sources.overlay(base, given)
    notices += _judge_unavailable(settings, faults)
    values = {name: setting.value for name, setting in settings.items() if name in KEYS}
    _fill_in(values)
    if recipe and "job.dump_folder" not in given:
        notices += follow_copied_run(Path(recipe), values)

    if recipe and "model.config" not in given:
        _find_beside(Path(recipe), values)
    import_plugins(values.get("job.plugins", ()))
    for name, registry in {"job.task": TASKS, "optimizer.name": OPTIMIZERS}.items():
        values[name] = registry.spelling(values.get(name, KEYS[name].default))

    has_flas_keys = any(setting.spelling in FLA_ALIASES for setting in settings.values())
    is_from_fla = has_flas_keys or Path(recipe or "").name == "fla.toml"
    config = JobConfig(notices=tuple(notices), is_from_fla=is_from_fla)
    for section, kind in SECTIONS.items():
        own = {KEYS[name].field: values[name] for name in values if KEYS[name].section == section}
        try:
            config = config.with_section(kind(**own))
        except UserError as error:
            faults.append(str(error))
    if faults:
        raise UserError("\n".join(faults[: sources.MOST_FAULTS]))
    return config


def _find_beside(recipe: Path, values: dict[str, Any]) -> None:
    """A recipe that was copied with its model's JSON then works from any directory."""
    model = values["model.config"] or ""
    if model.endswith(".json") and not os.path.exists(model) and (recipe.parent / model).is_file():
        values["model.config"] = str(recipe.parent / model)


def _fill_in(values: dict[str, Any]) -> None:
    for name in ("model.config", "model.tokenizer_path"):
        values[name] = values.get(name) or values.get("model.pretrained")
    if not values.get("job.dump_folder"):
        path = Path(os.path.abspath(values.get("job.config_file") or values["model.config"] or ""))
        if path.name == "config.json":
            path = path.parent
        # A folder or hub id such as Qwen2.5-0.5B has dots, but no extension.
        name = path.stem if path.suffix.lower() in (".toml", ".json") else path.name
        values["job.dump_folder"] = f"exp/{name}"


def _judge_unavailable(settings: Settings, faults: list[str]) -> list[str]:
    """Returns the notices for what is harmless, and adds the rest to `faults`."""
    idle: dict[str, list[str]] = {}
    for name, setting in settings.items():
        start = f"{setting.source}: {setting.spelling} is {show(setting.value)}"
        rule = unavailable.find_unavailable(name)
        if rule is None:
            if refusal := unavailable.refusal_of_value(name, setting.value):
                faults.append(f"{start}: {refusal}.")
        elif not rule.accepts(setting.value):
            faults.append(f"{start}, but flame has no such key: {rule.cure}.")
        elif rule.harmless != unavailable.OFF:
            idle.setdefault(rule.cure, []).append(name)
    return [f"No effect: {', '.join(names)} ({cure})." for cure, names in idle.items()]
