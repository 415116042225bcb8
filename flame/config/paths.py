"""Paths on this machine, as keys and command-line arguments give them."""

import os
import re
from argparse import ArgumentTypeError
from pathlib import Path


def expand_local(text: str) -> str:
    """The shell expands no ~ in a TOML file, nor after --flag=."""
    if "://" in text:
        raise ArgumentTypeError(
            f"takes no URL, but is {text}. Give a local path, and copy the files or mount the store"
        )
    return os.path.expanduser(text)


def expand_location(text: str) -> str:
    """A path, or the URL of a folder on a store. The URL is logged and saved as it is."""
    if "://" not in text:
        return expand_local(text)
    if re.search(r"\?|://[^/]*:.*@", text):
        raise ArgumentTypeError(
            "takes no password or query in its URL. Give the store's credentials and settings in "
            "the environment, or in fsspec's config"
        )
    if re.search(r"[*\[]|://$", text):
        raise ArgumentTypeError(f"must name one folder, without * or [, but is {text}")
    return text


def local_path(text: str) -> Path:
    """An argparse type."""
    return Path(expand_local(text))
