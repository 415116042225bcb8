"""Reading the settings of one TOML file or command line, and laying them over others.

Faults are added to a list and not raised, so that one message can name them all.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from difflib import SequenceMatcher, get_close_matches
from functools import partial
from typing import Any

from flame.config.aliases import (
    ALIASES,
    RIVALS,
    UNAVAILABLE,
    UNAVAILABLE_TABLES,
    VALUE_ALIASES,
    find_unavailable,
    refusal_of_value,
)
from flame.config.keys import KEYS, SECTIONS, Key, keys_of_task
from flame.config.option import Rules
from flame.config.values import BadValue, Word, convert, show

SWITCH = Key("", "", bool, False, Rules(""))
CONVERTERS, FLOAT8 = "model.converters", "float8.enable_float8_linear"
# A file with more is no recipe, and each hint takes a search.
MOST_FAULTS = 50
KNOWN_NAMES = [*KEYS, *ALIASES, *UNAVAILABLE]
KNOWN_SECTIONS = list(
    dict.fromkeys(name.partition(".")[0] for name in [*KNOWN_NAMES, *UNAVAILABLE_TABLES])
)
# How alike, from 0 to 1, a known name must be to an unknown one to be suggested.
NEAR = 0.65
# Usual names that are spelt too unlike their keys to be near them.
SYNONYMS = {
    "optimizer.learning_rate": "optimizer.lr",
    "distill.alpha": "distill.weight",
    "distill.kd_ratio": "distill.weight",
}
# What a key gains in likeness by being in the section that the user wrote.
OWN_SECTION = 0.15
SEE_HELP = "`flame train --help` lists the keys."

# What is wrong with a setting. A message with a hint is a function of the job's task, which is
# known only once all settings have been read.
Fault = str | Callable[[str], str]


@dataclass(frozen=True)
class Setting:
    """A key's checked value, with how the user spelt the key and where."""

    value: Any
    spelling: str
    source: str


# By each key's name in the schema.
Settings = dict[str, Setting]


def read_pairs(pairs: Iterable[tuple[str, Any]], source: str, faults: list[Fault]) -> Settings:
    """Check (name, value) pairs from one `source`, and file them under the schema's names."""
    by_spelling: dict[str, tuple[str, Any]] = {}
    for spelling, written in pairs:
        if len(faults) >= MOST_FAULTS:
            break
        try:
            resolved = _resolve(spelling, written)
        except BadValue as error:
            faults.append(f"{source}: {spelling} {error}.")
            continue
        if resolved is None:
            faults.append(partial(_unknown_key, source, spelling))
            continue
        # A repeated flag replaces the earlier one, so that a script can end in "$@".
        by_spelling.pop(spelling, None)
        by_spelling[spelling] = resolved

    settings: Settings = {}
    for spelling, (name, value) in by_spelling.items():
        setting, earlier = Setting(value, spelling, source), settings.get(name)
        if earlier and name in KEYS and KEYS[name].is_table:
            setting = replace(setting, value=merge_tables(earlier.value, value))
        elif earlier and earlier.value != value:
            faults.append(_disagreement(earlier, setting))
        settings[name] = setting
    _join_float8_switches(settings, faults)
    for rivals in RIVALS:
        given = [settings[name] for name in rivals if _is_set(settings, name)]
        if len(given) > 1:
            faults.append(_disagreement(*given[:2]))
    return settings


def overlay(below: Settings, above: Settings) -> Settings:
    """Merge two sets of settings. Those `above` win, and tables are merged field by field."""
    merged = dict(below)
    for rivals in RIVALS:
        if any(_is_set(above, name) for name in rivals):
            merged = {name: setting for name, setting in merged.items() if name not in rivals}
    for name, setting in above.items():
        if name in merged and name in KEYS and KEYS[name].is_table:
            setting = replace(setting, value=merge_tables(merged[name].value, setting.value))
        merged[name] = setting
    return merged


def merge_tables(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Merge nested dicts. Values `above` win."""
    merged = dict(below)
    for name, value in above.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(name), dict)
        merged[name] = merge_tables(merged[name], value) if both_tables else value
    return merged


def _is_set(settings: Settings, name: str) -> bool:
    return name in settings and settings[name].value is not None


def pairs_of(
    document: dict[str, Any], path: object, faults: list[Fault]
) -> Iterator[tuple[str, Any]]:
    """The (dotted name, value) pairs of a parsed TOML file."""
    for section, table in document.items():
        if len(faults) >= MOST_FAULTS:
            return
        if isinstance(table, dict) and section in KNOWN_SECTIONS:
            yield from _flatten(section, table)
        elif isinstance(table, dict):
            faults.append(partial(_unknown_section, path, section))
        elif section in SECTIONS:
            faults.append(f"{path}: {section} must be a section. Begin it with [{section}].")
        else:
            faults.append(partial(_outside_any_section, path, section))


def _flatten(prefix: str, table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for field, value in table.items():
        name = f"{prefix}.{field}"
        if isinstance(value, dict) and name not in KNOWN_NAMES:
            yield from _flatten(name, value)
        else:
            yield name, value


def _resolve(spelling: str, value: Any) -> tuple[str, Any] | None:
    """The key's name in the schema, and its value. None for an unknown key."""
    name = spelling
    if alias := ALIASES.get(spelling):
        name = alias.target
        if alias.meanings:
            return name, alias.meanings[not convert(SWITCH, value)]
    if name in VALUE_ALIASES:
        value = _respelt(value, *VALUE_ALIASES[name])
    # What is unavailable is judged after the merge, since a flag may still switch it off.
    if name in KEYS:
        refused = refusal_of_value(name, value)
        return name, value if refused else convert(KEYS[name], value)
    if find_unavailable(name):
        return name, value
    parts = name.split(".")
    table = KEYS.get(".".join(parts[:2]))
    if table and table.is_table and all(parts):
        for part in reversed(parts[2:]):
            value = {part: value}
        return table.name, convert(table, value)
    return None


def _respelt(value: Any, theirs: str, ours: str) -> Any:
    if isinstance(value, list):
        return [_respelt(entry, theirs, ours) for entry in value]
    return Word(ours) if str(value) == theirs else value


def _join_float8_switches(settings: Settings, faults: list[Fault]) -> None:
    """Make model.converters and float8.enable_float8_linear agree, or add a fault.

    Setting either one in a later source then overrides both in an earlier one.
    """
    converters, switch = settings.get(CONVERTERS), settings.get(FLOAT8)
    if converters and switch:
        if ("float8" in converters.value) != switch.value:
            faults.append(_disagreement(converters, switch))
    elif converters:
        settings[FLOAT8] = replace(converters, value="float8" in converters.value)
    elif switch:
        settings[CONVERTERS] = replace(switch, value=("float8",) if switch.value else ())


def _disagreement(first: Setting, second: Setting) -> str:
    return (
        f"{first.source}: {first.spelling} and {second.spelling} set the same thing, and "
        f"disagree: {show(first.value)} against {show(second.value)}. Keep one of them."
    )


def explain(faults: list[Fault], task: str) -> str:
    """One message that names all the faults, with hints that suit this job.task."""
    return "\n".join(f if isinstance(f, str) else f(task) for f in faults[:MOST_FAULTS])


def nearest_key(name: str, task: str) -> str | None:
    """The key of this task that `name` may have been meant as, or None if none is near.

    The written section is preferred, but a right key in the wrong section beats a loose likeness.
    """
    section, _, field = name[:100].lower().replace("-", "_").rpartition(".")
    usable = keys_of_task(task)
    meanings = {key: key for key in usable}
    meanings |= {word: key for word, key in SYNONYMS.items() if key in usable}
    meanings |= {
        spelling: spelling if alias.meanings else alias.target
        for spelling, alias in ALIASES.items()
        if alias.target in usable
    }

    def likeness(known: str) -> tuple[float, ...]:
        home, _, own = known.rpartition(".")
        spelling = SequenceMatcher(a=own, b=field).ratio()
        gain = OWN_SECTION * (home == section and spelling >= NEAR)
        return spelling + gain, known not in SYNONYMS, SequenceMatcher(a=home, b=section).ratio()

    best = max(meanings, key=likeness)
    return meanings[best] if likeness(best)[0] >= NEAR else None


def _unknown_key(source: str, name: str, task: str) -> str:
    start = f"{source}: unknown key {name}."
    for meant in get_close_matches(name[:100].lower(), KNOWN_NAMES, n=1, cutoff=0.9):
        if meant in UNAVAILABLE:
            return f"{start} As for {meant}: {UNAVAILABLE[meant].cure}."
    key = nearest_key(name, task)
    return f"{start} Did you mean {key}?" if key else f"{start} {SEE_HELP}"


def _unknown_section(path: object, section: str, task: str) -> str:
    usable = {KEYS[name].section for name in keys_of_task(task)}
    near = get_close_matches(section[:100].lower(), usable, n=1, cutoff=NEAR)
    hint = f"Did you mean [{near[0]}]?" if near else SEE_HELP
    return f"{path}: unknown section [{section}]. {hint}"


def _outside_any_section(path: object, name: str, task: str) -> str:
    home, _, field = (nearest_key(name, task) or "").partition(".")
    hint = f"Did you mean {field} in [{home}]?" if field else SEE_HELP
    return f"{path}: {name} stands outside any section. {hint}"
