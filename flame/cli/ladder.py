"""`flame ladder`: tune a job's rate on small copies of it, and forecast its loss."""

import argparse
import json
import math

from flame.config.files import local_path
from flame.config.loading import load_command
from flame.errors import UserError
from flame.tools.ladder.forecast import make_forecast
from flame.tools.ladder.table import as_number, read_runs

USAGE = """flame ladder [job flags] --flops F [--slurm]
       flame ladder --fit FILE.csv --at PARAMETERS,TOKENS"""
DESCRIPTION = """Train small copies of the job under job.dump_folder, tune the rate, fit a scaling
law and forecast the job's held-out loss. Run it again to go on: what is done is skipped."""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("flame ladder", USAGE, DESCRIPTION, allow_abbrev=False)
    add = parser.add_argument
    add("--flops", type=_flops, metavar="F", help="what all the small runs may take together")
    add("--slurm", action="store_true", help="submit the runs; run it again for the next phase")
    add("--fit", type=local_path, metavar="FILE", help="runs: parameters, tokens, val_loss")
    add("--at", type=_place, metavar="PARAMETERS,TOKENS", help="with --fit: what to forecast")
    if any(word.partition("=")[0] in ("--fit", "--at") for word in argv):
        arguments, others = parser.parse_known_args(argv)
        if others or arguments.flops or arguments.slurm or not (arguments.fit and arguments.at):
            raise UserError("Give --fit FILE.csv with --at PARAMETERS,TOKENS, and no other flag.")
        forecast = make_forecast(read_runs(arguments.fit), *arguments.at)
        fields = forecast.fields() | {"warnings": forecast.doubts()}
        print(*forecast.lines(), *forecast.doubts(), json.dumps(fields), sep="\n")
        return 0
    arguments, config = load_command(argv, parser, hidden=())
    if not arguments.flops:
        raise UserError(
            "Give the ladder's budget as --flops F. A few percent of the job's is usual."
        )
    from flame.tools.ladder.climbing import climb  # --fit needs no torch.

    return climb(config, argv, arguments.flops, arguments.slurm)


def _flops(text: str) -> float:
    if math.isnan(flops := as_number(text)):
        raise argparse.ArgumentTypeError(f"must be a number above 0, such as 1e19, not {text}")
    return flops


def _place(text: str) -> list[float]:
    numbers = list(map(as_number, text.split(",")))
    if len(numbers) != 2 or not all(number >= 1 for number in numbers):
        raise argparse.ArgumentTypeError(f"must be two numbers, such as 7e9,2e12, not {text}")
    return numbers
