"""Hub datasets and hf:// paths, as the URLs of their files at one commit."""

import posixpath
import re
from collections import Counter
from urllib.parse import unquote

from flame.data.sources.choosing import shards_or_rest
from flame.data.sources.hub_files import HubFile
from flame.data.sources.hub_listing import declared_configs, file_sizes, find_commit
from flame.data.sources.listing import Found, data_file
from flame.data.sources.spec import HUB_PREFIX, SourceSpec, file_format
from flame.data.sources.splits import name_matcher, select_files, wanted_patterns
from flame.data.sources.storage import OWN_COMMIT, DataFile, Storage
from flame.errors import UserError

# More folders than this take fewer requests as one listing of the folder above them.
_MOST_FOLDERS = 8
_PATH = re.compile(r"([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?/?(.*)")


def list_hub_files(spec: SourceSpec, storage: Storage, with_media: bool = False) -> list[DataFile]:
    repo, _, revision = spec.dataset.removeprefix(HUB_PREFIX).partition("@")
    commit = _pinned(OWN_COMMIT, repo, revision, storage)
    configs = [] if spec.data_files or spec.data_dir else declared_configs(repo, commit, storage)
    sizes = _sizes_for(wanted_patterns(spec, configs), repo, commit, storage)
    names = shards_or_rest(select_files(sorted(sizes), spec, configs, on_hub=True), with_media)
    formats = Counter(filter(None, map(file_format, names)))
    if not formats:
        raise UserError(
            f"{spec.name} has no data files (JSONL, JSON, Parquet, Arrow, CSV, TSV, text or tar) "
            "there. Check training.data_dir; datasets that need a loading script are not read."
        )
    # Like the datasets library: the commonest format is the data, and the rest describes it.
    kind = max(formats, key=lambda kind: (formats[kind], kind == "parquet", kind != "text"))
    return [
        data_file(HubFile(repo, commit, name).url, name, sizes[name])
        for name in names
        if file_format(name) == kind
    ]


def find_on_hub(location: str, storage: Storage) -> tuple[Found, bool]:
    """The files of hf://datasets/OWNER/NAME[@REVISION]/PATH, and whether it names just one."""
    if not (match := _PATH.fullmatch(location.removeprefix(HUB_PREFIX))):
        raise UserError(f"{location} is not of the form {HUB_PREFIX}OWNER/NAME/PATH.")
    repo, revision, path = match[1], unquote(match[2] or ""), match[3]
    commit = _pinned(f"{repo}@{revision}", repo, revision, storage)
    root, rest = _split(path)
    sizes = {} if not rest else _sizes_for([path], repo, commit, storage)
    is_file = path in sizes
    if not is_file and not re.search(r"[*?\[]", path):
        root, path = path.rstrip("/"), posixpath.join(path, "**")
        sizes = _sizes_for([path], repo, commit, storage)
    return {
        name.removeprefix(root).lstrip("/"): (HubFile(repo, commit, name).url, sizes[name])
        for name in ([path] if is_file else filter(name_matcher(path), sizes))
    }, is_file


def _pinned(key: str, repo: str, revision: str, storage: Storage) -> str:
    """A resumed run brings its own commits, so new uploads do not reach it."""
    if key not in storage.commits:
        storage.commits[key] = find_commit(repo, revision or "main", storage)
    return storage.commits[key]


def _sizes_for(patterns: list[str], repo: str, commit: str, storage: Storage) -> dict[str, int]:
    """Of at least the files that may match."""
    folders: dict[str, bool] = {}
    for folder, rest in map(_split, patterns):
        folders[folder] = folders.get(folder) or "/" in rest or "**" in rest
    if len(folders) > _MOST_FOLDERS:
        folders = {posixpath.commonpath(list(folders)): True}
    sizes: dict[str, int] = {}
    for folder, deep in folders.items():
        sizes |= file_sizes(repo, commit, folder, deep, storage)
    return sizes


def _split(pattern: str) -> tuple[str, str]:
    """The folder that comes before any wildcard, and the rest."""
    folder = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
    return folder, pattern.removeprefix(folder).lstrip("/")
