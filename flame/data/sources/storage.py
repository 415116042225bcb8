"""The bytes of data files, wherever they are."""

import io
import os
import shutil
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import xxhash

from flame.data.sources.choosing import is_metadata_name
from flame.data.sources.pipes import PipeFile
from flame.data.sources.retry import Closed, Retrier, changed_error
from flame.data.sources.spec import SHARD_FORMAT, is_url, without_secrets
from flame.errors import FlameError, UserError

if TYPE_CHECKING:
    from flame.data.sources.web import WebClient

# Pairs of offsets, in a file's clean copy and in the file, from its first line to its last's end.
Marks = list[list[int]]


# By file system, the field of a file's details that changes when it is written again.
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "created")


def has_changed(before: os.stat_result, now: os.stat_result) -> bool:
    """A new link alone changes the ctime, and some network file systems alone the inode."""
    is_replaced = before.st_ino != now.st_ino and before.st_ctime_ns != now.st_ctime_ns
    return is_replaced or (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns)


@dataclass(slots=True, eq=False)
class DataFile:
    location: str
    # The path within its source, which stays the same when the source is moved.
    name: str
    format: str
    compression: str | None = None
    size: int | None = None
    # Still true once it is downloaded, so that the rows do not depend on what is cached.
    remote: bool = False
    has_ranges: bool = True
    # What prints the file. Only an entry of the config or of a local list sets it, never a name.
    command: str | None = None
    # Found by a survey: its size without untidy line ends and unread columns.
    clean_size: int | None = None
    marks: Marks = field(default_factory=list)
    # Of a local file, when it was listed or first read.
    seen: os.stat_result | None = None

    def require_unchanged(self, now: os.stat_result) -> None:
        self.seen = self.seen or now
        if has_changed(self.seen, now):
            raise changed_error(self)

    @property
    def extent(self) -> int:
        """The size by which it is cut into units."""
        return (self.size or 0) if self.clean_size is None else self.clean_size

    @property
    def is_metadata(self) -> bool:
        return is_metadata_name(self.name)

    def __str__(self) -> str:
        return without_secrets(self.location)


class Storage:
    def __init__(self, retrier: Retrier) -> None:
        self.retrier = retrier
        self.headers: dict[str, str] = {}
        self._web: WebClient | None = None
        self._pipes: WeakSet[PipeFile] = WeakSet()
        self._guard = threading.Lock()
        self._versions: dict[str, Any] = {}

    def size(self, file: DataFile) -> int:
        """Looked up on first use. 0 for a server that gives neither a length nor ranges."""
        if file.size is None:
            self.look_again(file)
        return file.size or 0

    def look_again(self, file: DataFile) -> None:
        if file.command is not None:
            return
        if _is_web(file.location):
            size, file.has_ranges = self.web.inspect(file.location)
            file.size = size or 0
        elif is_url(file.location):
            details = self.call(file.location, "info")
            if details["type"] == "directory":  # Its size of 0 would pass for an empty file.
                raise UserError(f"{file} is a folder. Write it with a / at its end.")
            file.size = details.get("size")
            self.note_version(file.location, details)
        else:
            file.size = os.stat(file.location).st_size

    def read(self, file: DataFile, start: int, end: int) -> bytes:
        size = self.size(file)
        if not file.has_ranges:
            with self.open(file) as stream:
                return stream.read(end)[start:]
        end = min(end, size)
        if start >= end:
            return b""
        if _is_web(file.location):
            return self.web.read(file.location, start, end, size)
        if is_url(file.location):
            content = self.call(file.location, "cat_file", start=start, end=end)
            if self.note_version(file.location, self.call(file.location, "info")):
                raise changed_error(file)
        else:
            with open(file.location, "rb", buffering=0) as local:
                content = os.pread(local.fileno(), end - start, start)
                file.require_unchanged(os.fstat(local.fileno()))
        if len(content) != end - start:
            raise changed_error(file)
        return content

    def note_version(self, url: str, details: dict[str, Any]) -> bool:
        """Whether a remote file's is another than when it was first seen."""
        version = next((details[name] for name in _VERSION_FIELDS if name in details), None)
        return version is not None and self._versions.setdefault(url, version) != version

    def open(self, file: DataFile) -> io.BufferedReader:
        """For reading from start to end. With ranges, it holds nothing open between reads."""
        if file.command is not None:
            return io.BufferedReader(self._run(file.command), 1 << 16)
        self.size(file)
        raw = RangeFile(self, file) if file.has_ranges else self.web.open_whole(file.location)
        is_bulky = is_url(file.location) or file.format == SHARD_FORMAT
        return io.BufferedReader(raw, 1 << 20 if is_bulky else 1 << 16)

    def download(self, file: DataFile) -> None:
        """Copy a remote file into the cache, once for all ranks that share the disk."""
        from filelock import FileLock

        target = self._download_path(file)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{target}.lock"):
                if not target.exists():
                    partial = target.with_suffix(".partial")
                    with self.open(file) as source, partial.open("wb") as copy:
                        shutil.copyfileobj(source, copy, 16 << 20)
                        copy.flush()
                        os.fsync(copy.fileno())
                    partial.replace(target)
        except OSError as error:
            raise FlameError(f"Cannot download {file} to {target.parent}: {error}") from error
        self.use_download(file)

    def use_download(self, file: DataFile) -> None:
        if (target := self._download_path(file)).exists():
            file.location, file.size, file.has_ranges = str(target), target.stat().st_size, True

    def call(self, url: str, method: str, **options: Any) -> Any:
        """A method of the URL's fsspec file system, with retries."""
        system, path = filesystem(url)
        action = getattr(system, method)
        return self.retrier.call(without_secrets(url), lambda: action(path, **options))

    @property
    def web(self) -> "WebClient":
        with self._guard:
            if self._web is None:
                from flame.data.sources.web import WebClient

                self._web = WebClient(self.retrier, self.headers)
            return self._web

    def close(self) -> None:
        if self._web is not None:
            self._web.close()
        with self._guard:
            for pipe in list(self._pipes):
                pipe.kill()

    def _run(self, command: str) -> PipeFile:
        with self._guard:
            if self.retrier.closed.is_set():
                raise Closed
            self._pipes.add(pipe := PipeFile(command))
        return pipe

    def _download_path(self, file: DataFile) -> Path:
        key = xxhash.xxh3_128_hexdigest(f"{file.location} {self.size(file)}".encode())
        return cache_folder() / "downloads" / key


class RangeFile(io.RawIOBase):
    def __init__(self, storage: Storage, file: DataFile) -> None:
        self._storage, self._file, self._position = storage, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._storage.size(self._file))[whence]
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        end = self._storage.size(self._file) if size < 0 else self._position + size
        content = self._storage.read(self._file, self._position, end)
        self._position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


def filesystem(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    try:
        # Without a listings cache, a file that has changed shows its new size.
        return url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        cure = " Install flame-pretrain[s3]." if url.startswith("s3://") else ""
        raise UserError(f"Cannot read {without_secrets(url)}: {error}.{cure}") from error


def cache_folder() -> Path:
    """Beside the Hugging Face cache, which clusters already point at a large disk."""
    base = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    return Path(os.environ.get("HF_HOME") or f"{base}/huggingface").expanduser() / "flame"


def _is_web(location: str) -> bool:
    return location.startswith(("http://", "https://"))
