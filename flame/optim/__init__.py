"""Optimizers, the schedule and the step guard. flame's own optimizers register here."""

from typing import Any

from flame.plugins import OPTIMIZERS


@OPTIMIZERS.register("Adam")
@OPTIMIZERS.register("AdamW")
def build_adam(groups: list[dict[str, Any]], config: Any) -> Any:
    from flame.optim.adam import Adam

    return Adam(groups, config)


@OPTIMIZERS.register("Muon")
def build_muon(groups: list[dict[str, Any]], config: Any) -> Any:
    from flame.optim.muon import Muon

    return Muon(groups, config)
