"""The registries of optimizers, data sources, transforms and tasks, and importing a user's code.

flame's own entries register in the same way as those of job.plugins.
"""

import importlib
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from flame.errors import UserError

Entry = TypeVar("Entry", bound=Callable[..., Any])


class Registry:
    """Things of one kind, by name. `reserved` are names that a user may not take."""

    def __init__(self, kind: str, *reserved: str) -> None:
        self.kind = kind
        self._entries: dict[str, Any] = {}
        self._builtin = set(reserved)

    def register(self, name: str) -> Callable[[Entry], Entry]:
        """A decorator that adds an entry. A user's name may be added again, as in a notebook."""
        if not isinstance(name, str) or not name.replace("-", "_").isidentifier():
            raise UserError(f'A {self.kind} is registered with a name of one word: ("my_name").')

        def add(entry: Entry) -> Entry:
            if getattr(entry, "__module__", "").startswith("flame."):
                self._builtin.add(name)
            else:
                _import_builtins()
                if name in self._builtin:
                    raise UserError(f"flame has a {self.kind} named {name}. Choose another name.")
            self._entries[name] = entry
            return entry

        return add

    def names(self) -> list[str]:
        _import_builtins()
        return list(self._entries)

    def spelling(self, name: str) -> str:
        """The registered name that differs from `name` only in case, or else `name` itself."""
        alike = [known for known in self.names() if known.lower() == name.strip().lower()]
        return name if name in alike or not alike else alike[0]

    def get(self, name: str, key: str) -> Any:
        """The entry of that name. `key` is the setting that gave it, for the error message."""
        if name not in self.names():
            known = (
                f"must be one of {', '.join(self.names())}" if self._entries else "has no choice"
            )
            raise UserError(
                f"{key} {known}, not {name}. To use your own {self.kind}, list the file that "
                "registers it in job.plugins."
            )
        return self._entries[name]


OPTIMIZERS, SOURCES = Registry("optimizer"), Registry("source", "mock", "list", "pipe", "megatron")
TRANSFORMS, TASKS = Registry("transform"), Registry("task")
# The user's files and packages that this process has imported.
imported_paths: set[Path] = set()


@cache
def _import_builtins() -> None:
    """Import flame's own entries. Each package in flame/tasks is a task, so none is listed."""
    tasks = pkgutil.iter_modules([str(Path(__file__).with_name("tasks"))])
    for name in ("optim", "data.sources.builtin", *(f"tasks.{task.name}" for task in tasks)):
        importlib.import_module(f"flame.{name}")


def plugin_path(plugin: str) -> Path | None:
    """The path of a plug-in that is given as a file, package or module name. None if missing."""
    if os.path.exists(plugin):
        return Path(plugin).resolve()
    try:
        spec = find_spec(plugin) if all(map(str.isidentifier, plugin.split("."))) else None
    except ImportError:
        spec = None
    if spec and spec.origin:
        return Path(spec.origin).resolve()
    # Ranks do not import from the working directory, though the user's own Python does.
    here = Path(*plugin.split("."), "__init__.py")
    candidates = (
        (here, here.parent.with_name(f"{here.parent.name}.py")) if plugin.strip(".") else ()
    )
    return next((path.resolve() for path in candidates if path.is_file()), None)


def import_plugins(plugins: tuple[str, ...]) -> None:
    for plugin in plugins:
        if (path := plugin_path(plugin)) is None:
            raise UserError(f"job.plugins: {plugin} is no file, package or module. Correct it.")
        import_path(str(path), "job.plugins")


def import_path(source: str, key: str) -> ModuleType:
    """Import a file or package by its path, which the setting `key` gives."""
    path = Path(source).expanduser().resolve()
    if path.name == "__init__.py":
        path = path.parent
    file = path / "__init__.py" if path.is_dir() else path
    if not file.is_file() or file.suffix != ".py" or "." in path.name.removesuffix(".py"):
        raise UserError(
            f"{key}: {source} is not importable. Give a NAME.py file, or a folder with "
            "an __init__.py; a name has no dots."
        )
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    if str(root) not in sys.path:
        sys.path.append(str(root))  # Last, so that the user's other files hide no library.
    imported_paths.add(path)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(".".join(parts))
    except Exception as error:
        raise UserError(f"{key}: importing {source} fails: {describe(error)}") from error
    if Path(module.__file__ or "").resolve() != file:
        raise UserError(
            f"{key}: the name {parts[0]} is taken by {module.__file__ or 'Python'}. "
            f"Rename {source}."
        )
    return module


def describe(error: Exception) -> str:
    """One line that describes an error in someone else's code, and where it arose."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        f for f in frames if "<" not in f.filename and f"{os.sep}torch{os.sep}" not in f.filename
    ]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    if isinstance(error, SyntaxError):
        place = ""  # Its text has the place.
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}{place}"
