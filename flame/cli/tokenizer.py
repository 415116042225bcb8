"""`flame tokenizer`: train a byte-level BPE on a job's data."""

import argparse
import logging
import shlex
import signal

from flame.cli.arguments import require_free, within
from flame.cli.data import UNUSED_SECTIONS
from flame.config.files import local_path
from flame.config.loading import load_command
from flame.config.task_schema import require_feature
from flame.launch.launcher import world_size
from flame.tools.tables import table_lines
from flame.tools.tokenizer import bpe
from flame.tools.tokenizer.mix import Mix

logger = logging.getLogger(__name__)

DESCRIPTION = """Train a byte-level BPE on the job's training data, mixed as the run will mix it.
The folder that it writes serves as model.tokenizer_path."""
# The library counts pairs in 32 bits.
_MOST_MIB = 2000


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="flame tokenizer", description=DESCRIPTION)
    parser.add_argument(
        "--vocab_size",
        type=within(int, bpe.SMALLEST_VOCABULARY, 1 << 20),
        required=True,
        metavar="N",
        help=f"all tokens, with the 256 bytes and {len(bpe.RESERVED)} reserved ones",
    )
    parser.add_argument(
        "--output", type=local_path, required=True, metavar="DIR", help="a new folder"
    )
    parser.add_argument(
        "--sample_mib",
        type=within(int, 1, _MOST_MIB),
        default=1024,
        metavar="MIB",
        help="the most text to learn from (1024)",
    )
    arguments, config = load_command(argv, parser, UNUSED_SECTIONS)
    require_feature(config.job.task, "language_model", "flame tokenizer")
    require_free(output := arguments.output.resolve())
    with Mix(arguments.sample_mib << 20) as mix:
        mix.open(config, world_size())
        logger.info("Counting the words of up to %d MiB of text.", arguments.sample_mib)
        # Python would not see Ctrl-C until the library is done, and there is nothing to clean up.
        handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
        try:
            trained = bpe.train(mix.pieces(), arguments.vocab_size)
        finally:
            signal.signal(signal.SIGINT, handler)
        backend = bpe.save(trained, output)
        rows = [["source", "share", "MiB read", "bytes per token"]]
        for name, source in mix.sources.items():
            ratio = bpe.bytes_per_token(backend, source.one_pass())
            figures = f"{mix.shares[name]:.1%}", f"{source.taken / 2**20:,.1f}", f"{ratio:.2f}"
            rows.append([name, *figures])
    print("\n".join(table_lines(rows, right=(1, 2, 3))))
    print(f"Train with it by --model.tokenizer_path {shlex.quote(str(output))}")
    return 0
