"""What can be said of a tokenizer's files before launch."""

import os
import re
from pathlib import Path

from flame.errors import UserError
from flame.files import is_same_file


def check_tokenizer(path: str) -> None:
    name = tiktoken_name(path)
    pattern = r"\w+" if name != path else r"\w[\w.-]*(/\w[\w.-]*)?"
    if not re.fullmatch(pattern, name) and not os.path.exists(os.path.expanduser(name)):
        raise UserError(
            f"model.tokenizer_path: {name} does not exist. Give a hub id, a folder with "
            "tokenizer files, bytes, or tiktoken:NAME_OR_FILE."
        )
    if name == path:
        check_tokenizer_file(Path(path).expanduser())


def tiktoken_name(path: str) -> str:
    return re.sub(r"^tiktoken:(plain:)?", "", path)


def check_tokenizer_file(path: Path) -> None:
    """transformers loads a file's whole folder, where tokenizer.json goes before all others."""
    first = path.parent / "tokenizer.json"
    is_other = path.is_file() and path.name != "tokenizer_config.json"
    if is_other and first.is_file() and not is_same_file(path, first):
        raise swapped_file_error(path)


def swapped_file_error(path: Path) -> UserError:
    return UserError(
        f"The tokenizer is given as {path}, but transformers would load another file of that "
        "folder in its place. If that one is meant, name the folder. Otherwise put this file in a "
        "folder of its own, under its usual name (such as tokenizer.json) and with a "
        "tokenizer_config.json; or, if it is a ranks file, give it as tiktoken:FILE."
    )
