"""The `flame` command."""

import difflib
import importlib
import sys

from flame import __version__
from flame.errors import UserError
from flame.launch.checkouts import use_checkouts
from flame.log import run_command

# Each is a module of flame.cli, imported only when it is run.
COMMANDS = {
    "init": "Copy a shipped recipe and its model config, or the examples.",
    "train": "Check the config, launch the ranks, train and export.",
    "submit": "Render a SLURM script and submit it.",
    "sweep": "Train combinations of settings over seeds, and rank them.",
    "ladder": "Tune a job's rate on small copies of it, and forecast its loss.",
    "export": "Write a run's checkpoint as a Hugging Face model.",
    "upcycle": "Turn a dense model into a mixture of experts.",
    "data": "Show a run's rows, count its data, or write pre-tokenised shards.",
    "tokenizer": "Train a byte-level BPE on a job's data.",
    "verify": "Prove a job's layout against one process.",
    "bench": "Measure tokens/s and memory across settings, beside baselines.",
    "status": "Say whether runs are alive, and how far they have come.",
    "report": "Plot and summarise runs.",
    "validate": "Score a run or any model on held-out data.",
    "generate": "Continue a prompt with a run's model.",
    "eval": "Evaluate a run's model with lm-eval.",
    "plan": "List the layouts that fit a number of GPUs.",
}


def usage() -> str:
    from flame.tools.tables import table_lines  # Other commands need not wait for rich.

    lines = [f"  {line}" for line in table_lines(COMMANDS.items())]
    return "\n".join(["usage: flame COMMAND [--help], or flame --version", "", "commands:", *lines])


def dispatch(argv: list[str]) -> int:
    if not argv:
        raise UserError(f"Name a command.\n{usage()}")
    name = argv[0]
    if name in ("-h", "--help"):
        print(usage())
        return 0
    if name == "--version":
        print(f"flame {__version__}")
        return 0
    if name not in COMMANDS:
        nearest = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        raise UserError(f"{name!r} is not a command.{hint}\n{usage()}")
    use_checkouts()
    return importlib.import_module(f"flame.cli.{name}").main(argv[1:])


def main() -> int:
    return run_command(dispatch, sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
