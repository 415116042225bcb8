"""Rows to validate on: a source's first documents, in the order of its files, each once."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np

from flame.config.data import DataConfig
from flame.data.formats.conversations import Conversation
from flame.data.formats.records import Document
from flame.data.sources.spec import source_specs
from flame.data.stream.indexed import MockSource
from flame.data.stream.opening import naming_source
from flame.data.stream.packer import pack_once
from flame.data.stream.packing import Packing, in_chunks, tokenise
from flame.data.stream.resolving import Known
from flame.data.stream.source import Source
from flame.data.tokenizers.tokenizer import Tokenizer


@dataclass(frozen=True)
class HeldOut:
    # As in a training batch.
    arrays: dict[str, np.ndarray]
    weight: int
    # The UTF-8 bytes of text that the weight stands for. None where the loss is not of text.
    text_bytes: float | None


def read_held_out(
    config: DataConfig, tokenizer: Tokenizer, most_rows: int | None, known: Known | None = None
) -> HeldOut:
    """`config` names one source. If that ends within a row, the rest of the row has no labels."""
    (spec,) = source_specs(config)
    room = None if most_rows is None else most_rows * config.seq_len
    packing = Packing(config, tokenizer)
    with closing(packing.opener(1, known)) as opener, naming_source(spec.name):
        documents, text_bytes = _first_tokens(opener.open(spec), tokenizer, room)
    rows = islice(pack_once(documents, packing.place, config), most_rows)
    batch = packing.collate(dict(enumerate(rows)), [], 0)
    # A row's first token is not predicted, so the labels stand for a little less than the text.
    skips_bos = config.varlen and tokenizer.adds_bos
    marked = (each.ids if isinstance(each, Conversation) else each for each in documents)
    with_loss = sum(int((ids[skips_bos:] >= 0).sum()) for ids in marked)
    return HeldOut(batch.arrays, batch.weight, text_bytes * batch.weight / max(with_loss, 1))


def _first_tokens(source: Source, tokenizer: Tokenizer, room: int | None) -> tuple[list[Any], int]:
    """Tokenised documents, up to `room` ids, and the bytes of their text that carries loss."""
    documents, tokens, text_bytes = [], 0, 0
    for chunk in _chunks(source):
        for document, whole in zip(chunk, tokenise(tokenizer, chunk), strict=True):
            if isinstance(whole, Conversation):
                kept, own = whole, whole.ids
            else:
                kept = whole if room is None else whole[: room - tokens]
                own = kept[tokenizer.adds_bos : len(whole) - 1]
            if not isinstance(document, str) or len(kept) < len(whole):
                document = tokenizer.decode(own[own >= 0].tolist())
            documents.append(kept)
            tokens += len(kept)
            text_bytes += len(document.encode(errors="surrogatepass"))
            if room and tokens >= room:
                return documents, text_bytes
    return documents, text_bytes


def _chunks(source: Source) -> Iterator[list[Document]]:
    if isinstance(source, MockSource):
        return (list(source.fetch(np.array([number]))) for number in count())
    return in_chunks(source)
