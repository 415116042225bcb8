"""The flags that several commands share."""

import argparse
import math
from collections.abc import Callable

from flame.config.paths import local_path


def model_parser(prog: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=prog, description=description, allow_abbrev=False)
    parser.add_argument(
        "run", type=local_path, metavar="RUN", help="a run's folder, one step's, or an export"
    )
    add_step(parser)
    parser.add_argument(
        "--trust_remote_code",
        "--trust-remote-code",
        action="store_true",
        help="run code that comes with the model or the tokenizer",
    )
    return parser


def add_step(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--step", type=_step, metavar="N", help="default: the latest")


def within(kind: type, low: float, high: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not (low <= value <= high and math.isfinite(value)):
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    return number


def _step(text: str) -> int | None:
    """-1 is the latest, as in checkpoint.load_step."""
    if not text.removeprefix("-").isdecimal():
        raise argparse.ArgumentTypeError(f"must be a step's number, not {text}")
    return None if int(text) == -1 else int(text)
