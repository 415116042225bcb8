"""The flags that several commands share."""

import argparse
import math
import os
from collections.abc import Callable
from inspect import signature
from pathlib import Path
from typing import TypeVar

from flame.config.files import local_path
from flame.errors import UserError

Options = TypeVar("Options")


def model_parser(prog: str, description: str) -> argparse.ArgumentParser:
    """A parser for a command that loads a run's model, with RUN, --step and the trust flag."""
    parser = argparse.ArgumentParser(prog=prog, description=description, allow_abbrev=False)
    parser.add_argument(
        "run", type=local_path, metavar="RUN", help="a run's folder, one step's, or an export"
    )
    add_step(parser)
    add_trust(parser)
    return parser


def add_trust(
    parser: argparse.ArgumentParser, what: str = "code that comes with the model or the tokenizer"
) -> None:
    names = ("--trust_remote_code", "--trust-remote-code")
    parser.add_argument(*names, action="store_true", help=f"run {what}")


def add_step(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--step", type=_step, metavar="N", help="default: the latest")


def within(kind: type, low: float, high: float = math.inf) -> Callable[[str], float]:
    """An argparse type for a finite number between two bounds."""

    def number(text: str) -> float:
        value = kind(text)
        if not (low <= value <= high and math.isfinite(value)):
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    return number


def require_free(output: Path, leftovers: tuple[str, ...] = ()) -> None:
    """Refuse an --output that cannot be made, or holds files but for a killed try's `leftovers`."""
    if output.is_file() or any(path.name not in leftovers for path in output.glob("*")):
        raise UserError(f"{output} already holds files. Remove it, or choose another --output.")
    there = next(folder for folder in (output, *output.parents) if folder.exists())
    if not (there.is_dir() and os.access(there, os.W_OK)):
        raise UserError(f"Cannot make a folder in {there}. Choose another --output.")


def options_from(kind: type[Options], args: argparse.Namespace) -> Options:
    """Build a dataclass from the parsed flags that have the names of its fields."""
    return kind(**{name: getattr(args, name) for name in signature(kind).parameters})


def _step(text: str) -> int | None:
    """An argparse type for a step. -1 gives None, the latest, as in checkpoint.load_step."""
    if not text.removeprefix("-").isdecimal():
        raise argparse.ArgumentTypeError(f"must be a step's number, not {text}")
    return None if int(text) == -1 else int(text)


def add_code_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags by which a converter may run a model's own code."""
    parser.add_argument(
        "--custom_model_path", metavar="PATH", help="as experimental.custom_model_path"
    )
    add_trust(parser)


def import_custom_model(args: argparse.Namespace) -> None:
    from flame.models.libraries import import_custom

    if args.custom_model_path:
        import_custom(args.custom_model_path)
