"""The sections that carry a recipe from one model size to another, and set its initial weights."""

from dataclasses import dataclass, field
from typing import Any

from flame.config.option import option


def role_rate(parameters: str) -> Any:
    """Declare the key that multiplies the learning rate of one role's parameters."""
    return option(1.0, f"Multiplies the learning rate of {parameters}.", at_least=0, needs="roles")


def role_decay(parameters: str) -> Any:
    """Declare the key that gives one role's weight decay."""
    meaning = f"The weight decay of {parameters}. Unset: weight_decay."
    return option(None, meaning, at_least=0, needs="roles")


@dataclass(frozen=True, kw_only=True)
class ScalingConfig:
    base_width: int | None = option(
        None,
        "The hidden size at which the rates were tuned. Rates, decay, epsilon and initial weights "
        "are scaled from it.",
        at_least=1,
        at_most=2**20,
        needs="roles",
    )
    base_depth: int | None = option(
        None,
        "The number of layers at which the rates were tuned.",
        at_least=1,
        at_most=10_000,
        needs="roles",
    )


@dataclass(frozen=True, kw_only=True)
class InitConfig:
    embedding_std: float | None = option(
        None, "The embedding's initial std. Unset: the model's own rule.", above=0, needs="roles"
    )
    head_std: float | None = option(
        None,
        "The head's initial std, at the base size. Unset: the model's own rule.",
        at_least=0,
        needs="roles",
    )
    hidden_gain: float | None = option(
        None,
        "Start the blocks' matrices at a std of this / sqrt(fan-in). Unset: the model's own rule.",
        above=0,
        needs="roles",
    )
    output_scale: float = option(
        1.0,
        "Multiplies the initial weights that end each residual branch. 0: blocks start as the "
        "identity.",
        at_least=0,
        needs="roles",
    )


@dataclass(frozen=True)
class RoleSettings:
    """What a job asks of its model's parameters by their roles."""

    scaling: ScalingConfig = field(default_factory=ScalingConfig)
    init: InitConfig = field(default_factory=InitConfig)
    # The names of all such keys that are set, with the optimizer's.
    keys: tuple[str, ...] = ()
