"""One lane's samples from one source, without those whose images turn out to be broken."""

from collections.abc import Iterator
from dataclasses import replace

from flame.data.formats.records import BadRecord, Document, Illustrated, Malformed
from flame.data.images.rows import place
from flame.data.images.samples import Sample, SampleEncoder
from flame.data.lanes import Cursor, Draft, Ingredient
from flame.data.opening import naming_source
from flame.data.source import Position, skip_bad_record
from flame.data.storage import DataFile
from flame.errors import UserError

# Later passes do not count against the budget, so a source with nothing sound needs its own stop.
MOST_SKIPPED_IN_A_ROW = 10_000


class ImageFeed:
    def __init__(
        self, ingredient: Ingredient, encoder: SampleEncoder, lane: int, lanes: int, cursor: Cursor
    ) -> None:
        self._ingredient, self._encoder = ingredient, encoder
        self._position, self._offset, self._tokens = cursor
        self._samples = self._encoded(lane, lanes, cursor.position)
        self._current: Sample | None = None

    @property
    def cursor(self) -> Cursor:
        return Cursor(self._position, self._offset, self._tokens)

    @property
    def is_inside_document(self) -> bool:
        return self._current is not None and self._offset < len(self._current.ids)

    def fill(self, draft: Draft, one_document: bool) -> int:
        if self._current is None:
            saved = self._position
            self._position, self._current = next(self._samples)
            if self._position[:4] != saved[:4]:
                self._offset = 0  # Under new limits, the saved sample may now be skipped.
        most_images = self._encoder.images.max_images_per_row
        opening, taken = self._encoder.tokenizer.adds_bos, 0
        while draft.room:
            if not self.is_inside_document:
                if one_document and taken:
                    break
                (self._position, self._current), self._offset = next(self._samples), 0
            before = self._offset
            self._offset = place(self._current, before, draft, most_images, opening)
            taken += self._offset - before
        self._tokens += taken
        return taken

    def _encoded(self, lane: int, lanes: int, start: Position) -> Iterator[tuple[Position, Sample]]:
        name, source = self._ingredient.name, self._ingredient.source
        budget, skipped, in_a_row = self._encoder.config.max_bad_records, 0, 0
        with naming_source(name):
            for position, document in source.read_lane(lane, lanes, self._ingredient.seed, start):
                try:
                    sample = self._encoder.encode(document)
                except Malformed as error:
                    record = as_bad_record(document, error, name)
                    is_first_pass = lane + position.unit * lanes < source.identity.units
                    skipped += is_first_pass
                    if is_first_pass or not budget:
                        skip_bad_record(record, max(position.bad + skipped, 1), budget)
                    in_a_row += not is_first_pass
                    if in_a_row >= MOST_SKIPPED_IN_A_ROW:
                        raise UserError(
                            f"There is nothing to train on: {in_a_row:,} samples in a row were "
                            f"skipped. The last was {record.describe()}."
                        ) from None
                    continue
                in_a_row = 0
                yield position._replace(bad=position.bad + skipped), sample


def as_bad_record(document: Document, error: Malformed, source: str) -> BadRecord:
    if isinstance(document, Illustrated):
        return replace(document.origin, problem=str(error))
    return BadRecord(DataFile(source, source, "text"), "a document", str(error))
