"""How long one pass over a job's data is."""

import logging
from contextlib import closing

from flame.config.data import DataConfig
from flame.data.sources.spec import SourceSpec, source_specs
from flame.data.stream.opening import naming_source
from flame.data.stream.packer import pack_once
from flame.data.stream.packing import Packing, in_chunks, tokenise
from flame.data.stream.source import Source
from flame.data.tokenizers.tokenizer import Tokenizer
from flame.errors import UserError

logger = logging.getLogger(__name__)

# Counting tokenises all of a source, while the GPUs wait.
LARGEST_COUNTED_GIB = 2


def epoch_tokens(config: DataConfig, tokenizer: Tokenizer) -> int:
    """Of all the sources in the mix together, with the padding that their rows get."""
    packing, total = Packing(config, tokenizer), 0
    with closing(packing.opener(1)) as opener:
        for spec in source_specs(config):
            if spec.share:
                source = opener.open(spec)
                with naming_source(spec.name):
                    total += source.tokens or _count(spec, source, packing)
    logger.info("An epoch has %s tokens.", f"{total:,}")
    return total


def _count(spec: SourceSpec, source: Source, packing: Packing) -> int:
    is_sized = spec.kind != "mock" and all(size is not None for _, size, _ in source.identity.files)
    if not is_sized or source.identity.total_bytes > LARGEST_COUNTED_GIB << 30:
        raise UserError(
            f"For training.epochs its tokens have to be counted, which is done only for a known "
            f"size of up to {LARGEST_COUNTED_GIB} GiB. Use training.tokens, or flame data tokenize."
        )
    chunks = (tokenise(packing.tokenizer, chunk) for chunk in in_chunks(source))
    rows = pack_once((each for chunk in chunks for each in chunk), packing.place, packing.config)
    count = last = 0
    for row in rows:
        count, last = count + 1, len(row.tokens)
    if not count:
        raise UserError("Every conversation is too long to train on. Raise training.seq_len.")
    return (count - 1) * packing.config.seq_len + last
