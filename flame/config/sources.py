"""Reading one source of settings, a TOML file or the flags, into checked values."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flame.config import names, unavailable
from flame.config.aliases import ALIASES, RIVALS
from flame.config.files import read_toml
from flame.config.keys import KEYS, Key
from flame.config.option import Rules
from flame.config.values import BadValue, convert, show
from flame.errors import UserError

SWITCH = Key("", "", bool, False, Rules(""))
CONVERTERS, FLOAT8 = "model.converters", "float8.enable_float8_linear"


@dataclass(frozen=True)
class Setting:
    value: Any
    spelling: str
    source: str


# By each key's name in the schema.
Settings = dict[str, Setting]


def read_file(path: Path) -> Settings:
    settings = read_pairs(_flatten(read_toml(path, "job.config_file"), path), str(path))
    included = settings.pop("job.config_file", None)
    if included and included.value and Path(included.value).name != path.name:
        raise UserError(f"{path}: a recipe cannot include another. Remove job.config_file from it.")
    return settings


def read_pairs(pairs: Iterable[tuple[str, Any]], source: str) -> Settings:
    by_spelling: dict[str, tuple[str, Any]] = {}
    for spelling, written in pairs:
        try:
            name, value = _resolve(spelling, written, source)
        except BadValue as error:
            raise UserError(f"{source}: {spelling} {error}.") from None
        # A repeated flag replaces the earlier one, so that a script can end in "$@".
        by_spelling.pop(spelling, None)
        by_spelling[spelling] = name, value

    settings: Settings = {}
    for spelling, (name, value) in by_spelling.items():
        setting, earlier = Setting(value, spelling, source), settings.get(name)
        if earlier and name in KEYS and KEYS[name].is_table:
            setting = replace(setting, value=merge_tables(earlier.value, value))
        elif earlier and earlier.value != value:
            raise _disagreement(earlier, setting)
        settings[name] = setting
    _join_float8_switches(settings)
    for pair in RIVALS:
        given = [settings[name] for name in pair if _is_set(settings, name)]
        if len(given) > 1:
            raise _disagreement(*given)
    return settings


def overlay(below: Settings, above: Settings) -> Settings:
    merged = dict(below)
    for pair in RIVALS:
        if any(_is_set(above, name) for name in pair):
            merged = {name: setting for name, setting in merged.items() if name not in pair}
    for name, setting in above.items():
        if name in merged and name in KEYS and KEYS[name].is_table:
            setting = replace(setting, value=merge_tables(merged[name].value, setting.value))
        merged[name] = setting
    return merged


def merge_tables(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for name, value in above.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(name), dict)
        merged[name] = merge_tables(merged[name], value) if both_tables else value
    return merged


def _is_set(settings: Settings, name: str) -> bool:
    return name in settings and settings[name].value is not None


def _flatten(document: dict[str, Any], path: Path) -> Iterator[tuple[str, Any]]:
    for section, table in document.items():
        if isinstance(table, dict):
            if section not in names.KNOWN_SECTIONS:
                raise UserError(f"{path}: {names.unknown_section(section)}")
            yield from ((f"{section}.{field}", value) for field, value in table.items())
        elif section in names.KNOWN_SECTIONS:
            raise UserError(f"{path}: {section} must be a section. Begin it with [{section}].")
        else:
            home, _, field = names.nearest_key(section).partition(".")
            raise UserError(
                f"{path}: {section} stands outside any section. Did you mean {field} in [{home}]?"
            )


def _resolve(spelling: str, value: Any, source: str) -> tuple[str, Any]:
    name = spelling
    if alias := ALIASES.get(spelling):
        name = alias.target
        if alias.meanings:
            return name, alias.meanings[not convert(SWITCH, value)]
    # What is unavailable is judged after the merge, since a flag may still switch it off.
    if name in KEYS:
        refused = unavailable.refusal_of_value(name, value)
        return name, value if refused else convert(KEYS[name], value)
    if unavailable.feature_of(name):
        return name, value
    parts = name.split(".")
    table = KEYS.get(".".join(parts[:2]))
    if table and table.is_table and all(parts):
        for part in reversed(parts[2:]):
            value = {part: value}
        return table.name, convert(table, value)
    raise UserError(f"{source}: {names.unknown_key(name)}")


def _join_float8_switches(settings: Settings) -> None:
    """Make the two switches agree, so that either one in a later source beats both."""
    converters, switch = settings.get(CONVERTERS), settings.get(FLOAT8)
    if converters and switch:
        if ("float8" in converters.value) != switch.value:
            raise _disagreement(converters, switch)
    elif converters:
        settings[FLOAT8] = replace(converters, value="float8" in converters.value)
    elif switch:
        settings[CONVERTERS] = replace(switch, value=("float8",) if switch.value else ())


def _disagreement(first: Setting, second: Setting) -> UserError:
    return UserError(
        f"{first.source}: {first.spelling} and {second.spelling} set the same thing, and "
        f"disagree: {show(first.value)} against {show(second.value)}. Keep one of them."
    )
