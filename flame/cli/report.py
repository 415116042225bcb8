"""`flame report`: plot runs side by side, or give a sweep's results."""

import argparse

from flame.config.files import local_path
from flame.run_folder import METRICS_FILE, REPORT_FILE, move_foreign_aside
from flame.tools.sweep.folder import runs_in


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="flame report",
        description="Plot runs by tokens, summarise them, and list the settings that differ. "
        "For a sweep's folder, rank its settings and write sweep.csv and sweep.png.",
        allow_abbrev=False,
    )
    parser.add_argument("runs", nargs="+", type=local_path, metavar="RUN", help="a job.dump_folder")
    parser.add_argument(
        "--output",
        type=local_path,
        metavar="FILE",
        help="png, svg or pdf; default: replace the first run's report.png",
    )
    args = parser.parse_intermixed_args(argv)
    first = args.runs[0]
    if len(args.runs) == 1 and (swept := runs_in(first)):
        from flame.tools.sweep.results import report

        # A job may have been trained alone, and then swept in the same folder.
        is_also_a_run = (first / METRICS_FILE).is_file()
        for text in report(swept, first, None if is_also_a_run else args.output):
            print(text, flush=True)
        if not is_also_a_run:
            return 0
        print()
    from flame.tools.results.report import summarise, write_picture
    from flame.tools.results.run_log import read_run_log

    logs = [read_run_log(run) for run in args.runs]
    output = args.output or logs[0].run / REPORT_FILE
    print(summarise(logs), flush=True)
    if args.output is None:
        move_foreign_aside(output.parent, [REPORT_FILE])
    write_picture(logs, output)
    print(f"\nThe picture is in {output}.")
    return 0
