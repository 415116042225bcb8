"""A causal model that no Family describes, as this rank's stages."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel

from flame.config.schema import ParallelismConfig
from flame.errors import UserError
from flame.families.checks import check_split, context_method, degree_key, split_axes
from flame.families.derived import AXES, Axis, DerivedFamily
from flame.families.shape import Shape
from flame.families.stages import split_stages
from flame.kernels.loss import FusedLoss
from flame.models.assembly import Assembly, Stage
from flame.models.derive import Build, derive_family
from flame.models.derived_stage import DerivedStage
from flame.models.general import Traits
from flame.models.probe import stock_packing
from flame.models.sizes import measure
from flame.models.unmasked import Kernels
from flame.parallel.mesh import Mesh


def refusal(model_type: str, axes: dict[Axis, int], fault: str) -> str:
    degrees = " and ".join(f"parallelism.{degree_key(axis)} is {n}" for axis, n in axes.items())
    return f"{degrees}, but this {model_type} model cannot be split so: {fault.rstrip('.')}."


@dataclass
class Derived:
    """`blueprint` is the model of `config`."""

    build: Build
    config: PretrainedConfig
    blueprint: PreTrainedModel
    tensor_degree: int

    @cached_property
    def family(self) -> DerivedFamily:
        return derive_family(self.build, self.config, self.tensor_degree)

    @cached_property
    def shape(self) -> Shape:
        return measure(self.blueprint, self.family)

    def faults(self, traits: Traits) -> dict[Axis, str]:
        """What rules an axis out before any trial."""
        faults = dict(self.family.faults)
        of_loss = None
        if traits.loss != "fused" or traits.l2warp:
            of_loss = "its loss is more than the cross-entropy of a linear head"
        elif traits.reports:
            of_loss = (
                f"it reports {', '.join(traits.reports)}, which needs whole rows and all layers"
            )
        elif traits.packing == "cu_seqlens":
            of_loss = "it takes packed rows as a single one"
        return (dict.fromkeys(AXES[:3], of_loss) if of_loss else {}) | faults

    def check(self, traits: Traits, seq_len: int, parallelism: ParallelismConfig) -> None:
        faults = self.faults(traits)
        for axis, degree in split_axes(parallelism).items():
            if axis in faults:
                raise UserError(refusal(self.config.model_type, {axis: degree}, faults[axis]))
        check_split(self.shape, seq_len, parallelism)

    def staged(
        self,
        root: PreTrainedModel,
        mesh: Mesh,
        parallelism: ParallelismConfig,
        seq_len: int,
        kernels: Kernels | None,
        loss: FusedLoss,
        dtype: torch.dtype,
    ) -> Assembly:
        stages, ranks = {}, mesh.layout.pipeline
        for index, span in enumerate(split_stages(self.shape, parallelism)):
            if index % ranks == mesh.pipeline.get_local_rank() % ranks:
                how = (stock_packing(root), kernels, loss, dtype)
                stages[index] = self._as_stage(DerivedStage(root, self.family, span, *how))
        for stage in stages.values():
            stage.module.move_loose_buffers(mesh.device)  # type: ignore[operator]
        return Assembly(
            root=root,
            stages=stages,
            context_method=context_method(self.shape.kv_heads, parallelism),
            carried_shape=(seq_len, self.family.width),
        )

    def _as_stage(self, module: DerivedStage) -> Stage:
        """An end is gathered on its own, unless it is tied or lies within a larger part."""
        parts: list[Any] = list(module.parts)
        is_tied = self.shape.tied and module.embedding is not None and module.head is not None
        is_nested = any(module.head is inner for part in parts for inner in part.modules())
        return Stage(
            module=module,
            blocks=module.numbered,
            units=[module.embedding] if module.embedding in parts and not is_tied else [],
            head=None if is_tied or is_nested else module.head_loss,
        )
