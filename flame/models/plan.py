"""The ModelPlan, which says how a model trains on a mesh, and the parts that are built from it.

A task chooses the plan once, as a stage begins (for language models, `tasks/text/planner.py`).
All later code only reads it. `build_parts` makes the `UnshardedModel` that a task hands to
`parallel/`: this rank's parts of the model, with no storage for weights yet.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import nn
from transformers import PreTrainedModel

from flame.checkpoint.matching import MTP_LAYERS
from flame.config.model import MoeConfig
from flame.kernels.loss import IGNORED_LABEL, FusedLoss
from flame.kernels.timing import ByWindow
from flame.models.balance import Balancer
from flame.models.build import block_names
from flame.models.described import DescribedPart
from flame.models.documents import stock_packing
from flame.models.mtp import MTP_LOSS, Lookahead, MtpPlan, extra_layers
from flame.models.own_forward.attention import Kernels
from flame.models.own_forward.split import DerivedPart
from flame.models.own_forward.whole import Behaviour, WholeModel
from flame.models.reports import Reporting


@dataclass(frozen=True, kw_only=True)
class ModelPlan:
    """Which forward, kernels, loss and splits a model gets on this rank, and what was proven.

    The defaults are those of a model that runs as it is, with data parallelism alone.
    """

    # described: flame's forward, by a Family. derived: the model's own, entered and left at its
    # blocks so that it can be split, by a DerivedFamily. whole: the model's own, as it is.
    forward: Literal["described", "derived", "whole"] = "whole"
    family: Any = None
    behaviour: Behaviour = field(default_factory=Behaviour)
    # The dtype in which a derived model's parts hand hidden states on.
    dtype: torch.dtype = torch.float32

    # What transformers is told to build the model with, as `attn_implementation`.
    attention_name: str | None = None
    # flame's attention kernel for each window. Empty if the model keeps its own attention.
    attention: ByWindow = field(default_factory=dict)
    # The name of the set of kernels that won, if several were timed.
    fastest: str | None = None
    # None if the loss is taken from whole logits, or is the model's own.
    fused_loss: FusedLoss | None = None
    z_loss: float = 0.0
    # How the experts are balanced, with nothing left at auto. None for a model without experts.
    moe: MoeConfig | None = None
    mtp: MtpPlan | None = None
    # The choices above in words, for the start-up summary.
    kernel_names: str = "the model's own"

    # The blocks of each of this rank's model parts, by the part's index in the pipeline.
    blocks: Mapping[int, range] = field(default_factory=dict)
    # The width of a token's hidden state, as one part hands it to the next.
    width: int = 0
    context_method: Literal["allgather", "ulysses"] = "allgather"
    # Whether experts are sharded over other ranks than the rest of their block.
    shards_experts: bool = False
    may_gather_float8: bool = True
    # Whether a lone device can do mixed precision without FSDP, which also casts a block's inputs.
    may_cast_directly: bool = False
    # Whether a microbatch can run a few rows at a time: every slice gives every weight a gradient.
    may_slice: bool = False

    # The fingerprint of the code, config and mesh whose gradients were proven, if any had to be.
    proof: str | None = None


@dataclass(frozen=True)
class InputEncoder:
    """A module that runs first, such as an image encoder.

    Tensor and context ranks share its inputs out among them.
    """

    module: nn.Module
    # Its layers. How many inputs they get changes from one call to the next.
    blocks: list[nn.Module]


@dataclass(frozen=True, kw_only=True)
class ModelPart:
    """The consecutive layers that one step of a pipeline runs. Without a pipeline, that is all."""

    # Takes the previous part's output, if any, and the batch's tensors as keywords. The last
    # part returns a sum of losses; the ranks' sums add up to that of their rows.
    module: nn.Module
    # The repeated layers, by their index in the whole model.
    blocks: dict[int, nn.Module]
    # The module that tensor and context parallelism split: `module` itself, or one within it.
    decoder: Any = None
    # Modules that run before the blocks, and are large enough for FSDP to gather on their own.
    units: list[nn.Module] = field(default_factory=list)
    # Likewise, but it runs after the blocks.
    head: nn.Module | None = None
    encoder: InputEncoder | None = None


@dataclass(frozen=True, kw_only=True)
class UnshardedModel:
    """This rank's parts of a model, before `parallelize` makes a `ShardedModel` of them."""

    # The library's model. It shares its modules with the parts, and gives tensors their names.
    root: nn.Module
    # By their index in the pipeline.
    parts: dict[int, ModelPart]
    # The parts add to these: sums that are weighted like the loss, to be logged beside it.
    scalars: dict[str, Any] = field(default_factory=dict)
    # Modules that are new in a pretrained model. LoRA trains them in full.
    new_modules: list[nn.Module] = field(default_factory=list)
    # Under LoRA: the token ids whose rows train, and each such table's width by its stored name.
    row_ids: Sequence[int] = ()
    row_widths: Mapping[str, int] = field(default_factory=dict)
    balancer: Balancer | None = None


def in_one_part(root: nn.Module, module: nn.Module, scalars: dict[str, Any]) -> UnshardedModel:
    """A model whose only part is `module`, which runs all of `root` and returns the summed loss."""
    blocks = dict(enumerate(map(root.get_submodule, block_names(root))))
    part = ModelPart(module=module, blocks=blocks)
    return UnshardedModel(root=root, parts={0: part}, scalars=scalars)


def build_parts(plan: ModelPlan, root: PreTrainedModel, device: torch.device) -> UnshardedModel:
    """This rank's parts of a causal language model, which was built with `plan.attention_name`."""
    kernels = plan.attention.get if plan.attention else None
    if plan.forward == "described":
        model = _described_parts(plan, root)
    elif plan.forward == "derived":
        model = derived_parts(plan, root, kernels, device)
    else:
        whole = WholeModel(root, plan.behaviour, plan.fused_loss, plan.z_loss, kernels)
        model = in_one_part(root, _reporting(whole, plan, whole.scalars), whole.scalars)
    return _with_lookahead(model, plan, plan.mtp) if plan.mtp else model


def _with_lookahead(model: UnshardedModel, plan: ModelPlan, mtp: MtpPlan) -> UnshardedModel:
    """Add the layers for multi-token prediction to the model, and to the part that has its head."""
    root, behaviour, (index, part) = model.root, plan.behaviour, max(model.parts.items())
    root.add_module(MTP_LAYERS, extra_layers(root, mtp))
    model.scalars[MTP_LOSS] = 0.0
    if part.decoder and part.decoder.head is None:
        return model
    fused = plan.fused_loss or FusedLoss(None, plan.z_loss, behaviour.scale, behaviour.softcap)
    holder = next(module for module in part.module.modules() if hasattr(module, "lookahead"))
    holder.lookahead = lookahead = Lookahead(root, mtp, fused, model.scalars)
    blocks = part.blocks | dict(enumerate(lookahead.blocks, max(part.blocks) + 1))
    # The embedding and the head serve more than once, so they stay gathered as a tied pair does.
    last = replace(part, blocks=blocks, units=[], head=None)
    return replace(model, parts=model.parts | {index: last})


def _described_parts(plan: ModelPlan, root: PreTrainedModel) -> UnshardedModel:
    assert plan.fused_loss is not None
    family, parts, scalars = plan.family, {}, dict[str, Any]()
    is_tied = root.get_submodule(family.embedding).weight is root.get_submodule(family.head).weight
    for index, blocks in plan.blocks.items():
        decoder = DescribedPart(root, family, blocks, plan.attention, plan.fused_loss)
        # A tied embedding has to be gathered with the head.
        shares_weight = is_tied and decoder.embedding is not None and decoder.head is not None
        parts[index] = ModelPart(
            module=_reporting(decoder, plan, scalars),
            blocks=dict(zip(blocks, decoder.blocks, strict=True)),
            decoder=decoder,
            units=[decoder.embedding] if decoder.embedding and not shares_weight else [],
            head=None if shares_weight else decoder.head_loss,
        )
    return UnshardedModel(root=root, parts=parts, scalars=scalars)


def derived_parts(
    plan: ModelPlan, root: PreTrainedModel, kernels: Kernels | None, device: torch.device
) -> UnshardedModel:
    """This rank's parts of a model that is split through its own forward."""
    assert plan.fused_loss is not None
    parts, how = {}, (stock_packing(root), kernels, plan.fused_loss, plan.dtype)
    for index, blocks in plan.blocks.items():
        decoder = DerivedPart(root, plan.family, blocks, *how)
        decoder.move_loose_buffers(device)
        # An embedding or head is gathered on its own, unless it is tied or lies in a larger module.
        embedding, head, outside = decoder.embedding, decoder.head, list(decoder.outside)
        is_tied = embedding is not None and head is not None and head.weight is embedding.weight
        is_nested = any(head is inner for module in outside for inner in module.modules())
        parts[index] = ModelPart(
            module=decoder,
            blocks=decoder.numbered,
            decoder=decoder,
            units=[embedding] if embedding in outside and not is_tied else [],
            head=None if is_tied or is_nested else decoder.head_loss,
        )
    return UnshardedModel(root=root, parts=parts)


def _reporting(module: nn.Module, plan: ModelPlan, scalars: dict[str, Any]) -> nn.Module:
    if not (names := plan.behaviour.reports):
        return module
    return Reporting(module, names, lambda rows: rows["labels"] != IGNORED_LABEL, scalars)
