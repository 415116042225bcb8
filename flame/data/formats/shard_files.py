"""Writing and checking shards: a manifest, and files of ids followed by each document's offset."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock, Timeout

from flame.data.sources.spec import SHARDS_MANIFEST
from flame.data.sources.storage import cache_folder
from flame.data.tokenizers.tokenizer import Tokenizer
from flame.errors import UserError
from flame.files import write_text_atomically

logger = logging.getLogger(__name__)

# Version 2 has signed ids, for loss masks. Shards without any are written as version 1.
SHARDS_VERSION = 2
SIGNED = "<i4"
SHARD_TOKENS = 1 << 30
# Smaller sets are checked at every start, which takes less than a second.
REMEMBERED_FROM_BYTES = 256 << 20
_READ_BYTES = 8 << 20

Shard = dict[str, Any]


def token_bytes(shard: Shard, dtype: np.dtype) -> int:
    return -(-shard["tokens"] * dtype.itemsize // 8) * 8


def write_shards(
    folder: Path,
    documents: Iterable[np.ndarray],
    tokenizer: Tokenizer,
    shard_tokens: int = SHARD_TOKENS,
) -> dict[str, Any]:
    """The manifest comes last, so an unfinished folder is never taken for a dataset."""
    dtype, remaining = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4", iter(documents)
    shards, masked = _write_files(folder, remaining, dtype, shard_tokens)
    if masked is not None:
        paths = [(folder / shard["file"]).rename(folder / f".{shard['file']}") for shard in shards]
        earlier = [_read_once(*pair, np.dtype(dtype)) for pair in zip(paths, shards, strict=True)]
        dtype = SIGNED
        shards, _ = _write_files(folder, chain(*earlier, [masked], remaining), dtype, shard_tokens)
    manifest = {
        "version": SHARDS_VERSION if dtype == SIGNED else 1,
        "tokenizer": tokenizer.describe(),
        "dtype": dtype,
        "shards": shards,
    }
    write_text_atomically(folder / SHARDS_MANIFEST, json.dumps(manifest, indent=1) + "\n")
    return manifest


def _write_files(
    folder: Path, documents: Iterator[np.ndarray], dtype: str, shard_tokens: int
) -> tuple[list[Shard], np.ndarray | None]:
    """Also gives the document that it stopped at, if the dtype cannot hold that one's mask."""

    def fits(document: np.ndarray) -> bool:
        return dtype == SIGNED or document.min() >= 0

    shards: list[Shard] = []
    document = next(documents, None)
    while document is not None and fits(document):
        name, offsets, hasher = f"shard-{len(shards):05d}.tokens", [0], xxhash.xxh3_64()
        with open(folder / name, "wb", buffering=1 << 20) as file:
            while document is not None and offsets[-1] < shard_tokens and fits(document):
                content = document.astype(dtype).tobytes()
                file.write(content)
                hasher.update(content)
                offsets.append(offsets[-1] + len(document))
                document = next(documents, None)
            file.write(bytes(-file.tell() % 8))
            file.write(np.array(offsets, dtype="<i8").tobytes())
            file.flush()
            os.fsync(file.fileno())
        counts = {"documents": len(offsets) - 1, "tokens": offsets[-1]}
        shards.append({"file": name, **counts, "digest": hasher.hexdigest()})
    return shards, document


def _offsets(path: Path, shard: Shard, dtype: np.dtype) -> np.ndarray:
    return np.fromfile(path, "<i8", offset=token_bytes(shard, dtype))


def _read_once(path: Path, shard: Shard, dtype: np.dtype) -> Iterator[np.ndarray]:
    with open(path, "rb") as file:
        for start, end in pairwise(_offsets(path, shard, dtype).tolist()):
            yield np.frombuffer(file.read((end - start) * dtype.itemsize), dtype)
    path.unlink()


def verify_shards(folder: Path, shards: list[Shard], dtype: np.dtype) -> None:
    """Ranks that share a cache folder share the work, and a file that passed is not read again."""
    size, notes = sum(token_bytes(shard, dtype) for shard in shards), cache_folder() / "verified"
    if size < REMEMBERED_FROM_BYTES or not _is_writable(notes):
        for shard in shards:
            _verify(folder / shard["file"], shard, dtype)
        return
    passed = [notes / _stamp(folder / shard["file"], shard) for shard in shards]
    if unchecked := sum(not note.exists() for note in passed):
        logger.info("Checking %d shards in %s against their digests, once.", unchecked, folder)
    # First those that no other rank is at, and then waiting for the rest.
    for patience in (0, -1):
        for shard, note in zip(shards, passed, strict=True):
            if note.exists():
                continue
            try:
                with FileLock(f"{note}.lock", timeout=patience):
                    if not note.exists():
                        _verify(folder / shard["file"], shard, dtype)
                        note.touch()
            except Timeout:
                continue


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


def _stamp(path: Path, shard: Shard) -> str:
    now = path.stat()
    facts = [str(path.resolve()), shard, now.st_mtime_ns, now.st_ctime_ns]
    return xxhash.xxh3_64_hexdigest(json.dumps(facts).encode())


def _verify(path: Path, shard: Shard, dtype: np.dtype) -> None:
    hasher, size = xxhash.xxh3_64(), shard["tokens"] * dtype.itemsize
    with open(path, "rb", buffering=0) as file:
        while block := file.read(min(_READ_BYTES, size - file.tell())):
            hasher.update(block)
    # The digest is of the ids alone. No document is empty.
    offsets = _offsets(path, shard, dtype)
    is_in_order = (offsets[0], offsets[-1]) == (0, shard["tokens"]) and (np.diff(offsets) > 0).all()
    if hasher.hexdigest() != shard["digest"] or not is_in_order:
        raise UserError(
            f"{path} is damaged: it does not match its manifest's digest. Copy it again, or run "
            "flame data tokenize again."
        )
