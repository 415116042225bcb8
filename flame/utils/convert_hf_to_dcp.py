"""Import a Hugging Face model as a checkpoint to start a run from."""

import sys

from flame.cli.converters import import_main
from flame.log import run_command


def main(argv: list[str]) -> int:
    return import_main(argv, "python -m flame.utils.convert_hf_to_dcp")


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
