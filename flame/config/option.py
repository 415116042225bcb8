"""How a config key is declared."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Rules:
    """A key's help text and range. For a list, the range applies to each entry."""

    help: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    # False for a list whose entries hold commas of their own, such as shell lines.
    split_at_commas: bool = True
    # A path on this machine, or else a name: ~ is expanded, and a URL is refused.
    local_path: bool = False


def option(default: Any, help: str, **rules: Any) -> Any:
    metadata = {"rules": Rules(help, **rules)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)
