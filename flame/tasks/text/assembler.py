"""From a causal model to this rank's stages: flame's forward for a Family, and else its own."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from flame.config.schema import ParallelismConfig, TrainingConfig
from flame.errors import UserError
from flame.families.checks import (
    check_experts,
    check_fla_axes,
    check_heads,
    check_split,
    context_method,
    split_axes,
)
from flame.families.derived import Attention
from flame.families.family import Family
from flame.families.shape import Shape
from flame.families.stages import split_stages
from flame.kernels.attention import Kernel
from flame.kernels.loss import IGNORED_LABEL, FusedLoss
from flame.kernels.selection import select_attention, select_loss
from flame.models.assembly import Assembly, Stage
from flame.models.build import block_names
from flame.models.general import Traits, WholeModel
from flame.models.libraries import package_of, require_fla_device
from flame.models.probe import (
    attention_fault,
    check_causal,
    check_fla_backward,
    fill_for_probing,
    not_causal,
    probe_loss,
    probe_packing,
)
from flame.models.reports import Reporting
from flame.models.staged import ATTENTION_NAME, DecoderStage
from flame.models.unmasked import UNMASKED
from flame.parallel.compile import make_compiler
from flame.parallel.fsdp import Precision
from flame.parallel.mesh import Mesh
from flame.tasks.text import decoders
from flame.tasks.text.balancing import Balancing
from flame.tasks.text.derived import Derived

logger = logging.getLogger(__name__)

# transformers' names for the values of model.attention that it has.
STOCK_ATTENTION = {"auto": None, "sdpa": "sdpa", "flex": "flex_attention", "eager": "eager"}
LOSS_NAMES = {"fused": "fused loss", "logits": "loss from whole logits", "own": "its own loss"}
ByWindow = dict[int | None, Kernel]


class Assembler:
    def __init__(
        self,
        build: Callable[[str | None], PreTrainedModel],
        blueprint: PreTrainedModel,
        family: Family | Derived | None,
        shape: Shape | None,
        attention: str,
        training: TrainingConfig,
        parallelism: ParallelismConfig,
        device: torch.device,
    ) -> None:
        """`build` makes the model on meta, with an attention. `shape` is a stock family's."""
        require_fla_device(blueprint.config, device)
        self._build = build
        self._blueprint = blueprint
        self._attention = attention
        self._training = training
        self._parallelism = parallelism
        self._device = device
        self._dtype = Precision.of(training, device).compute
        self._family = family
        self._package = package_of(type(blueprint))
        # Tests hold the stock families to their descriptions. Any other model is probed.
        self._stock_shape = shape if self._package == "transformers" else None

    def assemble(self, mesh: Mesh, balancing: Balancing) -> Assembly:
        self._check()
        family, is_split = self._family, bool(split_axes(self._parallelism))
        if isinstance(family, Family) and (is_split or self._package != "fla"):
            return self._staged(family, mesh)
        kernels: ByWindow = {}
        if isinstance(family, Derived):
            if is_split:
                family.check(self.traits, self._training.seq_len, self._parallelism)
            kernels = self._derived_kernels(family)
        root = self._build(UNMASKED if kernels else STOCK_ATTENTION[self._attention])
        traits, balancer = balancing.apply(root, self.traits)
        loss, chosen = (
            self._fused_loss(traits) if traits.loss == "fused" else None,
            kernels.get if kernels else None,
        )
        if (
            isinstance(family, Derived)
            and loss
            and split_axes(self._parallelism).keys() - {"expert"}
        ):
            where = (mesh, self._parallelism, self._training.seq_len)
            model = family.staged(root, *where, chosen, loss, self._dtype)
        else:
            model = self._whole(WholeModel(root, traits, loss, self._training.z_loss, chosen))
        names = [
            "the model's own layers",
            *[_layers_name(kernels)] * bool(kernels),
            LOSS_NAMES[traits.loss],
        ]
        return replace(model, kernels=", ".join(names), balancer=balancer)

    def reference(self) -> Assembly:
        traits = self.traits if self._stock_shape is None else Traits()
        return self._whole(WholeModel(self._build(None), traits, None, self._training.z_loss))

    def _check(self) -> None:
        config, attention = self._blueprint.config, self._attention
        is_described = isinstance(self._family, Family)
        if self._package == "fla":
            check_fla_axes(config.to_dict(), self._parallelism)
        elif is_described:
            check_experts(0, self._parallelism.expert_parallel_degree)
        # flame's forward would be causal all the same, but the export's would not.
        if getattr(config.get_text_config(), "is_causal", True) is False:
            raise not_causal(config)
        if attention.startswith("flex") and self._device.type == "cpu":
            raise UserError(f"model.attention {attention} has no backward pass on a CPU. Use auto.")
        if attention == "flex-tuned" and self._training.deterministic:
            raise UserError(
                "model.attention flex-tuned chooses kernels by timing them, so it may round "
                "otherwise at each start. With training.deterministic, use flex."
            )
        has_own_kernels = self._package == "fla" or getattr(self._family, "own_kernels", False)
        offered = ["auto"] if has_own_kernels else None if is_described else list(STOCK_ATTENTION)
        if offered and attention not in offered:
            raise UserError(
                f"model.attention {attention} is not offered for a {config.model_type} model. "
                f"Use {' or '.join(offered)}."
            )
        if (
            has_own_kernels
            and self._package != "fla"
            and self._parallelism.context_parallel_degree > 1
        ):
            raise UserError(
                "A Family with own_kernels has no context parallelism. "
                "Set parallelism.context_parallel_degree to 1."
            )

    def _probed(self, attention: str | None) -> PreTrainedModel:
        model = self._build(attention)
        # A GPU's kernels may take nothing but the training dtype, which a CPU is slow in.
        dtype = torch.float32 if self._device.type == "cpu" else self._dtype
        fill_for_probing(model, self._device, dtype)
        return model

    @cached_property
    def traits(self) -> Traits:
        """Of the model's own forward."""
        probed, seq_len = self._probed(STOCK_ATTENTION.get(self._attention)), self._training.seq_len
        check_fla_backward(probed, seq_len)
        traits = probe_loss(probed, seq_len)
        check_causal(probed, seq_len)
        if traits.loss == "own" and self._training.z_loss:
            raise UserError(
                f"This {probed.config.model_type} model computes a loss of its own, which "
                "training.z_loss cannot join. Set it to 0."
            )
        if self._training.varlen:
            traits = replace(traits, packing=probe_packing(probed, seq_len))
        return traits

    def _whole(self, whole: WholeModel) -> Assembly:
        blocks = dict(enumerate(map(whole.model.get_submodule, block_names(whole.model))))
        stage = Stage(module=_reporting(whole, whole.traits, whole.scalars), blocks=blocks)
        return Assembly(root=whole.model, stages={0: stage}, scalars=whole.scalars)

    def _derived_kernels(self, derived: Derived) -> ByWindow:
        """Empty if the model keeps its own attention, which under context parallelism it cannot."""
        calls, training = derived.family.attention, self._training
        if calls and self._parallelism.context_parallel_degree > 1:
            return self._kernels(derived.shape, calls)
        fault = derived.family.attention_fault
        if self._attention != "auto" or not (calls or fault):
            return {}
        if any(call.has_dropout for call in calls):
            fault = "its attention has dropout"
        elif not fault and self.traits.packing == "cu_seqlens":
            fault = "it takes packed rows as a single one"
        elif not fault:
            probed = (self._probed(None), self._probed(UNMASKED))
            fault = attention_fault(*probed, training.seq_len, training.varlen)
        if not fault:
            with suppress(UserError):
                return self._kernels(derived.shape, calls)
        logger.info("The model keeps its own attention: %s.", fault or "flame's fails its check")
        return {}

    def _kernels(self, shape: Shape, calls: Sequence[Attention] = ()) -> ByWindow:
        """`calls` are a derived family's."""
        method = context_method(shape.kv_heads, self._parallelism)
        splits_queries = self._parallelism.context_parallel_degree > 1 and method == "allgather"
        dropout = getattr(self._blueprint.config.get_text_config(), "attention_dropout", 0)
        return select_attention(
            self._attention,
            set(shape.windows),
            self._training.seq_len,
            is_masked=self._training.varlen or splits_queries,
            splits_queries=splits_queries,
            bends_scores=any(call.bends_scores for call in calls),
            has_dropout=any(call.has_dropout for call in calls) if calls else dropout > 0,
            head_dim=max(shape.head_dim, shape.value_dim),
            dtype=self._dtype,
            device=self._device,
        )

    def _fused_loss(self, traits: Traits) -> FusedLoss:
        # In float32, a CPU has a way of its own.
        is_blocked = (self._device.type, self._dtype) == ("cpu", torch.float32)
        compiler = None if is_blocked else make_compiler(self._training)
        options = {
            "z_loss": self._training.z_loss,
            "scale": traits.scale,
            "softcap": traits.softcap,
        }
        return select_loss(compiler, self._dtype, self._device, **options)

    def _staged(self, family: Family, mesh: Mesh) -> Assembly:
        seq_len, shape, traits = self._training.seq_len, self._stock_shape, Traits()
        root = self._build(None if family.own_kernels else ATTENTION_NAME)
        if shape is None:
            shape = self._checked_shape(root, family)
            traits = self._probe_family(family, shape)
        kernels = self._kernels(shape) if shape else {}
        ends = [
            root.get_submodule(path).get_parameter("weight")
            for path in (family.embedding, family.head)
        ]
        loss, stages = self._fused_loss(traits), {}
        sizes = shape or decoders.counted(root, family)
        for index, blocks in enumerate(split_stages(sizes, self._parallelism)):
            if index % mesh.layout.pipeline == mesh.pipeline.get_local_rank():
                decoder = DecoderStage(root, family, blocks, kernels, loss)
                stages[index] = decoders.as_stage(decoder, blocks, is_tied=ends[0] is ends[1])
        scalars: dict[str, Any] = {}
        if traits.reports and mesh.layout.world_size > mesh.layout.replicas:
            raise UserError(
                f"The model reports {', '.join(traits.reports)}, which needs whole rows and all "
                "layers on a rank. Switch tensor, context and pipeline parallelism off."
            )
        if traits.reports:
            stages[0] = replace(stages[0], module=_reporting(stages[0].module, traits, scalars))
        return Assembly(
            root=root,
            stages=stages,
            scalars=scalars,
            kernels=f"{_layers_name(kernels)}, {LOSS_NAMES['fused']}",
            family=family,
            # A recurrence has as much work for an early token as for a late one.
            context_method=context_method(shape.kv_heads, self._parallelism)
            if shape
            else "ulysses",
            carried_shape=(seq_len, ends[0].shape[1]),
        )

    def _checked_shape(self, root: PreTrainedModel, family: Family) -> Shape | None:
        """The checks that a stock family has before launch. Own kernels need no Shape."""
        seq_len, shape = self._training.seq_len, None
        if not family.own_kernels:
            shape = decoders.custom_shape(root.config)
            if family.rotary:
                check_heads(shape)
            check_split(shape, seq_len, self._parallelism)
        decoders.check_tensor_split(root, family, self._parallelism.tensor_parallel_degree, seq_len)
        return shape

    def _probe_family(self, family: Family, shape: Shape | None) -> Traits:
        seq_len = self._training.seq_len
        own = self._probed(None)
        check_fla_backward(own, seq_len)
        traits = probe_loss(own, seq_len)
        check_causal(own, seq_len)
        model = own if family.own_kernels else self._probed(ATTENTION_NAME)
        kernels: ByWindow = dict.fromkeys(shape.windows if shape else (), "eager")
        blocks = range(decoders.counted(model, family).layers)
        stage = DecoderStage(model, family, blocks, kernels, FusedLoss())
        decoders.check_staged_forward(own, stage, traits, seq_len)
        if self._training.varlen:
            decoders.check_staged_isolation(model, stage, seq_len)
        return traits


def _reporting(module: nn.Module, traits: Traits, scalars: dict[str, Any]) -> nn.Module:
    if not traits.reports:
        return module
    return Reporting(module, traits.reports, lambda rows: rows["labels"] != IGNORED_LABEL, scalars)


def _layers_name(kernels: Mapping[int | None, Kernel]) -> str:
    names = " and ".join(sorted(set(kernels.values())))
    return f"{names} attention" if names else "the model's own layers"
