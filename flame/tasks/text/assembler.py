"""From a causal model to this rank's stages: flame's forward for a Family, and else its own."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from flame.config.schema import ParallelismConfig, TrainingConfig
from flame.errors import UserError
from flame.families.checks import check_axes, check_heads, check_split, context_method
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
    check_causal,
    check_fla_backward,
    fill_for_probing,
    not_causal,
    packs_alike,
    probe_loss,
    probe_packing,
)
from flame.models.reports import Reporting
from flame.models.staged import ATTENTION_NAME, DecoderStage
from flame.models.unmasked import attention_name
from flame.parallel.compile import make_compiler
from flame.parallel.fsdp import Precision
from flame.parallel.mesh import Mesh
from flame.tasks.text import decoders

logger = logging.getLogger(__name__)

# transformers' names for the values of model.attention that it has.
STOCK_ATTENTION = {"auto": None, "sdpa": "sdpa", "flex": "flex_attention", "eager": "eager"}
LOSS_NAMES = {"fused": "fused loss", "logits": "loss from whole logits", "own": "its own loss"}
_EXPERTS = re.compile(r"expert|router|moe")


class Assembler:
    def __init__(
        self,
        build: Callable[[str | None], PreTrainedModel],
        blueprint: PreTrainedModel,
        family: Family | None,
        shape: Shape | None,
        training: TrainingConfig,
        parallelism: ParallelismConfig,
        device: torch.device,
    ) -> None:
        """`build` makes the model on meta, with an attention. `shape` is a stock family's."""
        require_fla_device(blueprint.config, device)
        self._build = build
        self._blueprint = blueprint
        self._training = training
        self._parallelism = parallelism
        self._device = device
        self._dtype = Precision.of(training, device).compute
        self._family = family
        self._package = package_of(type(blueprint))
        # Tests hold the stock families to their descriptions. Any other model is probed.
        self._stock_shape = shape if self._package == "transformers" else None

    def assemble(self, mesh: Mesh, attention: str) -> Assembly:
        family, model_type = self._family, self._blueprint.config.model_type
        check_axes(model_type, family, self._parallelism)
        # flame's forward would be causal all the same, but the export's would not.
        if getattr(self._blueprint.config.get_text_config(), "is_causal", True) is False:
            raise not_causal(self._blueprint.config)
        if attention.startswith("flex") and self._device.type == "cpu":
            raise UserError(f"model.attention {attention} has no backward pass on a CPU. Use auto.")
        if attention == "flex-tuned" and self._training.deterministic:
            raise UserError(
                "model.attention flex-tuned chooses kernels by timing them, so it may round "
                "otherwise at each start. With training.deterministic, use flex."
            )
        has_own_kernels = self._package == "fla" or (family is not None and family.own_kernels)
        offered = ["auto"] if has_own_kernels else None if family else list(STOCK_ATTENTION)
        if offered and attention not in offered:
            raise UserError(
                f"model.attention {attention} is not offered for a {model_type} model. "
                f"Use {' or '.join(offered)}."
            )
        is_split = mesh.layout.tensor * mesh.layout.pipeline > 1
        if family is None or (self._package == "fla" and not is_split):
            return self._whole(STOCK_ATTENTION[attention], may_fuse=True)
        return self._staged(family, mesh, attention)

    def reference(self) -> Assembly:
        return self._whole(None, may_fuse=False)

    def _probed(self, attention: str | None) -> PreTrainedModel:
        model = self._build(attention)
        # A GPU's kernels may take nothing but the training dtype, which a CPU is slow in.
        dtype = torch.float32 if self._device.type == "cpu" else self._dtype
        fill_for_probing(model, self._device, dtype)
        return model

    def _whole(self, attention: str | None, may_fuse: bool) -> Assembly:
        training, traits, kernel = self._training, Traits(), None
        if self._stock_shape is None:
            probed = self._probed(attention)
            check_fla_backward(probed, training.seq_len)
            traits = probe_loss(probed, training.seq_len)
            check_causal(probed, training.seq_len)
            if training.varlen:
                traits = replace(traits, packing=probe_packing(probed, training.seq_len))
                if may_fuse and attention is None and traits.packing == "position_ids":
                    kernel = self._kernel_for_documents(probed)
        root = self._build(attention_name(kernel) if kernel else attention)
        if traits.loss == "own" and training.z_loss:
            raise UserError(
                f"This {root.config.model_type} model computes a loss of its own, which "
                "training.z_loss cannot join. Set it to 0."
            )
        if traits.router_weight:
            logger.info("The router loss is applied with weight %g.", traits.router_weight)
        elif any(_EXPERTS.search(name) for name, _ in root.named_parameters()):
            logger.warning(
                "This %s model has experts, but gives no router loss with a weight above 0, and "
                "flame updates no routing bias. Nothing balances its experts, so a few may take "
                "most tokens.",
                root.config.model_type,
            )
        fused = self._fused_loss(traits) if may_fuse and traits.loss == "fused" else None
        whole = WholeModel(root, traits, fused, training.z_loss)
        blocks = dict(enumerate(root.get_submodule(name) for name in block_names(root)))
        names = ("the model's own layers", kernel and f"{kernel} attention")
        return Assembly(
            root=root,
            stages={0: Stage(module=_reporting(whole, traits, whole.scalars), blocks=blocks)},
            kernels=", ".join(filter(None, [*names, LOSS_NAMES[traits.loss]])),
            scalars=whole.scalars,
        )

    def _kernel_for_documents(self, own: PreTrainedModel) -> Kernel | None:
        """None if the model has to keep its own attention."""
        config, seq_len = own.config.get_text_config(), self._training.seq_len
        try:
            is_alike = packs_alike(own, self._probed(attention_name("eager")), seq_len)
            width = (
                getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
            )
            where: dict[str, Any] = {
                "head_dim": width,
                "dtype": self._dtype,
                "device": self._device,
            }
            kernels = is_alike and select_attention(
                "auto", [None], seq_len, is_masked=True, has_dropout=False, **where
            )
        except Exception:  # Any model may refuse, in a way of its own.
            return None
        return kernels[None] if kernels and kernels[None] != "eager" else None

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

    def _staged(self, family: Family, mesh: Mesh, attention: str) -> Assembly:
        seq_len, shape, traits = self._training.seq_len, self._stock_shape, Traits()
        root = self._build(None if family.own_kernels else ATTENTION_NAME)
        if shape is None:
            shape = self._checked_shape(root, family)
            traits = self._probe_family(family, shape)
        method, kernels = "allgather", {}
        if shape is not None:
            method = context_method(shape, self._parallelism)
            splits_queries = mesh.layout.context > 1 and method == "allgather"
            kernels = select_attention(
                attention,
                set(shape.windows),
                seq_len,
                is_masked=self._training.varlen or splits_queries,
                splits_queries=splits_queries,
                has_dropout=getattr(root.config.get_text_config(), "attention_dropout", 0) > 0,
                head_dim=shape.head_dim,
                dtype=self._dtype,
                device=self._device,
            )
        ends = [
            root.get_submodule(path).get_parameter("weight")
            for path in (family.embedding, family.head)
        ]
        loss, stages = self._fused_loss(traits), {}
        sizes = shape or decoders.MeasuredSizes.of(root, family)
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
            context_method="ulysses" if method == "ulysses" else "allgather",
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
        kernels: dict[int | None, Kernel] = dict.fromkeys(shape.windows if shape else (), "eager")
        blocks = range(decoders.MeasuredSizes.of(model, family).layers)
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
