"""What to say about a name that is not known."""

import difflib
from collections.abc import Iterable

from flame.config.aliases import ALIASES
from flame.config.keys import KEYS, SECTIONS
from flame.config.unavailable import UNAVAILABLE, UNAVAILABLE_TABLES

KNOWN_NAMES = [*KEYS, *ALIASES, *UNAVAILABLE]
KNOWN_SECTIONS = list(
    dict.fromkeys(name.partition(".")[0] for name in [*KNOWN_NAMES, *UNAVAILABLE_TABLES])
)


def nearest(name: str, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(name[:100].lower(), list(choices), n=1, cutoff=0)[0]


def nearest_key(name: str) -> str:
    section, _, field = name.lower().replace("-", "_").rpartition(".")
    # A right key in the wrong section is likelier than a misspelling of a neighbour.
    moved = [known for known in KEYS if known.partition(".")[2] == field]
    found = nearest(f"{section}.{field}", moved or [*KEYS, *ALIASES])
    alias = ALIASES.get(found)
    return alias.target if alias and not alias.meanings else found


def unknown_section(section: str) -> str:
    return f"unknown section [{section}]. Did you mean [{nearest(section, SECTIONS)}]?"


def unknown_key(name: str) -> str:
    for meant in difflib.get_close_matches(name[:100].lower(), KNOWN_NAMES, n=1, cutoff=0.9):
        if meant in UNAVAILABLE:
            return f"unknown key {name}. As for {meant}: {UNAVAILABLE[meant].cure}."
    return f"unknown key {name}. Did you mean {nearest_key(name)}?"
