"""Every sample of a source of WebDataset shards, for tasks that prepare their data in one pass."""

from collections.abc import Generator
from contextlib import closing

from flame.config.data import DataConfig
from flame.data.formats.webdataset import ShardSample, shard_samples
from flame.data.sources.copies import use_copies
from flame.data.sources.listing import list_files
from flame.data.sources.retry import Retrier
from flame.data.sources.spec import SHARD_FORMAT, SourceSpec, file_format
from flame.data.sources.storage import Storage
from flame.errors import UserError

__all__ = ["ShardSample", "names_shards", "read_shard_samples"]


def names_shards(spec: SourceSpec) -> bool:
    """Going by its spelling alone, so a folder of shards does not."""
    if spec.kind in ("pipe", "list") or (spec.kind, spec.dataset) == ("format", SHARD_FORMAT):
        return True
    return any(file_format(name) == SHARD_FORMAT for name in (spec.dataset, *spec.data_files))


def read_shard_samples(config: DataConfig, spec: SourceSpec) -> Generator[ShardSample, None, None]:
    """Once each, in the order of the shards."""
    largest = int(config.max_record_mib * 2**20)
    with closing(Storage(Retrier(config.data_retries, config.data_retry_seconds))) as storage:
        files = list_files(spec, storage, with_media=True)
        if stray := next((file for file in files if file.format != SHARD_FORMAT), None):
            raise UserError(f"{stray} is not a WebDataset shard. Name only tar files.")
        use_copies(storage, files, config.streaming)
        for file in files:
            for sample in shard_samples(storage, file, largest):
                if sample.problem:
                    raise UserError(f"{sample}: {sample.problem}. Repair it, or leave it out.")
                yield sample
