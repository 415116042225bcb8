"""Rows with images to validate on: a source's first samples, in their order, each once."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice

from flame.config.data import DataConfig
from flame.data.formats.records import Malformed
from flame.data.sources.spec import source_specs
from flame.data.stream.batch import IGNORED_LABEL
from flame.data.stream.held_out import HeldOut
from flame.data.stream.opening import naming_source
from flame.data.stream.packer import pack_once
from flame.data.stream.resolving import Known
from flame.data.stream.source import Source, skip_bad_record
from flame.tasks.vision.data.encoder import ImageEncoder
from flame.tasks.vision.data.samples import Sample, SampleEncoder
from flame.tasks.vision.data.sound_samples import as_bad_record
from flame.tasks.vision.data.stream import ImagePacking
from flame.tasks.vision.data_config import ImageDataConfig


def read_held_out_images(
    config: DataConfig,
    images: ImageDataConfig,
    encoder: ImageEncoder,
    most_rows: int | None,
    known: Known | None = None,
) -> HeldOut:
    """`config` names one source. If that ends within a row, the rest of the row is padding."""
    (spec,) = source_specs(config)
    packing = ImagePacking(config, images, encoder)
    with closing(packing.opener(1, known)) as opener, naming_source(spec.name):
        samples = _samples(opener.open(spec), spec.name, packing.samples)
        rows = pack_once(samples, packing.place, config)
        batch = packing.collate(dict(enumerate(islice(rows, most_rows))), [], 0)
    tokenizer, labels = encoder.tokenizer, batch.arrays["labels"]
    texts = (row[(row != IGNORED_LABEL) & (row != tokenizer.eos_id)].tolist() for row in labels)
    text_bytes = sum(len(tokenizer.decode(ids).encode()) for ids in texts)
    return HeldOut(batch.arrays, batch.weight, text_bytes)


def _samples(source: Source, name: str, encoder: SampleEncoder) -> Iterator[Sample]:
    for document in source.read_all():
        try:
            yield encoder.encode(document)
        except Malformed as error:
            source.identity.bad += 1
            record = as_bad_record(document, error, name)
            skip_bad_record(record, source.identity.bad, encoder.config.max_bad_records)
