"""Paths on this machine, as keys and command-line arguments give them."""

import os
from argparse import ArgumentTypeError
from pathlib import Path


def expand_local(text: str) -> str:
    """The shell expands no ~ in a TOML file, nor after --flag=."""
    if "://" in text:
        raise ArgumentTypeError(
            f"takes no URL, but is {text}. Give a local path, and copy the files or mount the store"
        )
    return os.path.expanduser(text)


def local_path(text: str) -> Path:
    """An argparse type."""
    return Path(expand_local(text))
