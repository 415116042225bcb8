"""A JobConfig as plain data, and as a recipe that loads back the same."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal, get_origin

import tomli_w

from flame.config.aliases import RIVALS
from flame.config.keys import KEYS, SECTIONS
from flame.config.schema import JobConfig
from flame.config.task_keys import sections_of_other_tasks
from flame.redaction import redact_values


def to_dict(config: JobConfig) -> dict[str, dict[str, Any]]:
    """Every key by section, in JSON's types."""
    sections: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
    for key in KEYS.values():
        value = key.value_in(config)
        sections[key.section][key.field] = list(value) if key.is_list else copy.deepcopy(value)
    return sections


def to_toml(config: JobConfig, only_changes: bool = False, hidden: Collection[str] = ()) -> str:
    """Defaults are written too unless `only_changes`, so that a later release cannot move them.

    Of the `hidden` sections, only changes are.
    """
    left_out = {"job.config_file"}
    left_out |= {first for first, second in RIVALS if KEYS[second].value_in(config) is not None}
    values = {name: key.value_in(config) for name, key in KEYS.items() if name not in left_out}
    values["float8.enable_float8_linear"] = config.uses_float8
    values["model.converters"] = ("float8",) if config.uses_float8 else ()

    sections: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        key = KEYS[name]
        if value == key.default and (only_changes or value is None or key.section in hidden):
            continue
        written = [_or_empty(entry) for entry in value] if key.is_list else _or_empty(value)
        sections.setdefault(key.section, {})[key.field] = written
    return tomli_w.dumps(sections)


def split_secrets(config: JobConfig) -> tuple[JobConfig, dict[str, Any]]:
    """The config with its secrets redacted, and the true values of the keys that had any."""
    hidden = {}
    for name, key in KEYS.items():
        value = key.value_in(config)
        is_ours = value == key.default or get_origin(key.annotation) is Literal
        if not is_ours and (public := redact_values(value)) != value:
            hidden[name] = value
            section: Any = config.section(SECTIONS[key.section])
            config = config.with_section(replace(section, **{key.field: public}))
    return config, hidden


def public_toml(config: JobConfig) -> str:
    """Values are redacted before they are written, so that the recipe stays valid TOML."""
    return to_toml(split_secrets(config)[0])


def dry_run_toml(config: JobConfig) -> str:
    hidden = {"slurm", *sections_of_other_tasks(config.job.task)}
    return to_toml(split_secrets(config)[0], hidden=hidden)


def _or_empty(value: Any) -> Any:
    """TOML has no null; the loader reads an empty string as unset."""
    return "" if value is None else value
