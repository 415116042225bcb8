"""Low-rank adapters."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from flame.config.option import option
from flame.errors import UserError


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    rank: int = option(
        0,
        "Train adapters of this rank, and freeze the model. 0: off.",
        at_least=0,
        at_most=2**16,
        needs="lora",
    )
    alpha: float | None = option(
        None, "An adapter's output is scaled by alpha / rank. Unset: the rank.", above=0
    )
    target_modules: str | None = option(
        None, "A regex for the linear layers to adapt. Unset: all those in the blocks."
    )
    export: Literal["adapter", "merged"] = option(
        "adapter", "Export a peft adapter, or a whole model with the adapters merged in."
    )

    @property
    def scale(self) -> float:
        return 1.0 if self.alpha is None else self.alpha / self.rank


def check_lora(config: LoraConfig) -> None:
    if not config.rank:
        return
    try:
        re.compile(config.target_modules or "")
    except re.error as error:
        raise UserError(
            f"lora.target_modules {config.target_modules!r} is not a regex: {error}. "
            "Write one such as 'q_proj|v_proj'."
        ) from None
    if find_spec("peft") is None:
        raise UserError("LoRA needs peft. Install it with pip install 'flame-pretrain[lora]'.")
