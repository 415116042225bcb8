"""Spreading a model over the mesh: every transform, in the one order in which they work together.

The order is float8; tensor, context and expert parallelism; recomputation, compilation and offload
of each block; FSDP; storage; the pipeline. A step that the job does not ask for does nothing.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from flame.config.layout import BatchPlan, reshards
from flame.config.schema import (
    Float8Config,
    OffloadConfig,
    ParallelismConfig,
    RecomputeConfig,
    TrainingConfig,
)
from flame.models.build import stored_names, tied_embedding
from flame.models.plan import ModelPlan, UnshardedModel
from flame.parallel.blocks import wrap_blocks
from flame.parallel.context import split_context
from flame.parallel.experts import split_experts
from flame.parallel.float8 import convert_model
from flame.parallel.fsdp import shard_part
from flame.parallel.mesh import Mesh
from flame.parallel.pipeline import Pipeline
from flame.parallel.precision import cast_ends, direct_cast
from flame.parallel.sharded import ShardedModel, allocate
from flame.parallel.slices import make_slicer
from flame.parallel.tensor import overlap_collectives, split_tensors
from flame.parallel.token_rows import TokenRows


@dataclass(frozen=True)
class Transforms:
    """The sections of a job's config that say how its model is spread and sped up."""

    training: TrainingConfig
    parallelism: ParallelismConfig
    recompute: RecomputeConfig = field(default_factory=RecomputeConfig)
    offload: OffloadConfig = field(default_factory=OffloadConfig)
    float8: Float8Config | None = None


def parallelize(
    model: UnshardedModel, plan: ModelPlan, mesh: Mesh, batch: BatchPlan, how: Transforms
) -> ShardedModel:
    """This rank's share of the model, with storage but no values in its parameters."""
    training, parallelism = how.training, how.parallelism
    modules = [part.module for part in model.parts.values()]
    # Read now, since the transforms replace parameters and untie them.
    names = stored_names(model.root)
    is_shared = plan.mtp is not None
    tied = tied_embedding(model.root, names, is_shared) if mesh.layout.pipeline > 1 else set()
    parameters = sum(parameter.numel() for parameter in model.root.parameters())
    reshard = reshards(parameters, mesh.layout, training, parallelism)
    cast = direct_cast(plan, parameters, mesh, training, how.offload)

    precomputes_scales = convert_model(model, plan, mesh, how.float8)
    if model.balancer:
        model.balancer.attach(modules, batch.global_rows * training.seq_len, mesh.device)
    for part in model.parts.values():
        split_tensors(part, plan, mesh, parallelism)
        split_context(part, plan, mesh)
        experts = split_experts(part, model.root, plan, mesh)
        wrap_blocks(part, training, how.recompute, how.offload, cast, mesh.device)
        if cast:
            cast_ends(part, cast)
        else:
            shard_part(part, experts, mesh, training, reshard)
    overlap_collectives(mesh, parallelism)
    home = torch.device("cpu") if training.enable_cpu_offload else mesh.device
    tensors = allocate(model.root, modules, names, home, mesh.device)
    pipeline = None
    if mesh.layout.pipeline > 1:
        by_index = dict(zip(model.parts, modules, strict=True))
        schedule = parallelism.pipeline_parallel_schedule
        pipeline = Pipeline(by_index, mesh, schedule, batch, training, plan.width)
    return ShardedModel(
        model,
        tensors,
        mesh,
        tied=tied,
        token_rows={
            name: TokenRows(tensors.get(name), model.row_ids, width, home)
            for name, width in model.row_widths.items()
        },
        pipeline=pipeline,
        slicer=None if how.float8 else make_slicer(modules[0], plan, mesh, batch, training),
        precomputes_float8_scales=precomputes_scales,
        reshards=reshard,
    )


def parallelize_frozen(
    model: UnshardedModel,
    plan: ModelPlan,
    mesh: Mesh,
    training: TrainingConfig,
    parallelism: ParallelismConfig,
) -> dict[str, Tensor]:
    """Spread a model that only runs forward, and is in the compute dtype already.

    Returns this rank's tensors by their stored names, with storage but no values.
    """
    (part,), names = model.parts.values(), stored_names(model.root)
    split_tensors(part, plan, mesh, parallelism)
    split_context(part, plan, mesh)
    experts = split_experts(part, model.root, plan, mesh)
    wrap_blocks(part, training, RecomputeConfig(), OffloadConfig(), None, mesh.device)
    is_shared = mesh.layout.shard * mesh.layout.context > 1 or training.enable_cpu_offload
    # With nothing to gather, FSDP would only copy the weights, and cast the blocks' inputs.
    if is_shared or not plan.may_cast_directly:
        shard_part(part, experts, mesh, training, parallelism.fsdp_reshard_after_forward != "never")
    home = torch.device("cpu") if training.enable_cpu_offload else mesh.device
    return allocate(model.root, [part.module], names, home, mesh.device)
