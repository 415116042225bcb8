"""Rows to validate on: a source's first documents, in the order of its files, each once."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count

import numpy as np

from flame.config.data import DataConfig
from flame.data.batch import IGNORED_LABEL, Row, collate
from flame.data.formats.records import Document
from flame.data.indexed import MockSource
from flame.data.lanes import REFILL_CHARACTERS, longest_piece, tokenise
from flame.data.opening import SourceOpener, naming_source
from flame.data.source import Source
from flame.data.spec import source_specs
from flame.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class HeldOut:
    # As in a training batch.
    arrays: dict[str, np.ndarray]
    weight: int
    # The UTF-8 bytes of text that the weight stands for. None where the loss is not of text.
    text_bytes: float | None


def read_held_out(config: DataConfig, tokenizer: Tokenizer, most_rows: int | None) -> HeldOut:
    """`config` names one source. If that ends within a row, the rest of the row has no labels."""
    (spec,) = source_specs(config)
    room = None if most_rows is None else most_rows * config.seq_len
    with closing(SourceOpener(config, tokenizer, lanes=1)) as opener, naming_source(spec.name):
        documents, text_bytes = _first_tokens(opener.open(spec), tokenizer, room)
    tokens = sum(map(len, documents))
    batch = collate(
        _pack(documents, config, tokenizer.eos_id), config.seq_len, config.varlen, [], 0
    )
    labels = batch.arrays["labels"]
    labels.reshape(-1)[tokens - 1 :] = IGNORED_LABEL
    weight = int((labels != IGNORED_LABEL).sum())
    # A row's first token is not predicted, so the labels stand for a little less than the text.
    skips_bos = config.varlen and tokenizer.adds_bos
    with_loss = sum(int((ids[skips_bos:] >= 0).sum()) for ids in documents)
    return HeldOut(batch.arrays, weight, text_bytes * weight / max(with_loss, 1))


def _first_tokens(
    source: Source, tokenizer: Tokenizer, room: int | None
) -> tuple[list[np.ndarray], int]:
    """Documents as ids, `room` ids at most, and the bytes of their text that carries loss."""
    documents, tokens, text_bytes = [], 0, 0
    for handful in _handfuls(source):
        for document, whole in zip(handful, tokenise(tokenizer, handful), strict=True):
            ids = whole if room is None else whole[: room - tokens]
            if not isinstance(document, str) or len(ids) < len(whole):
                own = ids[tokenizer.adds_bos : len(whole) - 1]
                document = tokenizer.decode(own[own >= 0].tolist())
            documents.append(ids)
            tokens += len(ids)
            text_bytes += len(document.encode(errors="surrogatepass"))
            if tokens == room:
                return documents, text_bytes
    return documents, text_bytes


def _handfuls(source: Source) -> Iterator[list[Document]]:
    if isinstance(source, MockSource):
        yield from (list(source.fetch(np.array([number]))) for number in count())
    handful, size = [], 0
    for document in source.read_all():
        handful.append(document)
        size += len(document)
        if size >= REFILL_CHARACTERS:
            yield handful
            handful, size = [], 0
    yield handful


def _pack(documents: list[np.ndarray], config: DataConfig, filler: int) -> dict[int, Row]:
    length = config.seq_len
    longest = longest_piece(config)
    padding = np.full(-sum(map(len, documents)) % length, filler, dtype=np.int32)
    rows = np.concatenate([*documents, padding]).reshape(-1, length)
    starts: list[list[int]] = [[] for _ in rows]
    at = 0
    for document in [*documents, padding]:
        end = at + len(document)
        while at < end:
            row, column = divmod(at, length)
            starts[row].append(column)
            at = min(end, at + longest, (row + 1) * length)
    return {place: Row(row, starts[place], {}) for place, row in enumerate(rows)}
