"""A hub tokenizer's files, which one rank fetches for all: the hub limits requests."""

import os
import tempfile
from pathlib import Path

# The largest tokenizers have half of this. Weights may lie beside them.
_LARGEST_FILE = 64 << 20
_folders: dict[str, tempfile.TemporaryDirectory[str]] = {}

Files = dict[str, bytes]


def is_on_hub(path: str) -> bool:
    is_local = os.path.exists(os.path.expanduser(path))
    return not (is_local or path in ("", "bytes") or path.startswith("tiktoken:"))


def cached_files(repo: str) -> Files:
    """What loading the tokenizer has left in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    names = ("tokenizer_config.json", "tokenizer.json", "config.json")
    found = (try_to_load_from_cache(repo, name) for name in names)
    folder = Path(next(path for path in found if isinstance(path, str))).parent
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    wanted = (path for path in paths if path.is_file() and path.stat().st_size <= _LARGEST_FILE)
    return {str(path.relative_to(folder)): path.read_bytes() for path in wanted}


def keep_copy(repo: str, files: Files) -> None:
    """From now on, this process loads the tokenizer from these."""
    folder = _folders[repo] = tempfile.TemporaryDirectory(prefix="flame-tokenizer-")
    for name, content in files.items():
        (path := Path(folder.name, name)).parent.mkdir(exist_ok=True)
        path.write_bytes(content)


def copy_of(repo: str) -> str | None:
    return _folders[repo].name if repo in _folders else None
