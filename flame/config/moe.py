"""Keeping a mixture's experts evenly loaded."""

from dataclasses import dataclass
from typing import Literal

from flame.config.option import option

Balance = Literal["auto", "global", "microbatch", "bias", "none"]


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    balance: Balance = option(
        "auto",
        "How experts are kept evenly loaded. Auto: bias if the router has one, else global.",
        needs="experts",
    )
    aux_loss_coef: float | None = option(
        None,
        "Weight of the balancing loss, under global or microbatch. Unset: the model config's.",
        at_least=0,
        needs="experts",
    )
    bias_update_rate: float = option(
        1e-3,
        "The routing bias's change a step, under bias. 0 freezes it.",
        at_least=0,
        needs="experts",
    )
    z_loss: float = option(
        0.0,
        "Weight of the squared log-sum-exp of the router's logits in the gradient.",
        at_least=0,
        needs="experts",
    )
