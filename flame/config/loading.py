"""From a command line to a JobConfig. Flags beat the file, and the file beats the defaults."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flame.config import flags, reference, sources, unavailable
from flame.config.keys import KEYS, SECTIONS
from flame.config.schema import BUILTIN_MODEL, JobConfig
from flame.config.sources import Settings
from flame.config.values import show
from flame.errors import UserError

QUICKSTART_RECIPE = Path(__file__).with_name("quickstart.toml")
# The shell expands no ~ in a TOML file, nor after --flag=.
PATH_KEYS = (
    "job.dump_folder",
    "model.config",
    "model.pretrained",
    "model.tokenizer_path",
    "vision.encoder",
    "vision.processor",
    "video.cache_folder",
    "video.prompts_file",
    "checkpoint.folder",
    "checkpoint.initial_load_path",
)


def load_config(argv: Sequence[str], parser: argparse.ArgumentParser | None = None) -> JobConfig:
    return load_command(argv, parser or argparse.ArgumentParser(prog="flame train"))[1]


def load_command(
    argv: Sequence[str], parser: argparse.ArgumentParser
) -> tuple[argparse.Namespace, JobConfig]:
    """Read the job's flags, and leave the others to the command's own `parser`."""
    if "--help" in argv or "-h" in argv:
        print(f"{parser.format_help()}\n{reference.help_text()}")
        raise SystemExit(0)
    pairs, rest = flags.split_flags(argv)
    given = sources.read_pairs(pairs, flags.SOURCE)
    parser.allow_abbrev = False
    arguments, unexpected = parser.parse_known_args(rest)
    if unexpected:
        raise flags.unexpected_word(unexpected[0])
    return arguments, _build(given)


def is_quickstart(config: JobConfig) -> bool:
    return config.model.config == BUILTIN_MODEL


def _build(given: Settings) -> JobConfig:
    # An unset shell variable must not start the quickstart in place of the user's job.
    choices = ("job.config_file", "model.config", "model.pretrained")
    chosen = {name: given[name].value for name in choices if name in given}
    if chosen and not any(chosen.values()):
        raise UserError(f"{flags.SOURCE}: --{next(iter(chosen))} is empty. Give it a value.")
    base: Settings = {}
    notices = []
    if recipe := chosen.get("job.config_file"):
        base = sources.read_file(Path(os.path.expanduser(recipe)))
    elif not chosen:
        base = sources.read_file(QUICKSTART_RECIPE)
        if "training.dataset" in given and "validation.dataset" not in given:
            # A model of the user's own text is not to be judged on Python source.
            base = {name: base[name] for name in base if not name.startswith("validation.")}
        notices.append(
            "Neither job.config_file nor model.config is given: the quickstart recipe is the base."
        )
    settings = sources.overlay(base, given)
    _refuse_unavailable(settings)
    notices += _unused_notices(settings)

    values = {name: setting.value for name, setting in settings.items() if name in KEYS}
    _fill_in(values)
    sections: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
    for name, value in values.items():
        sections[KEYS[name].section][KEYS[name].field] = value
    built = {section: kind(**sections[section]) for section, kind in SECTIONS.items()}
    return JobConfig(**built, notices=tuple(notices))


def _fill_in(values: dict[str, Any]) -> None:
    for name in PATH_KEYS:
        if values.get(name):
            values[name] = os.path.expanduser(values[name])
    for name in ("model.config", "model.tokenizer_path"):
        values[name] = values.get(name) or values.get("model.pretrained")
    if not values.get("job.dump_folder"):
        path = Path(os.path.abspath(values.get("job.config_file") or values["model.config"]))
        if path.name == "config.json":
            path = path.parent
        # A folder or hub id such as Qwen2.5-0.5B has dots, but no extension.
        name = path.stem if path.suffix.lower() in (".toml", ".json") else path.name
        values["job.dump_folder"] = f"exp/{name}"


def _refuse_unavailable(settings: Settings) -> None:
    problems = []
    for name, setting in settings.items():
        start = f"{setting.source}: {setting.spelling}"
        feature = unavailable.feature_of(name)
        if feature and name == feature.switch and unavailable.is_on(setting.value):
            problems.append(
                f"{start} is switched on, but {feature.refusal}. "
                f"Remove it, or pass --{name} {feature.off}."
            )
        elif refusal := unavailable.refusal_of_value(name, setting.value):
            problems.append(f"{start} is {show(setting.value)}: {refusal}.")
    if problems:
        raise UserError("\n".join(problems))


def _unused_notices(settings: Settings) -> list[str]:
    unused: dict[str, list[str]] = {}
    for name in settings:
        feature = unavailable.feature_of(name)
        if feature and name != feature.switch:
            unused.setdefault(feature.switch, []).append(name)
    return [
        f"No effect while {switch} is off: {', '.join(keys)}." for switch, keys in unused.items()
    ]
