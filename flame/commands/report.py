"""`flame report`: plot runs side by side."""

import argparse
from pathlib import Path


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="flame report",
        description="Plot runs by tokens, summarise them, and list the settings that differ.",
        allow_abbrev=False,
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a job.dump_folder")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="png, svg or pdf; default: RUN/report.png"
    )
    args = parser.parse_intermixed_args(argv)
    from flame.results.history import read_history
    from flame.results.report import REPORT_FILE, write_picture
    from flame.results.summary import summarise

    histories = [read_history(run.expanduser()) for run in args.runs]
    output = args.output.expanduser() if args.output else histories[0].run / REPORT_FILE
    print(summarise(histories), flush=True)
    write_picture(histories, output)
    print(f"\nThe picture is in {output}.")
    return 0
