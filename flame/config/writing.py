"""Writing a `JobConfig` as plain data, or as a recipe that loads back the same."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal, get_origin

import tomli_w

from flame.config.aliases import LENGTH_KEYS, RIVALS
from flame.config.keys import CHAT_TEMPLATE, KEYS, SECTIONS, SPECIAL_TOKENS, sections_of_other_tasks
from flame.config.schema import JobConfig, Stage
from flame.config.stages import STAGES, SWITCHES
from flame.redaction import HIDDEN, redact_values


def to_dict(config: JobConfig) -> dict[str, dict[str, Any]]:
    """Every key by section, in JSON's types."""
    sections: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
    for key in KEYS.values():
        value = key.value_in(config)
        sections[key.section][key.field] = list(value) if key.is_list else copy.deepcopy(value)
    return sections


def by_dotted_key(sections: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The result of `to_dict` as one flat dict."""
    return {f"{name}.{key}": v for name, section in sections.items() for key, v in section.items()}


def to_toml(config: JobConfig, only_changes: bool = False, hidden: Collection[str] = ()) -> str:
    """The job as a recipe, with the defaults too, so that a later release cannot move them.

    Defaults are left out with `only_changes`, and in the `hidden` sections.
    """
    left_out = {"job.config_file"}
    for first, *others in RIVALS:
        left_out |= {first for name in others if KEYS[name].value_in(config) is not None}
    left_out |= set(LENGTH_KEYS if config.stages else ())
    values = {name: key.value_in(config) for name, key in KEYS.items() if name not in left_out}
    values["float8.enable_float8_linear"] = config.uses_float8
    values["model.converters"] = ("float8",) if config.uses_float8 else ()

    sections: dict[str, Any] = {}
    for name, value in values.items():
        key = KEYS[name]
        if value == key.default and (only_changes or value is None or key.section in hidden):
            continue
        sections.setdefault(key.section, {})[key.field] = or_empty(value)
    for key in (KEYS[name] for name in SWITCHES):  # Its section is refused without it.
        if key.section in sections:
            sections[key.section].setdefault(key.field, or_empty(key.value_in(config)))
    if config.stages:
        sections[STAGES] = list(map(_stage_table, config.stages))
    return tomli_w.dumps(sections)


def _stage_table(stage: Stage) -> dict[str, Any]:
    table: dict[str, Any] = {"name": stage.name}
    for name, value in stage.changes.items():
        key = KEYS[name]
        home = table if name in LENGTH_KEYS else table.setdefault(key.section, {})
        home[key.field] = or_empty(value)
    return table


def split_secrets(config: JobConfig) -> tuple[JobConfig, dict[str, Any]]:
    """The config with its secrets redacted, and the true values of the keys that had any."""
    hidden = {}
    for name, key in KEYS.items():
        if (public := _public(name, value := key.value_in(config))) != value:
            hidden[name] = value
            section: Any = config.section(SECTIONS[key.section])
            config = config.with_section(replace(section, **{key.field: public}))
    stages = []
    for stage in config.stages:
        shown = {name: _public(name, value) for name, value in stage.changes.items()}
        secret = [name for name in shown if shown[name] != stage.changes[name]]
        hidden |= {f"{STAGES}.{stage.name}.{name}": stage.changes[name] for name in secret}
        stages.append(replace(stage, changes=shown))
    return replace(config, stages=tuple(stages)), hidden


def _public(name: str, value: Any) -> Any:
    if name == "job.notify_url":
        return value and HIDDEN
    is_ours = value == KEYS[name].default or get_origin(KEYS[name].annotation) is Literal
    # A template sets variables such as eos_token, which are no secrets.
    return value if is_ours or name in (CHAT_TEMPLATE, SPECIAL_TOKENS) else redact_values(value)


def shareable_recipe(config: JobConfig) -> dict[str, dict[str, Any]]:
    """The job by section, without secrets such as a key in a data URL: checkpoints get shared."""
    return to_dict(split_secrets(config)[0])


def public_toml(config: JobConfig) -> str:
    """The job as a recipe that may be shared, with its secrets redacted."""
    return to_toml(split_secrets(config)[0])


def dry_run_toml(config: JobConfig) -> str:
    """The recipe that a dry run prints, which trains. Unused sections are left out."""
    hidden = {"slurm", *sections_of_other_tasks(config.job.task)}
    config = config.with_section(replace(config.job, dry_run=False))
    return to_toml(split_secrets(config)[0], hidden=hidden)


def or_empty(value: Any) -> Any:
    """The value with an empty string for each None, since TOML has no null."""
    if isinstance(value, list | tuple):
        return ["" if entry is None else entry for entry in value]
    return "" if value is None else value
