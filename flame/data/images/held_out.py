"""Rows with images to validate on: a source's first samples, in their order, each once."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice

from flame.config.data import DataConfig
from flame.config.images import ImageDataConfig
from flame.data.batch import IGNORED_LABEL, Row
from flame.data.formats.records import Malformed
from flame.data.held_out import HeldOut
from flame.data.images.encoder import ImageEncoder
from flame.data.images.feed import as_bad_record
from flame.data.images.rows import place
from flame.data.images.samples import SampleEncoder
from flame.data.images.stream import ImagePacking
from flame.data.lanes import Draft
from flame.data.opening import naming_source
from flame.data.source import Source, skip_bad_record
from flame.data.spec import source_specs


def read_held_out_images(
    config: DataConfig, images: ImageDataConfig, encoder: ImageEncoder, most_rows: int | None
) -> HeldOut:
    """`config` names one source. If that ends within a row, the rest of the row is padding."""
    (spec,) = source_specs(config)
    packing = ImagePacking(config, images, encoder)
    with closing(packing.opener(lanes=1)) as opener, naming_source(spec.name):
        rows = _rows(opener.open(spec), spec.name, packing.samples)
        batch = packing.collate(dict(enumerate(islice(rows, most_rows))), [], 0)
    tokenizer, labels = encoder.tokenizer, batch.arrays["labels"]
    texts = (row[(row != IGNORED_LABEL) & (row != tokenizer.eos_id)].tolist() for row in labels)
    text_bytes = sum(len(tokenizer.decode(ids).encode()) for ids in texts)
    return HeldOut(batch.arrays, batch.weight, text_bytes)


def _rows(source: Source, name: str, encoder: SampleEncoder) -> Iterator[Row]:
    config, most_images = encoder.config, encoder.images.max_images_per_row
    draft = Draft.of(config)
    for document in source.read_all():
        try:
            sample, offset = encoder.encode(document), 0
        except Malformed as error:
            source.identity.bad += 1
            record = as_bad_record(document, error, name)
            skip_bad_record(record, source.identity.bad, config.max_bad_records)
            continue
        while offset < len(sample.ids):
            offset = place(sample, offset, draft, most_images, encoder.tokenizer.adds_bos)
            if not draft.room:
                yield draft.row({})
                draft = Draft.of(config)
    if draft.ids:
        yield draft.row({})
