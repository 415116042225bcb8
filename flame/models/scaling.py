"""The rules of [scaling] and [init]: each parameter's initial value, rate, decay and epsilon.

The rules are CompleteP's (Dey et al., 2025). With w and d the multiples of the base's width and
depth, it divides the logits by w and each residual branch by d. A stock model has no such
multipliers, so each is *folded*: the parameters that it would multiply start that much smaller,
and take steps that are that much smaller.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flame.config.scaling import RoleSettings
from flame.errors import UserError
from flame.models.build import block_names
from flame.models.described import family_of
from flame.models.roles import described_outputs, parts_of
from flame.models.weights.initial import initial_weights
from flame.optim.groups import Scale
from flame.seeds import derive_seed


@dataclass(frozen=True)
class Initial:
    """How one parameter's initial value differs from that of the model's own rule."""

    # The std of a normal draw that takes the rule's place.
    std: float | None = None
    # Multiplies the value's distance from `origin`.
    factor: float = 1.0
    origin: float = 0.0


@dataclass(frozen=True)
class Scaling:
    """How each parameter starts and learns. One that is not named is left as it is."""

    initial: dict[str, Initial]
    scales: dict[str, Scale]

    def initial_weights(
        self, model: Any, wanted: Collection[str], seed: int, device: torch.device
    ) -> Iterator[tuple[str, Tensor]]:
        for name, value in initial_weights(model, wanted, seed, device):
            own = self.initial.get(name, Initial())
            if own.std is not None:
                draws = torch.Generator(device).manual_seed(derive_seed(seed, name, "init"))
                value = torch.empty_like(value).normal_(std=own.std, generator=draws)
            if own.factor != 1:
                value = (value - own.origin).mul_(own.factor).add_(own.origin)
            yield name, value


def plan_scaling(model: Any, job: RoleSettings) -> Scaling:
    if not job.keys:
        return Scaling({}, {})
    if (family := family_of(model)) is None:
        raise UserError(f"{job.keys[0]} cannot find this model's residual branches. Unset it.")
    config, init, parts = model.config.get_text_config(), job.init, parts_of(model)
    w = config.hidden_size / (job.scaling.base_width or config.hidden_size)
    d = len(block_names(model)) / (job.scaling.base_depth or len(block_names(model)))
    outputs = described_outputs(model, family)
    is_tied = not any(part.role == "head" for part in parts.values())
    gains = {f"{family.norm}.weight": 0.0} if is_tied else {}
    initial, scales = {}, {}
    for name, part in parts.items():
        role, std, factor, fold = part.role, None, 1.0, 1.0
        rate, muon_rate, gradient = 1.0, 1.0, 1 / w / (d if part.is_in_block else 1)
        if role == "embedding":
            std = init.embedding_std
        elif role == "head":
            std, fold = init.head_std, 1 / w
        elif role == "router":
            factor, rate, muon_rate, gradient = w**-0.5, 1 / w, 1 / w, gradient * w
        elif role == "hidden":
            std = init.hidden_gain and init.hidden_gain * part.fan_in**-0.5
            factor, rate, muon_rate = 1.0 if std else w**-0.5, 1 / w, w**-0.5
        if name in outputs:
            role, fold, factor = "output", 1 / d, factor * init.output_scale
        if name in gains:
            own = config.initializer_range
            head = own if init.head_std is None else init.head_std
            role, fold, factor = "head", 1 / w, head / (init.embedding_std or own)
        initial[name] = Initial(std, factor * fold)
        scales[name] = Scale(role, rate * fold, muon_rate * fold, gradient / fold)
    return Scaling(initial, scales)
