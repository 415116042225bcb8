"""Writing one step as a DCP folder with a manifest.

This drives DCP's planner and writer itself, where `dcp.save` would hide the stages: weights and
optimizer state go to separate files, and a rank copies to the host only what it is to write.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor

from flame.checkpoint.manifest import MANIFEST, METADATA, MODEL, FileRecord, Manifest, describe_file
from flame.checkpoint.ranks import Ranks
from flame.checkpoint.store import Location, store_of
from flame.errors import FlameError
from flame.files import write_files

Tensors = Mapping[str, Mapping[str, torch.Tensor]]  # by part, then by name
Shards = dict[str, torch.Tensor]  # a rank's local tensors, by DCP key
Result = TypeVar("Result")

# DCP holds a file's tensors in host memory until it closes the file.
FILE_BYTES = 1 << 30


@dataclass(frozen=True)
class WritePlan:
    """Which shards this rank writes, and to which files."""

    files: list[SavePlan]  # this rank's
    metadata: Metadata | None  # on rank 0

    def shards(self, tensors: Tensors) -> Shards:
        """Return the local shards of `tensors` that this rank writes, by checkpoint key."""
        shards = {}
        for item in (item for file in self.files for item in file.items):
            part, _, name = item.index.fqn.partition(".")
            tensor = tensors[part][name].detach()
            shards[item.index.fqn] = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        return shards


def plan_writes(tensors: Tensors, ranks: Ranks) -> WritePlan:
    """Share the writing out among the ranks, which all call this together."""
    planner = DefaultSavePlanner()

    def local_plan() -> SavePlan:
        planner.set_up_planner({part: dict(named) for part, named in tensors.items() if named})
        plan = planner.create_local_plan()
        # An empty shard may share its offset with a real one, and DCP would keep either.
        return replace(plan, items=[item for item in plan.items if not _is_empty_shard(item)])

    def share_out(plans: list[SavePlan]) -> list[WritePlan]:
        plans, metadata = planner.create_global_plan(plans)
        files = [_split_into_files(plan) for plan in plans]
        named = iter(_Writer(".").prepare_global_plan([file for own in files for file in own]))
        return [
            WritePlan([next(named) for _ in own], metadata if rank == 0 else None)
            for rank, own in enumerate(files)
        ]

    return ranks.exchange("plan the checkpoint", local_plan, share_out)


@dataclass(frozen=True)
class Draft:
    """A step that is being written."""

    step: int
    path: Location
    # Where this rank makes its files: `path` itself, unless they have to be uploaded.
    local: Path

    def add(self, name: str, part: str) -> FileRecord:
        """Hand a finished file in `local` over to the store."""
        record = describe_file(self.local, name, part)
        store_of(self.path).put(self.local / name, self.path / name)
        return record

    def write(self, name: str, part: str, content: bytes) -> FileRecord:
        """Add a small file with this content."""
        write_files(self.local, {name: content})
        return self.add(name, part)

    def seal(self, records: list[FileRecord]) -> None:
        """Write the manifest, after every other file."""
        self.write(MANIFEST, "", Manifest(self.step, tuple(records)).to_bytes())


def write_step(
    draft: Draft,
    plan: WritePlan,
    shards: Mapping[str, torch.Tensor],
    ranks: Ranks,
    finish: Callable[[list[FileRecord]], Result],
) -> Result:
    """Write every rank's files and DCP's metadata. On rank 0, `finish` then seals and commits."""
    writer = _Writer(draft.local)

    def write_own() -> tuple[list[WriteResult], list[FileRecord]]:
        # A network filesystem may not show rank 0's new folder yet; making it again settles that.
        draft.local.mkdir(parents=True, exist_ok=True)
        results, records = [], []
        for file in plan.files:
            written = writer.write_data(file, _ShardLookup(shards)).wait()
            results += written
            records.append(draft.add(written[0].storage_data.relative_path, _part(file.items[0])))
        return results, records

    def write_rest(written: list[tuple[list[WriteResult], list[FileRecord]]]) -> Result:
        records = [record for _, records in written for record in records]
        _require_shared_storage(draft.path, records)
        assert plan.metadata is not None
        writer.finish(plan.metadata, [results for results, _ in written])
        return finish([*records, draft.add(METADATA, MODEL)])

    try:
        return ranks.reduce(f"save step {draft.step} in {draft.path.parent}", write_own, write_rest)
    except FlameError:
        # Every rank has stopped writing by now. On a full disk this gives the space back.
        store_of(draft.path).abandon(draft.path)
        raise


class _Writer(FileSystemWriter):
    def __init__(self, path: Path | str) -> None:
        # Copying ahead would open a CUDA stream, on device 0, from the background thread.
        # The store syncs the files that stay.
        super().__init__(path, per_thread_copy_ahead=0, sync_files=False)

    def storage_meta(self) -> StorageMeta:
        # Without DCP's random id and temporary path, equal checkpoints have equal checksums.
        return StorageMeta()


class _ShardLookup(DefaultSavePlanner):
    """Gives DCP's writer the local tensors, in place of a whole state dict."""

    def __init__(self, shards: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._shards = shards

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        shard = self._shards[index.fqn]
        if type(shard) is torch.Tensor:
            return shard.contiguous()
        # A subclass, such as float8's, would be pickled by name.
        plain = torch.empty(shard.shape, dtype=shard.dtype)
        plain.copy_(shard)
        return plain


def _part(item: WriteItem) -> str:
    return item.index.fqn.partition(".")[0]


def _is_empty_shard(item: WriteItem) -> bool:
    assert item.tensor_data is not None, f"{item.index.fqn} is not a tensor"
    return item.tensor_data.chunk.sizes.numel() == 0 < item.tensor_data.size.numel()


def _split_into_files(plan: SavePlan) -> list[SavePlan]:
    files: list[SavePlan] = []
    room = 0
    for item in plan.items:
        assert item.tensor_data is not None
        size = item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
        if not files or size > room or _part(item) != _part(files[-1].items[0]):
            files.append(SavePlan([]))
            room = FILE_BYTES
        files[-1].items.append(item)
        room -= size
    return files


def _require_shared_storage(draft: Location, records: list[FileRecord]) -> None:
    # A network filesystem's listing may lag, so what it lacks is looked up by name.
    for name in {record.name for record in records} - {path.name for path in draft.iterdir()}:
        if not (draft / name).exists():
            raise FlameError(
                f"Rank 0 cannot see {name}, which another rank wrote in {draft.parent}. Put "
                "job.dump_folder on storage that all nodes share, or checkpoint.folder on an "
                "object store."
            )


class Stager:
    """Holds host copies of a rank's shards, so that training goes on while they are written.

    It keeps its buffers between saves: fresh memory costs more to touch than to copy into.
    """

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self._copied: torch.cuda.Event | None = None
        self.shards: Shards = {}

    def stage(self, shards: Shards) -> None:
        for key, shard in shards.items():
            kept = self.shards.get(key)
            if kept is None or (kept.shape, kept.dtype) != (shard.shape, shard.dtype):
                pin = self._pinned and shard.is_cuda
                self.shards[key] = torch.empty(shard.shape, dtype=shard.dtype, pin_memory=pin)
            # The copies queue on the training stream, ahead of the next update of the weights.
            self.shards[key].copy_(shard, non_blocking=self._pinned)
        if self._pinned and any(shard.is_cuda for shard in shards.values()):
            self._copied = torch.cuda.Event()
            self._copied.record()

    def wait(self) -> None:
        """Wait until `shards` may be read: copies into pinned memory may still be under way."""
        if self._copied is not None:
            self._copied.synchronize()
