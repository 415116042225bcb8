"""Opening a source: find its files, look at the first of them, and choose how to read it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from flame.config.data import DataConfig
from flame.data.formats.cache import Cache
from flame.data.formats.decoder import RecordDecoder
from flame.data.formats.readers import has_plain_lines, may_seek, naming_failures, scan_file
from flame.data.formats.records import BadRecord, Document, ReadContext, Record
from flame.data.sources.listing import list_files
from flame.data.sources.retry import Retrier
from flame.data.sources.spec import SHARD_FORMAT, SourceSpec, shard_folder
from flame.data.sources.storage import DataFile, Storage
from flame.data.sources.token_paths import token_paths
from flame.data.stream.fingerprint import describe_files, digest_of, sample_digests
from flame.data.stream.indexed import MemorySource, MockSource, SequenceSource, document_digest
from flame.data.stream.older_orders.reading import as_of_version
from flame.data.stream.source import (
    POSITION_VERSION,
    Identity,
    Source,
    Survey,
    bad_record_error,
    skip_bad_record,
)
from flame.data.stream.streamed import StreamedSource
from flame.data.stream.survey import survey_files
from flame.data.stream.token_shards import ShardSource
from flame.data.stream.token_source import TokenFileSource
from flame.data.stream.units import Units
from flame.data.threads import parallel_map
from flame.data.tokenizers.tokenizer import Tokenizer
from flame.errors import FlameError, UserError
from flame.plugins import SOURCES, describe

logger = logging.getLogger(__name__)

# A source up to this size is read whole and shuffled document by document.
SMALL_SOURCE_BYTES = 4 << 20
_SMALL_SOURCE_DECODED = 64 << 20
_SMALL_SOURCE_ENTRIES = 20_000
# In a longer list of URLs, a file's size is asked for only when a lane comes to it.
MOST_SIZE_LOOKUPS = 1024
_REQUESTS_AT_ONCE = 16


class SourceOpener:
    """Holds what the sources of one stream share: the cache, and the signal to stop."""

    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        lanes: int,
        decoder: Callable[..., RecordDecoder] = RecordDecoder,
        version: int = POSITION_VERSION,
        surveys: Sequence[Survey] = (),
    ) -> None:
        """`version` and `surveys` are those of the position that a run goes on from."""
        self._config, self._tokenizer, self._lanes = config, tokenizer, lanes
        self._new_decoder, self._version, self._surveys = decoder, version, surveys
        self._retrier = Retrier(config.data_retries, config.data_retry_seconds)
        self._cache = Cache(config.data_cache_mib << 20)
        self._storages: list[Storage] = []
        self.closed = self._retrier.closed

    def open(self, spec: SourceSpec, commit: str | None = None) -> Source:
        with naming_source(spec.name):
            if spec.kind in ("builtin", "registered"):
                return self._open_registered(spec)
            if spec.kind == "mock":
                return MockSource(self._tokenizer)
            if folder := shard_folder(spec):
                return ShardSource(Path(folder), self._tokenizer)
            if paths := token_paths(spec):
                return self._open_token_files(paths)
            return self._open_files(spec, commit)

    def close(self) -> None:
        self.closed.set()
        self._cache.clear()
        for storage in self._storages:
            storage.close()

    def _decoder(self, spec: SourceSpec) -> RecordDecoder:
        transforms, ids = self._config.transforms, self._tokenizer.vocab_size
        return self._new_decoder(field=spec.text_field, transforms=transforms, vocab_size=ids)

    def _open_registered(self, spec: SourceSpec) -> Source:
        name, _, argument = spec.dataset.partition(":")
        read = SOURCES.get(name, "training.dataset")
        try:
            entries = read(spec.split if spec.kind == "builtin" else argument)
            is_empty = not len(entries)
        except FlameError:
            raise
        except Exception as error:
            raise UserError(f"It gives no sequence of records: {describe(error)}") from error
        if is_empty:
            raise _no_documents(0)
        source = SequenceSource(
            spec.name, entries, self._decoder(spec), self._config.max_bad_records
        )
        if not isinstance(entries, list) or len(entries) > _SMALL_SOURCE_ENTRIES:
            return source
        # As with a small file, all of it is checked before step 1, and any edit shows on a resume.
        if not (documents := list(source.read_all())):
            raise _no_documents(len(entries))
        whole = MemorySource(documents)
        whole.identity.empty, whole.identity.bad = source.identity.empty, source.identity.bad
        return whole

    def _open_token_files(self, paths: list[str]) -> Source:
        source = TokenFileSource(paths, self._config.token_dtype, self._tokenizer)
        if source.identity.total_bytes > SMALL_SOURCE_BYTES:
            return source
        whole = MemorySource(list(source.read_all()))
        own = whole.identity
        whole.identity = replace(source.identity, fingerprint=own.fingerprint, units=own.units)
        return whole

    def _open_files(self, spec: SourceSpec, commit: str | None) -> Source:
        config, storage = self._config, Storage(self._retrier)
        self._storages.append(storage)
        text_bytes, decoder = config.max_text_document_kib << 10, self._decoder(spec)
        context = ReadContext(
            storage,
            self._cache,
            decoder,
            max_record_bytes=int(config.max_record_mib * 2**20),
            max_text_bytes=text_bytes,
            text_piece_bytes=text_bytes,
            max_bad_records=config.max_bad_records,
        )
        context, with_media = as_of_version(context, self._version), decoder.with_media
        if spec.kind == "hub":
            from flame.data.sources.hub import list_hub_files

            files, commit = list_hub_files(spec, storage, config.streaming, commit, with_media)
        else:
            files, commit = list_files(spec, storage, with_media), None
        workers = _REQUESTS_AT_ONCE if any(file.remote for file in files) else 1
        sizes = self._find_sizes(storage, files, workers, on_hub=commit is not None)
        for file, size in zip(files, sizes, strict=True):
            if size == 0 and file.format == SHARD_FORMAT and file.has_ranges:
                raise UserError(
                    f"{file} is cut short: it has no bytes. Replace it, or leave it out."
                )

        source: Source | None = None
        is_sized = all(
            size or (size == 0 and f.has_ranges) for size, f in zip(sizes, files, strict=True)
        )
        # A hub commit fixes the content, so there is nothing to sample.
        digests = {} if commit else sample_digests(storage, files, workers)
        content, survey = digest_of(commit, digests), None
        if sum(size or 0 for size in sizes) > SMALL_SOURCE_BYTES and not context.by_stored_size:
            sampled = digest_of(sizes, content)
            survey = survey_files(context, spec.name, files, sampled, self._surveys, workers)
        if is_sized and sum(file.extent for file in files) <= SMALL_SOURCE_BYTES:
            source = self._index(context, files, workers)
        source = source or self._stream(spec, context, files, sizes, content)
        source.identity.revision, source.identity.survey = commit, survey
        describe_files(source.identity, files, sizes, digests)
        return source

    def _find_sizes(
        self, storage: Storage, files: list[DataFile], workers: int, on_hub: bool
    ) -> list[int | None]:
        """The sizes that the layout may use, which must not depend on what is downloaded."""
        unknown = [file for file in files if file.size is None]
        is_lazy = sum(file.remote for file in unknown) > MOST_SIZE_LOOKUPS
        parallel_map(storage.size, [f for f in unknown if not (is_lazy and f.remote)], workers)
        sizes = [file.size for file in files]
        remote = [] if on_hub else [file for file in files if file.remote]
        if remote and self._config.streaming is False:
            logger.info("Downloading %d files.", len(remote))
            parallel_map(storage.download, remote, workers)
            return sizes if is_lazy else [file.size for file in files]
        if self._config.streaming is None and not is_lazy:
            for file in remote:
                if file.has_ranges:
                    storage.use_download(file)
        return sizes

    def _index(self, context: ReadContext, files: list[DataFile], workers: int) -> Source | None:
        """None if the files turn out to be large once they are decompressed."""
        # Shorter pieces of a large text file, because there is little to share among the lanes.
        context = replace(context, text_piece_bytes=context.max_text_bytes // 16)
        total = sum(file.size or 0 for file in files) or 1

        def read(file: DataFile) -> list[Record]:
            records = []
            room = _SMALL_SOURCE_DECODED * (file.size or 0) // total + (1 << 20)
            for record in scan_file(context, file) if file.size else []:
                records.append(record)
                room -= len(record) if isinstance(record, Document) else 8
                if room < 0:
                    raise OverflowError
            return records

        try:
            by_file = parallel_map(read, files, workers)
        except OverflowError:
            return None
        records = [record for records in by_file for record in records]
        documents = [record for record in records if isinstance(record, Document)]
        bad = [record for record in records if isinstance(record, BadRecord)]
        budget = self._config.max_bad_records
        if not documents:
            raise bad_record_error(bad[0], budget) if bad else _no_documents(len(records))
        for count, record in enumerate(bad, 1):
            skip_bad_record(record, count, budget)
        context.decoder.review_first(files[0], documents)
        source = MemorySource(documents)
        source.identity.bad = len(bad)
        source.identity.empty = len(records) - len(documents) - len(bad)
        return source

    def _stream(
        self,
        spec: SourceSpec,
        context: ReadContext,
        files: list[DataFile],
        sizes: list[int | None],
        content: str,
    ) -> Source:
        # One file of each kind stands for the rest, so that the start does not grow with them.
        examples: dict[tuple[str, str | None], DataFile] = {}
        for file, size in zip(files, sizes, strict=True):
            if size != 0 or not file.has_ranges:
                examples.setdefault(_kind(file), file)
        seeks, group_bytes = {}, 0
        for kind, file in examples.items():
            with naming_failures(file):
                context.storage.size(file)
                seeks[kind] = may_seek(file)
                if seeks[kind] and file.format in ("json", "text"):
                    seeks[kind] = has_plain_lines(context, file)
                elif seeks[kind] and file.format == "parquet":
                    group_bytes = _group_bytes(context, file)
        first = self._first_document(context, files, list(examples.values()))

        context.decoder.review_first(files[0], [first])

        seekable, whole = [], []
        for file, size in zip(files, sizes, strict=True):
            if size and seeks[_kind(file)] and may_seek(file):
                seekable.append(file)
            elif size != 0 or not file.has_ranges:
                whole.append(file)
        units = Units(seekable, whole, self._lanes, group_bytes)
        if whole and not all(seeks.values()):
            self._warn_if_few(spec, len(whole), units, context.decoder.with_media)
        if group_bytes and sum(file.extent for file in files) < group_bytes * self._lanes // 2:
            logger.warning(
                "%s has far fewer row groups than the %d lanes, so ranks decode the same ones. "
                "Write smaller row groups, or use flame data tokenize.",
                *(spec.name, self._lanes),
            )
        # Names matter only where sizes are unknown: a file may be renamed.
        listed = [
            file.command or (file.name if size is None else size)
            for file, size in zip(files, sizes, strict=True)
        ]
        opening: object = document_digest(first).hex()
        if any(file.command for file in examples.values()):
            # A command is known by its text alone, whatever it prints.
            opening = (context.decoder.field, context.decoder.identity)
        cut = context.max_text_bytes if any(file.format == "text" for file in files) else None
        layout = (units.ranges, units.count, cut, *filter(None, (f.clean_size for f in files)))
        fingerprint = digest_of(listed, content, opening, layout)
        identity = Identity(fingerprint, units.count, text_field=context.decoder.field or "")
        return StreamedSource(context, files, units, identity)

    def _first_document(
        self, context: ReadContext, files: list[DataFile], examples: list[DataFile]
    ) -> Document:
        """Shows before step 1 that the field is there, and that lanes will find something."""
        budget, seen = self._config.max_bad_records, 0

        def first_of(file: DataFile) -> Document | None:
            nonlocal seen
            first_bad, bad = None, 0
            for record in scan_file(context, file):
                seen += 1
                if isinstance(record, Document):
                    return record
                first_bad = first_bad or record
                if (bad := bad + (record is not None)) > budget:
                    break
            if first_bad:
                raise bad_record_error(first_bad, budget)
            return None

        found = [document for file in examples if (document := first_of(file)) is not None]
        rest = (first_of(file) for file in files if file.size != 0 and file not in examples)
        first = found[0] if found else next((d for d in rest if d is not None), None)
        if first is None:
            raise _no_documents(seen)
        return first

    def _warn_if_few(self, spec: SourceSpec, count: int, units: Units, with_media: bool) -> None:
        if units.stripes > 1:
            effect = f"{units.stripes} lanes share each, every rank decodes its files whole"
        elif count < 4 * self._lanes and count % self._lanes:
            effect = "some lanes get one more than others"
        else:
            return
        cure = "or Parquet" if with_media else "plain JSONL or Parquet, or flame data tokenize"
        logger.warning(
            "%s has files that cannot be split, and %d is too few to share evenly among %d "
            "lanes: %s, and passes overlap more. Use more files, %s.",
            *(spec.name, count, self._lanes, effect, cure),
        )


@contextmanager
def naming_source(name: str) -> Iterator[None]:
    try:
        yield
    except FlameError as error:
        if name in str(error):
            raise
        raise type(error)(f"Source {name}: {error}") from error


def _kind(file: DataFile) -> tuple[str, str | None]:
    is_json = file.name.lower().endswith(".json")  # It may hold an array, where .jsonl does not.
    return ".json" if is_json else file.format, file.compression


def _group_bytes(context: ReadContext, file: DataFile) -> int:
    from flame.data.formats.columnar import row_groups

    return file.extent // max(len(row_groups(context, file).edges) - 1, 1)


def _no_documents(records: int) -> UserError:
    problem = f"all {records} records are null, empty or dropped" if records else "it is empty"
    return UserError(f"There is nothing to train on: {problem}. Check training.text_field.")
