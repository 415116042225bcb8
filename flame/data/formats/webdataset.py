"""WebDataset shards: neighbouring members of a tar that share a key make one sample."""

import io
import json
import lzma
import re
import zlib
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from flame.data.formats.blocks import END
from flame.data.formats.decoding import NOT_UTF8, UTF16_MARKS, clean_text, decompressed
from flame.data.formats.records import Malformed
from flame.data.formats.tar import BLOCK, Member, is_tar_header, skip, tar_members
from flame.data.sources.retry import Doubtful
from flame.data.sources.splits import is_ignored
from flame.data.sources.storage import DataFile, Storage
from flame.errors import Unreachable, UserError

_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bz2", b"\xfd7zXZ": "xz"}
_LITTER = re.compile(r"(^|/)(__MACOSX/|\.ipynb_checkpoints/|Thumbs\.db$|[Dd]esktop\.ini$)")


@dataclass(slots=True)
class ShardSample:
    key: str
    file: DataFile
    # By lower-case extension: all that follows the first dot of the base name.
    members: dict[str, bytes] = field(default_factory=dict)
    size: int = 0
    problem: str | None = None
    # Where the next sample begins in the decompressed tar, or END.
    following: int = END

    @property
    def shard(self) -> str:
        return str(self.file)

    def __str__(self) -> str:
        return f"{self.file}, sample {self.key}"

    def text(self, member: str) -> str | None:
        return clean_text(self._decoded(member), ends_file=True)

    def json(self) -> dict[str, Any]:
        try:
            fields = json.loads(self._decoded("json"), strict=False)
        except (ValueError, RecursionError) as error:
            raise Malformed(f"its .json is not JSON ({error})") from None
        if not isinstance(fields, dict):
            raise Malformed(f"its .json holds a {type(fields).__name__}, not an object")
        return fields

    def lacking(self, what: str, key: str, fields: Iterable[str] = ()) -> str:
        present = ", ".join([*(f".{name}" for name in self.members), *fields][:30])
        return (
            f"it has no {what} (there is {present}; set {key}, or put each sample's members side "
            "by side, as tar --sort=name does)"
        )

    def _decoded(self, member: str) -> str:
        content = self.members[member]
        try:
            return content.decode("utf-16" if content[:2] in UTF16_MARKS else "utf-8-sig")
        except UnicodeDecodeError:
            raise Malformed(NOT_UTF8) from None


Samples = Generator[ShardSample, None, None]


class Damaged(Exception):
    """The bytes that came are not a whole tar."""


class NoTar(Damaged, Doubtful):
    """Unlike a command's output that breaks off midway, this is seldom the network's doing."""


def shard_samples(storage: Storage, file: DataFile, largest: int, start: int = 0) -> Samples:
    """The samples from an offset on. After a failure, the shard is opened again at its place."""
    storage.size(file)
    retrier = storage.retrier
    samples: Samples | None = _read(storage, file, largest, start)

    def advance() -> ShardSample | None:
        nonlocal samples
        if samples is None:
            storage.look_again(file)  # It may have been still on its way.
        reading, samples = samples or _read(storage, file, largest, start), None
        try:
            sample = next(reading, None)
        except (EOFError, ValueError, OSError, zlib.error, lzma.LZMAError) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            kind = NoTar if file.has_ranges or not start else Damaged
            raise kind(str(error).strip().rstrip(".")) from error
        samples = reading
        return sample

    name = str(file)
    try:
        while sample := retrier.call(name, advance):
            start = sample.following
            yield sample
    except Unreachable as error:
        if not isinstance(error.__cause__, Damaged):
            raise
        raise UserError(
            f"{file} is damaged, cut short, or not a tar file: {error.__cause__} "
            f"(tries: {retrier.retries_for(error.__cause__) + 1}). Replace it, or leave it out."
        ) from error
    finally:
        if samples:
            samples.close()


def _read(storage: Storage, file: DataFile, largest: int, start: int) -> Samples:
    with storage.open(file) as stored, closing(_tar_stream(file, stored, start)) as stream:
        sample, first_name = None, ""
        for member in tar_members(stream, start, largest):
            folder, slash, base = member.name.removeprefix("./").rpartition("/")
            stem, _, extension = base.partition(".")
            if not (stem and extension) or _LITTER.search(member.name):
                continue
            if sample is None or sample.key != folder + slash + stem:
                if sample and not _is_note(sample, first_name):
                    sample.following = member.start
                    yield sample
                sample, first_name = ShardSample(folder + slash + stem, file), base
            _add(sample, extension.lower(), member, largest)
    # Only now is it known that the last sample is whole, and that a command has succeeded.
    if sample and not _is_note(sample, first_name):
        yield sample


def _tar_stream(file: DataFile, stored: io.BufferedReader, start: int) -> io.BufferedReader:
    """The compression is told by the first bytes, since a pipe has no name to tell it by."""
    head = stored.read(BLOCK)
    known = (name for magic, name in _MAGIC.items() if head.startswith(magic))
    compression = None if is_tar_header(head) else next(known, None)
    if stored.seekable():
        stored.seek(0 if compression else start)
        if not compression:
            return stored
    else:
        stored = io.BufferedReader(_Rewound(head, stored), 1 << 16)
    stream = decompressed(replace(file, compression=compression), stored)
    skip(stream, start)
    return stream


def _add(sample: ShardSample, extension: str, member: Member, largest: int) -> None:
    sample.size += member.size
    if sample.size > largest:
        limit = f"{largest / 2**20:g} MiB"
        sample.problem = f"the sample is larger than training.max_record_mib ({limit})"
        sample.members.clear()
    elif member.content is None:
        sample.problem = f"{member.name} is a link (pack with tar --dereference --hard-dereference)"
    elif extension in sample.members:
        sample.problem = f"it has two members that end in .{extension}"
    else:
        sample.members[extension] = member.content


def _is_note(sample: ShardSample, name: str) -> bool:
    """A README or licence that was packed with the samples."""
    is_text = len(sample.members) == 1 and sample.members.keys() <= {"md", "rst", "txt", "json"}
    return is_text and is_ignored(name)


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back."""

    def __init__(self, head: bytes, rest: io.BufferedReader) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        return self._head.readinto(buffer) or self._rest.readinto1(buffer)
