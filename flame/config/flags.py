"""Picking the job's `--section.key value` flags out of a command line."""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise, takewhile
from typing import Any

from flame.config.aliases import ALIASES, RIVALS
from flame.config.keys import KEYS
from flame.config.settings import KNOWN_NAMES, nearest_key
from flame.config.values import Word, split_optional
from flame.errors import UserError

SOURCE = "command line"
JOB_FLAG = re.compile(r"--([^\s=.]*\.[^\s=]*)(?:=(.*))?", re.DOTALL)
# Neither a negative number nor a phrase that begins with dashes is a flag.
ANY_FLAG = re.compile(r"--[^\s=]*(=.*)?|-[a-zA-Z]", re.DOTALL)


def split_flags(argv: Sequence[str]) -> tuple[list[tuple[str, Any]], list[str]]:
    """The job's (name, value) pairs, and the words that are left for the command."""
    pairs, rest = [], []
    position = 0
    while position < len(argv):
        word = argv[position]
        position += 1
        flag = JOB_FLAG.fullmatch(word)
        if not flag:
            rest.append(word)
            continue
        name, attached = flag.groups()
        alias = ALIASES.get(name)
        key = KEYS.get(alias.target if alias else name)
        values = [attached]
        if attached is None:
            values = list(takewhile(lambda text: not ANY_FLAG.fullmatch(text), argv[position:]))
            takes_several = key.is_list if key else name.count(".") == 1
            values = values if takes_several else values[:1]
            position += len(values)
        if not values:
            is_switch = (alias and alias.meanings) or (
                split_optional(key.annotation)[0] is bool if key else name.count(".") == 1
            )
            if not is_switch and not (key and key.is_list):
                raise UserError(f"{SOURCE}: --{name} needs a value.")
            values = ["true" if is_switch else ""]
        words = [Word(value) for value in values]
        pairs.append((name, words[0] if len(words) == 1 else words))
    return pairs, rest


def job_flags(argv: Sequence[str], without: Collection[str] = ()) -> list[str]:
    """The command line's job flags alone, to hand on to another command.

    Those that set one of the keys `without` are left out, by any spelling or alternative.
    """
    gone = {*without, *(name for names in RIVALS if set(names) & set(without) for name in names)}
    pairs = [
        (name, value)
        for name, value in split_flags(argv)[0]
        if ".".join((ALIASES[name].target if name in ALIASES else name).split(".")[:2]) not in gone
    ]
    several = ([f"--{n}", *v] if isinstance(v, list) else [f"--{n}={v}"] for n, v in pairs)
    return [word for words in several for word in words]


def without_flag(argv: Sequence[str], flag: str) -> list[str]:
    """The command line without a flag that takes one value or none."""
    return [
        word
        for before, word in pairwise(["", *argv])
        if word.partition("=")[0] != flag and (before != flag or ANY_FLAG.fullmatch(word))
    ]


def unexpected_word(word: str, task: str) -> str:
    """The message for a word that neither the job nor the command takes."""
    name = word.lstrip("-\u2013\u2014").partition("=")[0]
    if name.endswith(".toml"):
        cure = f"Did you mean --job.config_file {word}?"
    elif name and (word[0] in "-\u2013\u2014" or name in KNOWN_NAMES):
        key = nearest_key(name, task)
        cure = f"Did you mean --{key}?" if key else "--help lists the flags."
    elif not word.strip():
        cure = "Look for a space after a backslash, or for an empty variable."
    else:
        cure = "Settings are written --section.key value; put a value with spaces in quotes."
    return f"{SOURCE}: unexpected {word!r}. {cure}"
