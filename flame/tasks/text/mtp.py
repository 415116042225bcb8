"""The language model of a job with [mtp]: its extra layers' plan, initial weights and roles."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from flame.checkpoint.matching import MTP_LAYERS, is_of_mtp
from flame.config.model import MtpConfig
from flame.engine.task import ParameterRoles
from flame.engine.world import World
from flame.errors import UserError
from flame.families.shape import LinearCost, Shape
from flame.log import ONCE_A_RUN
from flame.models.build import block_names
from flame.models.check.derive import DerivedModel
from flame.models.check.probes import passes_more_than_hidden
from flame.models.mtp import MtpPlan, extra_layers
from flame.models.own_forward.split import parts_outside
from flame.models.plan import ModelPlan
from flame.models.scaling import DEFAULT_STD, Initial
from flame.models.weights import mtp_names
from flame.models.weights.initial import initial_weights
from flame.models.weights.pretrained import PretrainedWeights, Readers
from flame.optim.groups import Scale
from flame.parallel.mesh import Mesh
from flame.seeds import derive_seed
from flame.tasks.text.model import CausalLM

logger = logging.getLogger(__name__)


class MultiTokenLM(CausalLM):
    """A causal language model with extra layers for multi-token prediction.

    Each of their parameters starts and trains as its *twin* in the model does: the same parameter
    of the block or the norm that it is a copy of.
    """

    def __init__(self, mtp: MtpConfig, *sections: Any) -> None:
        super().__init__(*sections)
        self._section = mtp
        self._published: Readers = {}
        self._shape = self._shape and self._shape.with_mtp(mtp.layers)

    @cached_property
    def _derived(self) -> DerivedModel | None:
        derived = super()._derived
        return derived and replace(derived, mtp_layers=self._section.layers)

    @cached_property
    def _mtp(self) -> MtpPlan:
        model: Any = self._meta_model
        derived = self._derived
        blocks, head = block_names(model), model.get_output_embeddings()
        if derived and not derived.family.kinds:
            raise self._refusal(derived.family.faults["pipeline"])
        if not blocks or head is None or hasattr(model, MTP_LAYERS):
            raise self._refusal("flame finds no list of blocks with a head after it")
        path = derived.family.blocks if derived else blocks[-1].rpartition(".")[0]
        width = model.get_input_embeddings().weight.shape[1]
        if head.weight.shape[1] != width or (derived and derived.family.width != width):
            raise self._refusal("its embedding, blocks and head differ in width")
        norms = [
            name
            for name, part in parts_outside(model, path)[1].items()
            if "norm" in type(part).__name__.lower()
            if not (derived and name in derived.family.before)
        ]
        if not norms:
            raise self._refusal("it has no final norm")
        return MtpPlan(
            layers=self._section.layers,
            weight=self._section.weight,
            eos_id=self.tokenizer.eos_id,
            blocks=path,
            template=mtp_names.template_index(model.config, len(model.get_submodule(path))),
            norm=norms[-1],
            shares_norm=mtp_names.naming_of(model.config) is mtp_names.ERNIE,
        )

    def _refusal(self, reason: str) -> UserError:
        kind = self.config.model_type
        return UserError(f"mtp.layers cannot add to this {kind} model: {reason}. Unset it.")

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        """The extra layers' own tensors by their stored names. Most have no storage."""
        layers = extra_layers(self._meta_model, self._mtp)
        shared = set(map(id, self._meta_model.parameters()))
        named = layers.state_dict(prefix=f"{MTP_LAYERS}.", keep_vars=True).items()
        return {name: tensor for name, tensor in named if id(tensor) not in shared}

    def parameter_count(self) -> int:
        if self._shape is not None:
            return self._shape.parameters
        extra = sum(tensor.numel() for tensor in self._tensors.values() if tensor.requires_grad)
        return super().parameter_count() + extra

    def plan(self, world: World, mesh: Mesh, rows: int | None) -> ModelPlan:
        mtp = world.together(lambda: self._mtp)
        plan = super().plan(world, mesh, rows)
        if plan.fused_loss is None:
            raise self._refusal("its loss is more than the cross-entropy of a linear head")
        if plan.behaviour.router_weight:
            raise UserError(
                "moe.balance microbatch takes the model's own router loss, which would leave out "
                "the routers of mtp.layers. Set it to global, bias or none."
            )
        small = partial(self._planner(mesh.device).copies.model, None)
        if not self._shape and world.together(lambda: passes_more_than_hidden(small(), mtp.blocks)):
            raise self._refusal("more than the hidden state passes between its blocks")
        logger.info("%s", mtp_names.export_notice(self.config, mtp.layers), extra=ONCE_A_RUN)
        return replace(plan, mtp=mtp)

    def _reference_plan(self) -> ModelPlan:
        return replace(super()._reference_plan(), mtp=self._mtp)

    def _open_pretrained(self, source: str) -> PretrainedWeights:
        """The base model's weights. Its own such layers are set aside for `initial_weights`."""
        stored, mtp = super()._open_pretrained(source), self._mtp
        shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        self._published, layers = mtp_names.published_layers(
            source, stored, self._meta_model, mtp.block, shapes
        )
        logger.info("Layers for multi-token prediction in %s: %d.", source, layers)
        if layers and not mtp.weight:
            raise UserError(
                f"mtp.weight is 0, so {source}'s layers for multi-token prediction would only "
                "decay. Raise it, or unset [mtp], and the export keeps them as they are."
            )
        if layers > mtp.layers:
            logger.warning("mtp.layers is %d, so the others are dropped.", mtp.layers)
        trained = mtp_names.prediction_tensors(stored.unused)
        stored.unused = {name: read for name, read in stored.unused.items() if name not in trained}
        return stored

    def initial_weights(
        self, wanted: Collection[str], device: torch.device
    ) -> Iterator[tuple[str, Tensor]]:
        yield from super().initial_weights([n for n in wanted if not is_of_mtp(n)], device)
        published, self._published = self._published, {}
        yield from ((name, read()) for name, read in published.items() if name in wanted)
        new = (name for name in self._tensors if name in wanted and name not in published)
        for (layer, part), group in groupby(new, lambda name: mtp_names.split_name(name)[:2]):
            names = {self._twin(name): name for name in group}
            seed = derive_seed(self._training.seed, f"{MTP_LAYERS}.{layer}.{part}")
            if part == "join.eh_proj":
                yield from ((name, self._projection(name, seed, device)) for name in names.values())
                continue
            # What [scaling] does to the final norm is for the head's sake.
            rule = initial_weights if "join" in part else self._scaling.initial_weights
            for twin, value in rule(self._meta_model, names, seed, device):
                yield names[twin], value

    def _twin(self, name: str) -> str:
        _, part, leaf = mtp_names.split_name(name)
        return f"{self._mtp.block if part == 'block' else self._mtp.norm}.{leaf}"

    def _projection(self, name: str, seed: int, device: torch.device) -> Tensor:
        """The first value of an `eh_proj`: that of a hidden matrix with twice the inputs."""
        scaling, block = self._scaling, f"{self._mtp.block}."
        hidden = (n for n, scale in scaling.scales.items() if scale.roles == ("hidden",))
        rule = next((scaling.initial[n] for n in hidden if n.startswith(block)), Initial())
        std = getattr(self.config.get_text_config(), "initializer_range", DEFAULT_STD)
        value = torch.empty(self._tensors[name].shape, device=device)
        value.normal_(0, std, generator=torch.Generator(device).manual_seed(seed))
        return rule.apply(value, seed, name) / 2**0.5

    def parameter_roles(self) -> ParameterRoles:
        roles, w = super().parameter_roles(), self._scaling.width
        matrices, scales = set(roles.hidden_matrices), dict(roles.scales or {})
        for name in self._tensors:
            scale = scales.get(twin := self._twin(name))
            if is_projection := ".eh_proj." in name:
                scale = Scale(("hidden",), 1 / w, w**-0.5, 1 / w)
            elif ".join." in name:
                scale = Scale(("vector",), gradient=1 / w)
            if scale and roles.scales:
                scales[name] = scale
            if twin in roles.hidden_matrices or is_projection:
                matrices.add(name)
        return replace(roles, hidden_matrices=matrices, scales=scales)

    @cached_property
    def _cost(self) -> Shape | LinearCost | None:
        cost = super()._cost
        if not isinstance(cost, LinearCost):
            return cost
        heads = self._section.layers * self._meta_model.get_output_embeddings().weight.numel()
        own = sum(tensor.numel() for tensor in self._tensors.values() if tensor.ndim == 2)
        attention = dict(cost.attention or {})
        if self._mtp.template in attention.get("layers", ()):
            attention["layers"] = [*attention["layers"], *[self._mtp.template] * self._mtp.layers]
        return LinearCost(cost.matrix_parameters + own + heads, cost.hidden, attention)
