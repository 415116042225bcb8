"""Hub datasets: one listing of a fixed commit, after which files are read like any URL."""

import json
import logging
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import xxhash
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers

from flame.data.sources.choosing import shards_or_rest
from flame.data.sources.listing import data_file
from flame.data.sources.retry import Unreachable
from flame.data.sources.spec import HUB_PREFIX, SourceSpec, file_format
from flame.data.sources.splits import card_configs, select_files
from flame.data.sources.storage import DataFile, Storage, cache_folder
from flame.data.threads import parallel_map
from flame.errors import FlameError, UserError
from flame.files import write_text_atomically

logger = logging.getLogger(__name__)

LISTING_VERSION = 1
_DOWNLOADS_AT_ONCE = 8


def list_hub_files(
    spec: SourceSpec,
    storage: Storage,
    streaming: bool | None,
    commit: str | None,
    with_media: bool = False,
) -> tuple[list[DataFile], str]:
    """The files and their commit. A resumed run gives its own, so new uploads do not reach it."""
    repo, _, revision = spec.dataset.removeprefix(HUB_PREFIX).partition("@")
    storage.headers = build_hf_headers(library_name="flame")
    listing = _listing(repo, commit or revision or "main", storage)
    commit, sizes = listing["commit"], listing["files"]
    assert commit is not None
    names = select_files(sorted(sizes), spec, listing["configs"], on_hub=True)
    names = shards_or_rest(names, with_media)
    formats = Counter(filter(None, map(file_format, names)))
    if not formats:
        raise UserError(
            f"{spec.name} has no data files (JSONL, JSON, Parquet, Arrow, CSV, TSV, text or tar) "
            "there. Check training.data_dir; datasets that need a loading script are not read."
        )
    # Like the datasets library: the commonest format is the data, and the rest describes it.
    kind = max(formats, key=lambda kind: (formats[kind], kind == "parquet", kind != "text"))
    where = {"repo_type": "dataset", "revision": commit}
    files = [
        data_file(hub.hf_hub_url(repo, name, **where), name, sizes[name])
        for name in names
        if file_format(name) == kind
    ]
    for file in files if streaming is not True or _is_offline() else []:
        cached = hub.try_to_load_from_cache(repo, file.name, **where)
        if isinstance(cached, str):
            file.location = cached
    missing = [file for file in files if "://" in file.location]
    if missing and _is_offline():
        raise UserError(f"HF_HUB_OFFLINE is set, but {missing[0].name} of {repo} is not cached.")
    if missing and streaming is False:
        gib = sum(file.size or 0 for file in missing) / 2**30
        logger.info("Downloading %d files (%.1f GiB) of %s.", len(missing), gib, spec.name)
        parallel_map(partial(_download, repo, commit, storage), missing, _DOWNLOADS_AT_ONCE)
    return files, commit


def _download(repo: str, commit: str, storage: Storage, file: DataFile) -> None:
    download = partial(hub.hf_hub_download, repo, file.name, repo_type="dataset", revision=commit)
    file.location = str(storage.retrier.call(f"{file.name} of {repo}", download))


def _listing(repo: str, revision: str, storage: Storage) -> dict[str, Any]:
    known = _read_listing(_listing_path(repo, revision))
    if known and (known["commit"] == revision or _is_offline()):
        return known
    if _is_offline():
        return _cached_snapshot(repo, revision)
    api, call = hub.HfApi(), partial(storage.retrier.call, f"the hub dataset {repo}")
    try:
        commit = call(lambda: api.dataset_info(repo, revision=revision, timeout=60).sha)
    except Unreachable:
        if not known:
            raise
        logger.warning("The hub cannot be reached; using the last listing of %s.", repo)
        return known
    except UserError as error:
        raise UserError(
            f"{repo} is neither a local path nor a hub dataset that you can read. {error} "
            "For a private or gated dataset, set HF_TOKEN."
        ) from error
    assert commit is not None
    listing = _read_listing(_listing_path(repo, commit))
    if listing is None:
        tree = partial(
            api.list_repo_tree, repo, recursive=True, revision=commit, repo_type="dataset"
        )
        entries = call(lambda: list(tree()))
        sizes = {entry.path: entry.size for entry in entries if hasattr(entry, "size")}
        card = ""
        if "README.md" in sizes:
            url = hub.hf_hub_url(repo, "README.md", repo_type="dataset", revision=commit)
            with storage.web.open_whole(url) as stream:
                card = stream.readall().decode(errors="replace")
        listing = _new_listing(commit, sizes, card_configs(card, repo))
    for path in (_listing_path(repo, commit), _listing_path(repo, revision)):
        with suppress(OSError):  # A read-only cache only makes the next start slower.
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text_atomically(path, json.dumps(listing, default=str))
    return listing


def _cached_snapshot(repo: str, revision: str) -> dict[str, Any]:
    """Offline, a dataset that was fetched by another tool is the files that it left."""
    try:
        folder = Path(
            hub.snapshot_download(
                repo, repo_type="dataset", revision=revision, local_files_only=True
            )
        )
    except OSError as error:
        raise UserError(
            f"HF_HUB_OFFLINE is set, and {repo} is not wholly cached. "
            "Run once with a network and training.streaming false."
        ) from error
    paths = [path for path in folder.rglob("*") if path.is_file()]
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}
    card = (folder / "README.md").read_text(errors="replace") if "README.md" in sizes else ""
    logger.warning("Offline: %s is taken to be the %d files in %s.", repo, len(sizes), folder)
    return _new_listing(folder.name, sizes, card_configs(card, repo))


def _new_listing(commit: str, sizes: dict[str, int], configs: list[Any]) -> dict[str, Any]:
    return {"version": LISTING_VERSION, "commit": commit, "files": sizes, "configs": configs}


def _read_listing(path: Path) -> dict[str, Any] | None:
    try:
        listing = json.loads(path.read_text())
    except (OSError, ValueError):
        return None
    if listing["version"] > LISTING_VERSION:
        raise FlameError(f"{path} was written by a newer flame. Upgrade, or delete that file.")
    return listing


def _listing_path(repo: str, revision: str) -> Path:
    key = xxhash.xxh3_128_hexdigest(f"{constants.ENDPOINT} {repo} {revision}".encode())
    return cache_folder() / "listings" / f"{key}.json"


def _is_offline() -> bool:
    return bool(constants.HF_HUB_OFFLINE)
