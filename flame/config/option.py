"""How a config key is declared: `option(default, help, ...)` as a field of a section.

A key that only some tasks can honour says which feature it `needs`, and the others refuse it. After
adding a key, renew the tables in docs/configuration.md from `python -m flame.config.reference`.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

# What a key or a command needs of a task. A task that does not name one refuses its keys.
Feature = Literal[
    "row_length",  # Rows of training.seq_len tokens.
    "packing",  # Several documents in a row.
    "token_shares",  # Sources that can be mixed by tokens.
    "record_stream",  # Data through the readers and lanes of flame.data.
    "transforms",
    "mock_data",
    "model_config",  # A transformers config that can be overridden.
    "model_library",
    "remote_code",
    "attention_kernels",
    "logits",
    "split_layers",  # Tensor and context parallelism.
    "pipeline",
    "experts",
    "multi_token",  # Extra layers that predict the tokens after the next.
    "float8",
    "lora",
    "roles",  # Parameters that are known as the embedding, the head, a branch's output and so on.
    "language_model",  # Text in, text out: what generate, eval, bench and plan take.
]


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
    # For a path on this machine, or else a name: ~ is expanded, and a URL is refused. The job
    # writes an output, and reads the others, of which a model's may be a run's own assets.
    local_path: Literal["model", "input", "output"] | None = None
    # In place of such a path, it may be an fsspec URL.
    or_url: bool = False
    # The feature that a task must have for the key to take effect. Keys that tasks read, and not
    # the engine, have to say so, if only by "any".
    needs: Feature | Literal["any"] | None = None


def option(default: Any, help: str, **rules: Any) -> Any:
    """A dataclass field for a config key. `rules` are the other fields of `Rules`."""
    metadata = {"rules": Rules(help, **rules)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)
