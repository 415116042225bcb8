"""A lane: an independent stream of rows, whose whole state is a few integers a source."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np

from flame.config.data import DataConfig
from flame.data.batch import Row, RowImage
from flame.data.formats.records import Document
from flame.data.opening import naming_source
from flame.data.shuffle import GOLDEN
from flame.data.source import Position, Source
from flame.data.tokenizer import Tokenizer

# Text is tokenised about this many characters at a time, which keeps the tokenizer's threads busy.
REFILL_CHARACTERS = 64 << 10


class Cursor(NamedTuple):
    """A lane's place in one source: the document it is in, and the tokens taken."""

    position: Position = Position()
    offset: int = 0
    tokens: int = 0


class LaneState(NamedTuple):
    draws: int
    # When mixing by documents, the source whose document the last row cut short.
    unfinished: int | None
    cursors: dict[int, Cursor]


@dataclass(frozen=True)
class Ingredient:
    """A source in the mix. Its number is its place in the saved state, and never changes."""

    number: int
    name: str
    source: Source
    seed: int
    share: float


def longest_piece(config: DataConfig) -> int:
    return min((config.varlen and config.context_len) or config.seq_len, config.seq_len)


@dataclass(slots=True)
class Draft:
    """A row in the making. A feed whose next part cannot be cut to fit sets its room to 0."""

    length: int
    room: int
    longest: int
    ids: list[np.ndarray] = field(default_factory=list)
    # Where each piece of a document begins.
    starts: list[int] = field(default_factory=list)
    images: list[RowImage] = field(default_factory=list)

    @classmethod
    def of(cls, config: DataConfig) -> "Draft":
        return cls(config.seq_len, config.seq_len, longest_piece(config))

    def add(self, piece: np.ndarray) -> None:
        self.starts.append(self.length - self.room)
        self.ids.append(piece)
        self.room -= len(piece)

    def row(self, source_tokens: dict[str, int]) -> Row:
        tokens = np.concatenate(self.ids, dtype=np.int32)
        return Row(tokens, self.starts, source_tokens, self.images)


class Feed(Protocol):
    """One lane's documents from one source."""

    @property
    def cursor(self) -> Cursor: ...

    @property
    def is_inside_document(self) -> bool: ...

    def fill(self, draft: Draft, one_document: bool) -> int:
        """Add pieces until there is no room, or the one document ends. Gives their tokens."""


class TextFeed:
    def __init__(
        self, ingredient: Ingredient, tokenizer: Tokenizer, lane: int, lanes: int, cursor: Cursor
    ) -> None:
        self._ingredient, self._tokenizer = ingredient, tokenizer
        self._position, self._offset, self._tokens = cursor
        self._documents = ingredient.source.read_lane(lane, lanes, ingredient.seed, cursor.position)
        self._ready: Iterator[tuple[Position, Any]] = self._documents
        if not ingredient.source.is_ready:
            # Lanes begin with different amounts, so that they do not all run out in the same step.
            self._ready = self._tokenised(REFILL_CHARACTERS * (lane % 8 + 1) // 8)
        self._current: Any = None

    @property
    def cursor(self) -> Cursor:
        return Cursor(self._position, self._offset, self._tokens)

    def fill(self, draft: Draft, one_document: bool) -> int:
        if self._current is None:
            self._position, self._current = next(self._ready)  # The saved one is read again.
        room = draft.room
        while draft.room:
            if not self.is_inside_document:
                if one_document and draft.room < room:
                    break
                (self._position, self._current), self._offset = next(self._ready), 0
            piece = self._current[self._offset : self._offset + min(draft.longest, draft.room)]
            draft.add(piece)
            self._offset += len(piece)
        self._tokens += room - draft.room
        return room - draft.room

    @property
    def is_inside_document(self) -> bool:
        return self._offset < len(self._current)

    def _tokenised(self, wanted: int) -> Iterator[tuple[Position, Document]]:
        with naming_source(self._ingredient.name):
            while True:
                batch, size, failure = [], 0, None
                try:
                    while size < wanted:
                        batch.append(next(self._documents))
                        size += len(batch[-1][1]) + 64
                except Exception as error:
                    failure = error  # Raised in its turn, so reading ahead stops no earlier step.
                ready = deque(tokenise(self._tokenizer, [document for _, document in batch]))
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


class Lane:
    """Mixing by tokens draws a source for each row; by documents, for each document.

    The draws step by the golden ratio, so each lane keeps within a few draws of the shares. The
    lanes' phases are evenly spaced, so each step does too.
    """

    def __init__(
        self,
        config: DataConfig,
        ingredients: list[Ingredient],
        feeds: list[Feed],
        phase: float,
        state: LaneState,
    ) -> None:
        self._ingredients, self._feeds, self._phase = ingredients, feeds, int(phase * 2**64)
        self._config, self._by_documents = config, config.mix_by == "documents"
        shares = accumulate(ingredient.share for ingredient in ingredients[:-1])
        self._bounds = [int(share * 2**64) for share in shares]
        self._draws, self._saved_cursors = state.draws, state.cursors
        numbers = [ingredient.number for ingredient in ingredients]
        goes_on = self._by_documents and state.unfinished in numbers
        self._active = numbers.index(state.unfinished) if goes_on else None  # type: ignore[arg-type]

    def state(self) -> LaneState:
        numbers = [ingredient.number for ingredient in self._ingredients]
        cursors = {number: feed.cursor for number, feed in zip(numbers, self._feeds, strict=True)}
        unfinished = None if self._active is None else numbers[self._active]
        return LaneState(self._draws, unfinished, self._saved_cursors | cursors)

    def next_row(self) -> Row:
        draft = Draft.of(self._config)
        source_tokens: dict[str, int] = {}
        while draft.room:
            if self._active is None:
                point = (self._phase + self._draws * GOLDEN) % 2**64
                self._active = bisect_right(self._bounds, point)
                self._draws += 1
            feed, name = self._feeds[self._active], self._ingredients[self._active].name
            taken = feed.fill(draft, self._by_documents)
            source_tokens[name] = source_tokens.get(name, 0) + taken
            if not (self._by_documents and feed.is_inside_document):
                self._active = None
        return draft.row(source_tokens)
