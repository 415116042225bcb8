"""Sources whose documents can be fetched by number: each pass is one permutation of them all."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from flame.data.formats.records import Document, Illustrated, ImagePath
from flame.data.shuffle import derive_seed, endless_order, lane_places, random_words
from flame.data.source import WHOLE_UNIT, Identity, Position, Source
from flame.data.tokenizer import Tokenizer
from flame.errors import UserError

_CHUNK = 512


class IndexedSource(Source):
    _done = 0

    @abstractmethod
    def fetch(self, numbers: np.ndarray) -> Iterator[Document]: ...

    def read_lane(
        self, lane: int, lanes: int, seed: int, start: Position
    ) -> Iterator[tuple[Position, Document]]:
        unit, bad = start.unit, start.bad
        for places in lane_places(lane, lanes, unit, _CHUNK):
            for document in self.fetch(endless_order(places, self.identity.units, seed)):
                yield Position(unit, progress=WHOLE_UNIT, bad=bad), document
                unit += 1

    def read_all(self) -> Iterator[Document]:
        count = self.identity.units
        for self._done in range(0, count, _CHUNK):
            yield from self.fetch(np.arange(self._done, min(self._done + _CHUNK, count)))

    def share_read(self) -> float:
        return self._done / self.identity.units


class MemorySource(IndexedSource):
    def __init__(self, documents: Sequence[Document]) -> None:
        self._documents = documents
        hasher = xxhash.xxh3_64()
        for document in documents:
            hasher.update(document_digest(document))
        self.identity = Identity(hasher.hexdigest(), len(documents))

    def fetch(self, numbers: np.ndarray) -> Iterator[Document]:
        return (self._documents[number] for number in numbers.tolist())


class MockSource(IndexedSource):
    """Seeded ids, with low ones more common so that the loss has somewhere to fall."""

    is_ready = True

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        special = [tokenizer.eos_id, tokenizer.bos_id, tokenizer.pad_id]
        ids = np.arange(tokenizer.vocab_size)
        self._ids = np.setdiff1d(ids, [id_ for id_ in special if id_ is not None])
        self.identity = Identity("mock", 2**48)

    def fetch(self, numbers: np.ndarray) -> Iterator[Document]:
        for number in numbers.tolist():
            seed = derive_seed("mock", number)
            uniform = (random_words(16 + seed % 1009, seed) >> np.uint64(11)) / 2**53
            skewed = (uniform * uniform * uniform * len(self._ids)).astype(np.int64)
            yield self._tokenizer.frame_ids(self._ids[skewed])

    def read_all(self) -> Iterator[Document]:
        raise UserError("mock has no end and is already ids, so it cannot be tokenised.")


def document_digest(document: Document | bytes | ImagePath) -> bytes:
    if isinstance(document, Illustrated):
        return xxhash.xxh3_64_digest(b"".join(map(document_digest, document.parts)), seed=2)
    if isinstance(document, ImagePath):
        return xxhash.xxh3_64_digest(document_digest(document.path), seed=3)
    if isinstance(document, bytes):
        return xxhash.xxh3_64_digest(document, seed=4)
    if isinstance(document, str):
        return xxhash.xxh3_64_digest(document.encode(errors="surrogatepass"))
    return xxhash.xxh3_64_digest(document.astype("<i4").tobytes(), seed=1)
