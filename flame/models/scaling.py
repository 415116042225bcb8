"""The rules of [scaling] and [init]: each parameter's initial value, rate, decay and epsilon.

The rules are CompleteP's (Dey et al., 2025). With w and d the multiples of the base's width and
depth, it divides the logits by w and each residual branch by d. A stock model has no such
multipliers, so each is *folded*: the parameters that it would multiply start that much smaller,
and take steps that are that much smaller.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from flame.config.scaling import RoleSettings
from flame.errors import UserError
from flame.models.check.copies import ModelCopies
from flame.models.check.shrink import narrow
from flame.models.described import family_of
from flame.models.libraries import package_of
from flame.models.roles.growth import depth_powers, set_depth, width_powers
from flame.models.roles.parts import NoRole, Part, decoder_blocks, parts_of
from flame.models.roles.probes import Multipliers, Probe
from flame.models.weights.initial import initial_weights
from flame.optim.groups import Role, Scale
from flame.plugins import describe
from flame.seeds import derive_seed

WIDTH, DEPTH = "scaling.base_width", "scaling.base_depth"
# What transformers' own rule falls back on.
DEFAULT_STD = 0.02
# The keys that would do nothing in a model without some role, and how to say that it has none.
_KEYS_OF_ONE_ROLE: dict[str, tuple[Role, str]] = {
    "optimizer.router_lr_scale": ("router", "it has no router"),
    "optimizer.vector_lr_scale": ("vector", "it has no gains or biases"),
    "optimizer.head_weight_decay": ("head", "a tied head takes optimizer.embedding_weight_decay"),
}


class RoleRefusal(UserError):
    """A model cannot take a key that goes by its parameters' roles."""

    def __init__(self, fault: str, cure: str = "") -> None:
        super().__init__(f"{fault} {cure}".rstrip())
        self.fault = fault


@dataclass(frozen=True)
class Initial:
    """How one parameter's initial value differs from that of the model's own rule."""

    # The std of a normal draw that takes the rule's place.
    std: float | None = None
    # Multiplies the value's distance from `origin`.
    factor: float = 1.0
    origin: float = 0.0

    def apply(self, value: Tensor, seed: int, name: str) -> Tensor:
        """The initial value of the parameter `name`, to which the model's rule gave `value`."""
        if self.std is not None:
            draws = torch.Generator(value.device).manual_seed(derive_seed(seed, name, "init"))
            value = torch.empty_like(value).normal_(std=self.std, generator=draws)
        if self.factor == 1:
            return value
        return (value - self.origin).mul_(self.factor).add_(self.origin)


@dataclass(frozen=True)
class Scaling:
    """How each parameter starts and learns, by stored name. Any other is left as it is."""

    initial: dict[str, Initial] = field(default_factory=dict)
    scales: dict[str, Scale] = field(default_factory=dict)
    # The multiples of the base's width and depth.
    width: float = 1.0
    depth: float = 1.0

    def initial_weights(
        self, model: Any, wanted: Collection[str], seed: int, device: torch.device
    ) -> Iterator[tuple[str, Tensor]]:
        for name, value in initial_weights(model, wanted, seed, device):
            yield name, self.initial.get(name, Initial()).apply(value, seed, name)

    def in_words(self) -> str:
        """What is scaled by how much, for the log."""
        w, d = self.width, self.depth
        changes = [
            f"hidden matrices start at {w**-0.5:.3g}x, with rates of {1 / w:.3g}x under Adam and "
            f"{w**-0.5:.3g}x under Muon; the logits start and learn at {1 / w:.3g}x"
        ] * (w != 1)
        changes += [f"each residual branch starts and learns at {1 / d:.3g}x"] * (d != 1)
        listed = "; ".join(changes) or "nothing changes"
        return f"Scaling to {w:.3g}x the base's width and {d:.3g}x its depth: {listed}."


def plan_scaling(model: Any, settings: RoleSettings, copies: Callable[[], ModelCopies]) -> Scaling:
    """Apply the settings to a model on meta. Only what they depend on is probed for."""
    return _Rules(model, settings, copies).scaling() if settings.keys else Scaling()


class _Rules:
    """The rules for one model, with what they need to know of it."""

    def __init__(
        self, model: Any, settings: RoleSettings, copies: Callable[[], ModelCopies]
    ) -> None:
        self._model, self._copies, self._init = model, copies, settings.init
        self._config, self._parts = model.config.get_text_config(), parts_of(model)
        # Tests vouch for what a library's model's Family says, so no probe runs.
        self._package = package_of(type(model))
        self._family = family_of(model) if self._package in ("transformers", "fla") else None
        self._blocks, base = decoder_blocks(model), settings.scaling
        self._w = self._config.hidden_size / base.base_width if base.base_width else 1.0
        self._d = len(self._blocks) / base.base_depth if base.base_depth else 1.0
        idle = {WIDTH: self._w == 1, DEPTH: self._d == 1 and len(self._blocks) > 0}
        self._keys = [key for key in settings.keys if not idle.get(key)]

    def _find(self, keys: Collection[str], find: Callable[[], Any], unneeded: Any) -> Any:
        """Return `find()` if one of the `keys` is in effect, and refuse those if it fails."""
        if not (asked := [key for key in self._keys if key in keys]):
            return unneeded
        try:
            return find()
        except Exception as error:  # Any model may refuse, in a way of its own.
            reason = error if isinstance(error, NoRole) else f"a probe fails: {describe(error)}"
            raise RoleRefusal(
                f"This {self._model.config.model_type} model cannot take {' or '.join(asked)}: "
                f"{reason}.",
                f"Unset {'them' if asked[1:] else 'it'}, also in job.extends' files.",
            ) from error

    @cached_property
    def _probe(self) -> Probe:
        return Probe(self._copies().model(None))

    def _outputs(self) -> Multipliers:
        if family := self._family:
            paths = (f"{block}.{path}" for block in self._blocks for path in family.row_split)
            ends = tuple(f"{path}." for path in paths)
            return {name: 0.0 for name in self._parts if name.startswith(ends)}
        layers = getattr(self._config, "decoder_layers", self._config.num_hidden_layers)
        if layers != len(self._blocks):
            raise NoRole(f"its {layers} layers are not as many blocks with weights of their own")
        return self._probe.outputs(self._model)

    def _final_gains(self) -> Multipliers:
        """The parameters that stand in for a tied head, whose matrix must stay the embedding's."""
        if any(part.role == "head" for part in self._parts.values()):
            return {}
        head = getattr(self._model.get_output_embeddings(), "weight", None)
        if head is not self._model.get_input_embeddings().weight:
            raise NoRole("its head is no linear layer")
        if self._family:
            return {f"{self._family.norm}.weight": 0.0}
        parts = self._parts.items()
        return self._probe.final_gains(
            {name for name, part in parts if part.role == "vector" and not part.is_in_block}
        )

    def _embedding_multiplier(self) -> tuple[float, float]:
        return (1.0, 0.0) if self._family else self._probe.embedding_multiplier()

    def _width_powers(self, names: Collection[str]) -> dict[str, float]:
        if not self._family:
            self._probe.require_constant_logit_multiplier()
        elif self._package == "transformers":
            return {}
        return width_powers(self._copies().build, self._copies().config, names)

    def _depth_powers(self, names: Collection[str]) -> dict[str, float]:
        if self._family and self._package == "transformers":
            return {}
        build, config = self._copies().build, self._copies().config
        if not self._family:
            set_depth(other := narrow().config(config), len(self._blocks) - 1 or 2)
            self._probe.require_block_like(build(other, None))
        return depth_powers(build, config, names)

    def _require_fan_ins(self) -> None:
        for name, part in self._parts.items():
            if part.role == "hidden" and not part.fan_in:
                raise NoRole(f"nothing tells which side of {name} is its input")

    def _require_role(self, role: Role, lack: str) -> None:
        if all(part.role != role for part in self._parts.values()):
            raise NoRole(lack)

    def scaling(self) -> Scaling:
        w, d, init, find = self._w, self._d, self._init, self._find
        of_outputs = DEPTH, "init.output_scale", "optimizer.output_lr_scale"
        of_head = WIDTH, "init.embedding_std", "init.head_std", "optimizer.head_lr_scale"
        outputs, gains = find(of_outputs, self._outputs, {}), find(of_head, self._final_gains, {})
        multiplier, power = find(of_head[:2], self._embedding_multiplier, (1.0, 0.0))
        find(["init.hidden_gain"], self._require_fan_ins, None)
        for key, (role, lack) in _KEYS_OF_ONE_ROLE.items():
            find([key], partial(self._require_role, role, lack), None)
        drawn = [n for n, part in self._parts.items() if part.role != "vector" or n in outputs]
        by_width = find([WIDTH], lambda: self._width_powers(drawn), {})
        by_depth = find([DEPTH], lambda: self._depth_powers(drawn), {})

        # Gemma multiplies its embeddings by the root of the width, which is undone beyond the base.
        tokens, token_fold = self._model.get_input_embeddings().weight, w**-power
        token_std = init.embedding_std and init.embedding_std / (multiplier * token_fold)
        initial, scales = {}, {}
        for name, parameter in self._model.named_parameters():
            part = self._parts[name]
            std, start, rate, muon_rate = self._by_role(part)
            roles: tuple[Role, ...] = (part.role,)
            fold = 1 / w if part.role == "head" else 1.0
            if parameter is tokens:
                std, fold = token_std, token_fold
            if std is None:  # From the model's own rule at this size to the same rule at the base.
                start *= w ** -by_width.get(name, 0) * d ** -by_depth.get(name, 0)
            if name in outputs:
                roles, fold, start = (*roles, "output"), 1 / d, start * init.output_scale
            if name in gains:
                own = getattr(self._config, "initializer_range", None) or DEFAULT_STD
                head = own if init.head_std is None else init.head_std
                roles, fold, start = (*roles, "head"), 1 / w / token_fold, head / (token_std or own)
            gradient = (1 if part.role == "router" else 1 / w) / (d if part.is_in_block else 1)
            initial[name] = Initial(std, start * fold, outputs.get(name) or gains.get(name, 0.0))
            scales[name] = Scale(roles, rate * fold, muon_rate * fold, gradient / fold)
        return Scaling(initial, scales, w, d)

    def _by_role(self, part: Part) -> tuple[float | None, float, float, float]:
        """The std that [init] gives, and the multiples of the start, Adam's rate and Muon's.

        Muon's update has a spectral norm that grows as the root of a matrix's longer side. That
        of a hidden matrix has to stay, and that of a router has to fall as the root of the width.
        """
        w, init = self._w, self._init
        if part.role == "hidden" and init.hidden_gain and part.fan_in:
            return init.hidden_gain * part.fan_in**-0.5, 1.0, 1 / w, w**-0.5
        if part.role in ("hidden", "router"):
            return None, w**-0.5, 1 / w, w**-0.5 if part.role == "hidden" else 1 / w
        std = {"embedding": init.embedding_std, "head": init.head_std}.get(part.role)
        return std, 1.0, 1.0, 1.0
