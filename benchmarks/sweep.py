"""What a tiny run costs alone, and as one more run of a sweep.

python benchmarks/sweep.py [--runs 4]
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np

# So small that its steps take next to no time.
JOB = """--model.config=builtin --model.tokenizer_path=bytes --model.overrides.num_hidden_layers=1
--training.dataset=mock --training.seq_len=16 --training.batch_size=1 --training.steps=2
--validation.dataset=mock --validation.tokens=16""".split()  # noqa: SIM905


def seconds(*words: str) -> np.ndarray:
    """Run a command of flame's. Returns its time on the clock, and that of all its processes."""

    def now() -> np.ndarray:
        return np.array([time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])])

    with tempfile.TemporaryDirectory() as folder:
        began = now()
        command = [sys.executable, "-m", "flame", *words, *JOB, f"--job.dump_folder={folder}"]
        subprocess.run(command, check=True, capture_output=True)
        return now() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=4, help="that the second sweep has more")
    more = parser.parse_args().runs
    alone, first = seconds("train"), seconds("sweep")
    further = (seconds("sweep", f"--seeds={1 + more}") - first) / more
    rows = {"A run alone": alone, "A sweep of one run": first, "Each further run": further}
    for name, (clock, cpu) in rows.items():
        print(f"{name}: {clock:.1f} s on the clock, and {cpu:.1f} s of CPU time")
    print(f"A further run takes {further[1] / alone[1]:.2f} of the CPU time of one alone.")


if __name__ == "__main__":
    main()
