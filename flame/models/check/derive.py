"""Deriving a model's family by running it once, on a CPU, with one block of each kind."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PretrainedConfig, PreTrainedModel

from flame.config.layout import divisors
from flame.config.schema import JobConfig, ParallelismConfig
from flame.errors import UserError
from flame.families.family import AXES, Attention, Axis, BlockKind, DerivedFamily
from flame.families.shape import Shape
from flame.families.splitting import context_method, degree_key, own_blocks, split_axes
from flame.kernels.attention import Attend
from flame.models.build import block_names, build_on_meta, hf_config
from flame.models.check.before_launch import check_split
from flame.models.check.mixers import NoSplit, find_mixers
from flame.models.check.probes import fill_for_probing, own_randomness
from flame.models.check.shrink import narrow
from flame.models.experts import fused_experts
from flame.models.libraries import import_custom, package_of
from flame.models.own_forward.attention import UNMASKED, Mask, eager_kernels
from flame.models.own_forward.sizes import is_measurable, measure
from flame.models.own_forward.split import (
    call_block,
    parts_outside,
    pass_on,
    split_call,
    standing_in,
)
from flame.models.own_forward.whole import Behaviour, call_model
from flame.models.plan import ModelPlan
from flame.plugins import describe
from flame.torch_compat import leaves

# Sizes that no other dimension is likely to have.
ROWS, TOKENS = 3, 23
CPU = torch.device("cpu")


# From a config and an attention to a model on meta.
Build = Callable[[PretrainedConfig, str | None], PreTrainedModel]


def refusal(model_type: str, axes: dict[Axis, int], fault: str) -> str:
    """The message that refuses to split a model along these axes, for the reason `fault`."""
    degrees = " and ".join(f"parallelism.{degree_key(axis)} is {n}" for axis, n in axes.items())
    return f"{degrees}, but this {model_type} model cannot be split so: {fault.rstrip('.')}."


@dataclass
class DerivedModel:
    """A model that no Family describes, with what running it once shows of its splits.

    `meta_model` is the model of `config`, without storage.
    """

    build: Build
    config: PretrainedConfig
    meta_model: PreTrainedModel
    tensor_degree: int
    mtp_layers: int = 0

    @cached_property
    def family(self) -> DerivedFamily:
        return derive_family(self.build, self.config, self.tensor_degree)

    @cached_property
    def shape(self) -> Shape:
        return measure(self.meta_model, self.family, self.mtp_layers)

    def faults(self, behaviour: Behaviour) -> dict[Axis, str]:
        """Why the model cannot be split along an axis, where that needs no proof."""
        faults = dict(self.family.faults)
        of_loss = None
        if behaviour.loss != "fused" or behaviour.l2warp:
            of_loss = "its loss is more than the cross-entropy of a linear head"
        elif behaviour.reports:
            of_loss = (
                f"it reports {', '.join(behaviour.reports)}, which needs whole rows and all layers"
            )
        elif behaviour.packing == "cu_seqlens":
            of_loss = "it takes packed rows as a single one"
        return (dict.fromkeys(AXES[:3], of_loss) if of_loss else {}) | faults

    def check(self, behaviour: Behaviour, seq_len: int, parallelism: ParallelismConfig) -> None:
        """Refuse a layout that a known fault or the model's sizes rule out."""
        faults = self.faults(behaviour)
        for axis, degree in split_axes(parallelism).items():
            if axis in faults:
                raise UserError(refusal(self.config.model_type, {axis: degree}, faults[axis]))
        check_split(self.shape, seq_len, parallelism)

    def splits(self, parallelism: ParallelismConfig, pipeline_rank: int) -> ModelPlan:
        """A plan that says how the model is split, with its kernels and loss yet to be chosen."""
        axes = split_axes(parallelism).keys()
        plan = ModelPlan(
            shards_experts=bool(axes & {"expert", "tensor"}),
            may_gather_float8="tensor" not in axes,
        )
        if axes <= {"expert"}:  # Experts are shared out from within the whole model's forward.
            return plan
        return replace(
            plan,
            forward="derived",
            family=self.family,
            blocks=own_blocks(self.shape, parallelism, pipeline_rank),
            width=self.family.width,
            context_method=context_method(self.shape.kv_heads, parallelism),
        )


def derive_family(build: Build, config: PretrainedConfig, tensor_degree: int = 1) -> DerivedFamily:
    """Run a narrow copy of the model once, and return what that shows.

    A split by head is sought only for a degree above 1. It then holds for its multiples.
    """
    head_parts = min(divisors(tensor_degree)[1:], default=1)
    config = narrow(head_parts).config(config)
    with own_randomness(CPU), torch.no_grad():
        try:
            return _Trace(build(config, UNMASKED), head_parts).run(has_own_attention=False)
        except Exception as error:  # Any model may refuse, in a way of its own.
            fault = _reason(error)
        try:
            family = _Trace(build(config, "eager"), head_parts).run(has_own_attention=True)
        except Exception as error:
            return DerivedFamily(attention_fault=fault, faults=dict.fromkeys(AXES, _reason(error)))
    family.attention_fault = fault
    family.faults["context"] = f"flame's attention cannot take the place of its own, as {fault}"
    return family


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, NoSplit) else f"it fails with {describe(error)}"


class _Trace:
    """One run of a model's own forward, which notes what reaches each block and what it does."""

    def __init__(self, model: PreTrainedModel, head_parts: int) -> None:
        fill_for_probing(model, CPU, torch.float32)
        self._model, self._head_parts = model.train(), head_parts
        self._family = DerivedFamily(blocks=_block_list(model))
        self._layers = len(list(model.get_submodule(self._family.blocks).children()))
        self._kinds: dict[str, BlockKind] = {}
        self._running = BlockKind()
        self._masks: list[Mask] = []

    def run(self, has_own_attention: bool) -> DerivedFamily:
        model, family = self._model, self._family
        ancestors, parts = parts_outside(model, family.blocks)
        if any("." not in name for part in ancestors for name in part.state_dict()):
            raise NoSplit("it has a weight outside of all its layers")
        ids = torch.arange(ROWS * TOKENS).view(ROWS, TOKENS) % 7 + 3
        blocks = {f"{family.blocks}.{n}": partial(self._at_block, n) for n in range(self._layers)}
        with ExitStack() as hooks:
            for path, part in parts.items():
                if list(part.parameters()):
                    hooks.enter_context(part.register_forward_hook(partial(self._at_part, path)))
            hooks.enter_context(standing_in(model, blocks))
            call_model(
                model, "position_ids", ids, kernels=None if has_own_attention else eager_kernels
            )
        if len(family.kinds) != self._layers:
            raise NoSplit("it does not run each of its blocks")
        if not fused_experts(model):
            family.faults["expert"] = "it has no experts that use transformers' experts interface"
        return family

    def _at_part(self, path: str, part: nn.Module, args: Any, output: Any) -> None:
        family = self._family
        if not family.kinds and isinstance(output, Tensor):
            names = {(0, ROWS): "rows"} | {(axis, TOKENS): "tokens" for axis in (0, 1)}
            family.before[path] = tuple(names.get(at, at[1]) for at in enumerate(output.shape))  # type: ignore[misc]
        elif len(family.kinds) < self._layers or path in family.before:
            family.faults["pipeline"] = f"more than one model part would need its {path}"

    def _at_block(self, index: int, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        family, (hidden, others) = self._family, split_call(args, kwargs)
        if index != len(family.kinds):
            raise NoSplit("it does not run its blocks once each, in order")
        if not isinstance(hidden, Tensor) or hidden.shape[:2] != (ROWS, TOKENS):
            raise NoSplit("its blocks do not take one hidden state for each token")
        family.width = hidden[0, 0].numel()
        for name, value in others.items():
            for tensor in leaves(value, Tensor):
                if TOKENS in tensor.shape:
                    family.token_axes[name] = tensor.shape.index(TOKENS)
        masks = leaves(others, Mask)
        for mask in masks:
            if mask not in self._masks:
                self._masks.append(mask)
                mask.attend = partial(self._at_attention, mask.window, mask.attend)
        signature = repr((_signature(block), [mask.window for mask in masks]))
        is_new = signature not in self._kinds
        family.kinds.append(kind := self._kinds.setdefault(signature, BlockKind()))
        return (
            self._run_block(kind, block, hidden, others)
            if is_new
            else pass_on(kind.returned, hidden)
        )

    def _run_block(self, kind: BlockKind, block: nn.Module, hidden: Tensor, others: Any) -> Any:
        def note_choices(_: nn.Module, args: Any, kwargs: Any) -> None:
            kind.experts_per_token = [*args, *kwargs.values()][1].shape[-1]

        self._running = BlockKind()
        if self._head_parts > 1:
            try:
                kind.mixers = find_mixers(block, hidden, others, self._head_parts)
            except Exception as error:
                self._family.faults["tensor"] = _reason(error)
        self._running = kind
        with ExitStack() as hooks, _Numbering() as numbering:
            for experts in fused_experts(block).values():
                hooks.enter_context(
                    experts.register_forward_pre_hook(note_choices, with_kwargs=True)
                )
            output = call_block(block, hidden, others)
        if numbering.is_seen:  # What it does with them may begin at a place past any probe's end.
            self._family.faults["context"] = "its blocks number the tokens themselves"
        kind.returned = 0 if isinstance(output, Tensor) else len(output)
        return output

    def _at_attention(
        self,
        window: int | None,
        attend: Attend,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        **kw: Any,
    ) -> Tensor:
        self._running.attention.append(
            Attention(
                heads=query.shape[1],
                kv_heads=key.shape[1],
                head_dim=key.shape[-1],
                value_dim=value.shape[-1],
                window=window,
                bends_scores="softcap" in kw,
                has_dropout=kw["dropout"] > 0,
            )
        )
        return attend(query, key, value, **kw)


class _Numbering(TorchFunctionMode):
    """Notices a block that makes positions of its own, with torch.arange."""

    is_seen = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        self.is_seen |= function is torch.arange and len(result) == TOKENS
        return result


def _block_list(model: PreTrainedModel) -> str:
    """The path of the list of blocks: the decoder's, where an image encoder has one too."""
    paths = dict.fromkeys(name.rpartition(".")[0] for name in block_names(model))
    lists = {
        path: part for path in paths if type(part := model.get_submodule(path)) is nn.ModuleList
    }
    if not lists:
        raise NoSplit("it has no list of blocks that hold their own weights")
    decoder = set(model.get_decoder().modules())
    return max(lists, key=lambda path: lists[path] in decoder)


def _signature(block: nn.Module) -> list[Any]:
    """What tells one kind of block from another: its modules' types, shapes and switches."""

    def switches(part: nn.Module) -> dict[str, Any]:
        """Return a module's boolean and text options. Numbers, such as its index, are left out."""
        named = vars(part).items()
        return {n: v for n, v in named if isinstance(v, str | bool | None) or n.startswith("use_")}

    return [
        (type(part), [weight.shape for weight in part.parameters(recurse=False)], switches(part))
        for part in block.modules()
    ]


def measure_config(
    fields: dict[str, Any], job: JobConfig, tensor_degree: int
) -> tuple[Shape, dict[Axis, str]]:
    """A model's sizes, and why it cannot have some axes, with no tokenizer and no rank."""
    if job.experimental.custom_model_path:
        import_custom(job.experimental.custom_model_path)
    config = hf_config(fields, job.model)

    def build(config: PretrainedConfig, attention: str | None) -> PreTrainedModel:
        trusted = job.model.trust_remote_code
        return build_on_meta(copy.deepcopy(config), trusted, attn_implementation=attention)

    fault = "fla's layers do not run on a CPU"
    if package_of(type(config)) != "fla":
        model, family = build(config, None), derive_family(build, config, tensor_degree)
        if is_measurable(model, family):
            return measure(model, family, job.mtp.layers), family.faults
        fault = (
            "its experts are of a make of their own" if family.kinds else family.faults["tensor"]
        )
    raise UserError(
        f"There are no estimates for this {config.model_type} model: {fault}. "
        "`flame bench` measures any model."
    )
