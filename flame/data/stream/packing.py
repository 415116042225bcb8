"""How documents become rows. The stream asks this for all that differs between kinds of data."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flame.config.data import DataConfig
from flame.data.formats.records import Document
from flame.data.stream.batch import Batch, Row, collate
from flame.data.stream.lanes import MixedSource
from flame.data.stream.opening import SourceOpener, naming_source
from flame.data.stream.packer import Place, place_tokens
from flame.data.stream.resolving import Known
from flame.data.stream.source import Position, Source
from flame.data.tokenizers.tokenizer import Tokenizer

# Text is tokenised about this many characters at a time, which keeps the tokenizer's threads busy.
REFILL_CHARACTERS = 64 << 10


class Packing:
    """Of text: rows are full, and a document goes on in its lane's next row."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.place: Place = place_tokens

    def describe(self) -> dict[str, str]:
        """What a saved position depends on, since it counts tokens."""
        transforms = ",".join(self.config.transforms)
        return self.tokenizer.describe() | ({"transforms": transforms} if transforms else {})

    def opener(self, lanes: int, known: Known | None = None) -> SourceOpener:
        return SourceOpener(self.config, self.tokenizer, lanes, known)

    def is_ready(self, source: Source) -> bool:
        """Whether its documents need no work, and no waiting."""
        return source.is_ready

    def documents(
        self, mixed: MixedSource, lane: int, lanes: int, start: Position
    ) -> Iterator[tuple[Position, Any]]:
        """A lane's documents, in the form that `place` takes."""
        documents = mixed.source.read_lane(lane, lanes, mixed.seed, start)
        if mixed.source.is_ready:
            return documents
        # Lanes begin with different amounts, so that they do not all run out in the same step.
        return self._tokenised(documents, mixed.name, REFILL_CHARACTERS * (lane % 8 + 1) // 8)

    def collate(self, rows: dict[int, Row], sources: Sequence[str], bad_records: int) -> Batch:
        return collate(rows, self.config.seq_len, self.config.varlen, sources, bad_records)

    def _tokenised(
        self, documents: Iterator[tuple[Position, Document]], name: str, wanted: int
    ) -> Iterator[tuple[Position, np.ndarray]]:
        with naming_source(name):
            while True:
                batch, size, failure = [], 0, None
                try:
                    while size < wanted:
                        batch.append(next(documents))
                        size += len(batch[-1][1]) + 64
                except Exception as error:
                    failure = error  # Raised in its turn, so reading ahead stops no earlier step.
                ready = deque(tokenise(self.tokenizer, [document for _, document in batch]))
                positions = [position for position, _ in batch]
                del batch  # A waiting lane keeps the ids, and not the text too.
                for position in positions:
                    yield position, ready.popleft()
                if failure:
                    raise failure
                wanted = REFILL_CHARACTERS


def tokenise(tokenizer: Tokenizer, documents: list[Document]) -> list[np.ndarray]:
    texts = [document for document in documents if isinstance(document, str)]
    encoded = iter(tokenizer.encode_documents(texts) if texts else [])
    return [
        tokenizer.frame_ids(d) if isinstance(d, np.ndarray) else next(encoded) for d in documents
    ]
