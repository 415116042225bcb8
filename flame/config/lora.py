"""Low-rank adapters."""

from dataclasses import dataclass
from typing import Literal

from flame.config.option import option


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    rank: int = option(0, "Train adapters of this rank, and freeze the model. 0: off.", at_least=0)
    alpha: float | None = option(
        None, "An adapter's output is scaled by alpha / rank. Unset: the rank.", above=0
    )
    target_modules: str | None = option(
        None, "A regex for the linear layers to adapt. Unset: all those in the blocks."
    )
    export: Literal["adapter", "merged"] = option(
        "adapter", "Export a peft adapter, or a whole model with the adapters merged in."
    )
