"""One lane's samples from one source, without those whose images turn out to be broken."""

from collections.abc import Iterator
from dataclasses import replace

from flame.data.formats.records import BadRecord, Document, Malformed
from flame.data.sources.storage import DataFile
from flame.data.stream.lanes import MixedSource
from flame.data.stream.opening import naming_source
from flame.data.stream.source import Position, skip_bad_record
from flame.errors import UserError
from flame.tasks.vision.data.records import ImageText
from flame.tasks.vision.data.samples import Sample, SampleEncoder

# Later passes do not count against the budget, so a source with nothing sound needs its own stop.
MOST_SKIPPED_IN_A_ROW = 10_000


def sound_samples(
    mixed: MixedSource, encoder: SampleEncoder, lane: int, lanes: int, start: Position
) -> Iterator[tuple[Position, Sample]]:
    name, source = mixed.name, mixed.source
    budget, skipped, in_a_row = encoder.config.max_bad_records, 0, 0
    with naming_source(name):
        for position, document in source.read_lane(lane, lanes, mixed.seed, start):
            try:
                sample = encoder.encode(document)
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
    if isinstance(document, ImageText):
        return replace(document.origin, problem=str(error))
    return BadRecord(DataFile(source, source, "text"), "a document", str(error))
