"""Pre-tokenised shards: a manifest, and files of ids followed by each document's offset."""

import json
import mmap
import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from flame.data.formats.records import Document
from flame.data.indexed import IndexedSource
from flame.data.source import Identity
from flame.data.tokenizer import Tokenizer
from flame.errors import UserError
from flame.files import write_text_atomically

SHARDS_VERSION = 1
MANIFEST = "flame-shards.json"
SHARD_TOKENS = 1 << 30
# Each map holds a file descriptor, of which a process usually gets 1,024.
_OPEN_SHARDS = 256
_DOCUMENTS_MAPPED = 256
_SMALL_SHARD_BYTES = 16 << 20


def write_shards(
    folder: Path,
    documents: Iterable[np.ndarray],
    tokenizer: Tokenizer,
    shard_tokens: int = SHARD_TOKENS,
) -> dict[str, Any]:
    """The manifest comes last, so an unfinished folder is never taken for a dataset."""
    dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
    shards: list[dict[str, Any]] = []
    remaining = iter(documents)
    document = next(remaining, None)
    while document is not None:
        name, offsets, hasher = f"shard-{len(shards):05d}.tokens", [0], xxhash.xxh3_64()
        with open(folder / name, "wb", buffering=1 << 20) as file:
            while document is not None and offsets[-1] < shard_tokens:
                content = document.astype(dtype).tobytes()
                file.write(content)
                hasher.update(content)
                offsets.append(offsets[-1] + len(document))
                document = next(remaining, None)
            file.write(bytes(-file.tell() % 8))
            file.write(np.array(offsets, dtype="<i8").tobytes())
            file.flush()
            os.fsync(file.fileno())
        counts = {"documents": len(offsets) - 1, "tokens": offsets[-1]}
        shards.append({"file": name, **counts, "digest": hasher.hexdigest()})
    manifest = {
        "version": SHARDS_VERSION,
        "tokenizer": {"name": tokenizer.name, "fingerprint": tokenizer.fingerprint},
        "dtype": dtype,
        "shards": shards,
    }
    write_text_atomically(folder / MANIFEST, json.dumps(manifest, indent=1) + "\n")
    return manifest


class ShardSource(IndexedSource):
    is_ready = True

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        manifest = _read_manifest(folder)
        if manifest["tokenizer"]["fingerprint"] != tokenizer.fingerprint:
            raise UserError(
                f"{folder} was tokenised with {manifest['tokenizer']['name']}, and "
                f"{tokenizer.name} gives other ids. Set model.tokenizer_path to the former, or "
                "run flame data tokenize again."
            )
        self._folder, self._shards = folder, manifest["shards"]
        self._dtype = np.dtype(manifest["dtype"])
        self._firsts = np.cumsum([0, *(shard["documents"] for shard in self._shards)])
        self._touched: list[mmap.mmap] = []
        self._arrays = lru_cache(_OPEN_SHARDS)(self._map)
        files = [
            [shard["file"], self._checked_size(shard), shard["digest"]] for shard in self._shards
        ]
        self.identity = Identity(
            xxhash.xxh3_64_hexdigest(json.dumps(files).encode()),
            units=int(self._firsts[-1]),
            file_count=len(files),
            total_bytes=sum(size for _, size, _ in files),
            files=files[:256],
        )

    def fetch(self, numbers: np.ndarray) -> Iterator[Document]:
        shards = np.searchsorted(self._firsts, numbers, side="right") - 1
        inside = numbers - self._firsts[shards]
        # With a copy, a waiting lane does not keep its shard open.
        must_copy = len(self._shards) > _OPEN_SHARDS
        for shard, number in zip(shards.tolist(), inside.tolist(), strict=True):
            mapped, tokens, offsets = self._arrays(shard)
            if len(mapped) > _SMALL_SHARD_BYTES:
                self._touched.append(mapped)
                if len(self._touched) > _DOCUMENTS_MAPPED:
                    self._release_pages()
            document = tokens[offsets[number] : offsets[number + 1]]
            yield document.copy() if must_copy else document

    def _release_pages(self) -> None:
        """Else the process's page tables would grow with the corpus. The page cache keeps them."""
        touched, self._touched = self._touched, []
        for mapped in set(touched):
            mapped.madvise(mmap.MADV_DONTNEED)

    def _map(self, index: int) -> tuple[mmap.mmap, np.ndarray, memoryview]:
        shard = self._shards[index]
        with open(self._folder / shard["file"], "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.madvise(mmap.MADV_RANDOM)  # Reading ahead would fetch other documents.
        tokens = np.frombuffer(mapped, self._dtype, shard["tokens"])
        return mapped, tokens, memoryview(mapped)[self._token_bytes(shard) :].cast("q")

    def _token_bytes(self, shard: dict[str, Any]) -> int:
        return -(-shard["tokens"] * self._dtype.itemsize // 8) * 8

    def _checked_size(self, shard: dict[str, Any]) -> int:
        path = self._folder / shard["file"]
        expected = self._token_bytes(shard) + 8 * (shard["documents"] + 1)
        if not path.is_file() or path.stat().st_size != expected:
            raise UserError(f"{path} is missing or not of {expected} bytes. Copy it again.")
        return expected


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_text(encoding="utf-8-sig"))
        version = manifest["version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read {path} ({error}). Run flame data tokenize again.") from error
    if version > SHARDS_VERSION:
        raise UserError(
            f"{folder} has shards of version {version}, and this flame reads up to "
            f"{SHARDS_VERSION}. Upgrade flame."
        )
    if "parts" in manifest:
        folders = ",".join(str(folder / part) for part in manifest["parts"])
        raise UserError(f"{folder} holds several sources. Set training.dataset to {folders}.")
    return manifest
