"""The corpus that needs no download: the running Python's own documentation and source."""

import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from flame.errors import UserError

DOCUMENT_CHARACTERS = 3000
# Tests, tables of characters, installed packages, and parts that only some builds have.
_LEFT_OUT = {
    *("test", "tests", "encodings", "site-packages", "dist-packages", "pydoc_data", "ensurepip"),
    *("idlelib", "lib2to3", "distutils", "tkinter", "turtledemo", "venv", "__pycache__"),
}


def builtin_documents() -> list[str]:
    texts = [*_documentation(), *_source_files()]
    if not texts:
        raise UserError("This Python has no standard library source. Set training.dataset.")
    return [document for text in texts for document in _cut_at_paragraphs(text)]


def _documentation() -> list[str]:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        return []
    return [topics[name] for name in sorted(topics)]


def _source_files() -> Iterator[str]:
    for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = sorted(
            name for name in folders if name.isidentifier() and name not in _LEFT_OUT
        )
        for name in sorted(names):
            # These two describe one installation, and would differ between equal nodes.
            if name.endswith(".py") and not name.startswith(("_sysconfigdata", "sitecustomize")):
                yield Path(folder, name).read_text(encoding="utf-8", errors="replace")


def _cut_at_paragraphs(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = text.find("\n\n", start + DOCUMENT_CHARACTERS) + 1 or len(text)
        if document := text[start:end].lstrip("\n"):
            yield document
        start = end
