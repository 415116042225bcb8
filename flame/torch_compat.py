"""Every private torch API that the training path uses, so that a new release breaks one file."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.attention.varlen import varlen_attn
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

# Unlike scaled_dot_product_attention, these expose the log-sum-exp that the backward pass needs.
cpu_attention = aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_attention_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
# After torch 2.11, keys that heads share have to be allowed.
_SHARED_KEYS = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)
varlen_attention: Callable[..., Any] = partial(varlen_attn, **_SHARED_KEYS)  # type: ignore[arg-type]
# Each works on a whole list of tensors in one kernel, and all but the first do so in place.
foreach_norm = torch._foreach_norm
foreach_copy = torch._foreach_copy_
foreach_add = torch._foreach_add_
foreach_multiply = torch._foreach_mul_
foreach_divide = torch._foreach_div_

# Compiled with these options, a function is one operator to per-op recomputation.
AS_ONE_OPERATOR: dict[str, Any] = {"wrap_inductor_compiled_regions": True}
MATMUL_OPS = {aten.mm.default, aten.addmm.default, aten._scaled_mm.default}


def attention_and_scatter_ops() -> set[Any]:
    """The operators that cost too much to run again in per-op recomputation."""
    return {
        cpu_attention,
        aten._scaled_dot_product_flash_attention.default,
        aten._scaled_dot_product_efficient_attention.default,
        aten._scaled_dot_product_cudnn_attention.default,
        torch.ops.torch_attn._varlen_attn.default,
        torch.ops.higher_order.flex_attention,
        # Flex attention that is compiled on its own, within a block that is not.
        torch.ops.higher_order.inductor_compiled_code,
        torch.ops._c10d_functional.reduce_scatter_tensor.default,
    }


def set_group_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    public = getattr(dist, "set_timeout", None)
    (public or dist.distributed_c10d._set_pg_timeout)(timeout, group)


def gloo_timeout(group: dist.ProcessGroup) -> timedelta:
    backend: Any = group._get_backend(torch.device("cpu"))
    return backend.options._timeout


@cache
def use_one_gloo_worker() -> None:
    """Give each gloo group that is made from now on one worker thread, in place of torch's two.

    The workers note each finished collective's name in one string, with no lock. A long name, as
    DTensor's all-gather has, is on the heap, which two such writes at once corrupt. torch passes
    no options on to gloo, so they are given to its constructor here.
    """
    gloo: Any = dist.ProcessGroupGloo
    construct = gloo.__init__

    def with_one_worker(self: Any, store: Any, rank: int, size: int, *more: Any, **kw: Any) -> None:
        if "timeout" not in kw:  # Not torch's own call, so it may bring options.
            return construct(self, store, rank, size, *more, **kw)
        options = gloo._Options()
        interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
        devices = [gloo.create_device(interface=name) for name in interfaces]
        options._devices = devices or [gloo.create_default_device()]
        options._timeout, options._threads = kw.pop("timeout"), 1
        for name, value in kw.items():  # torch 2.14 has enable_reconfigure.
            setattr(options, name, value)
        return construct(self, store, rank, size, options)

    gloo.__init__ = with_one_worker


def cpu_has_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def set_gpu_allocator(settings: str) -> None:
    """Configure CUDA's memory allocator, even after CUDA has started.

    PYTORCH_ALLOC_CONF is read only as CUDA starts, which importing a transformers model causes.
    """
    torch._C._accelerator_setAllocatorSettings(settings)


def overlap_tensor_collectives(group: dist.ProcessGroup) -> bool:
    """Have inductor fuse collectives with matmuls. False if the group's devices cannot."""
    import torch._inductor.config as inductor
    import torch.distributed._symmetric_memory as symmetric

    try:
        symmetric.rendezvous(symmetric.empty(1024, device=torch.device("cuda")), group)
    except RuntimeError:
        return False
    if enable := getattr(symmetric, "enable_symm_mem_for_group", None):
        enable(group.group_name)
    inductor._micro_pipeline_tp = True
    return True


def recompute_pointwise_results() -> None:
    """Have compiled backward passes make norms and activations again, and not keep them."""
    import torch._functorch.config as partitioner

    partitioner.ban_recompute_used_far_apart = False
    partitioner.ban_recompute_long_fusible_chains = False
    partitioner.ban_recompute_materialized_backward = False


def tune_flex_attention() -> None:
    """Have inductor time flex's tilings on the device, and leave matmuls to cuBLAS."""
    import torch._inductor.config as inductor

    inductor.max_autotune, inductor.max_autotune_gemm_backends = True, "ATEN"


def compile_every_cast() -> None:
    """Have fused kernels round to bfloat16 wherever eager code does."""
    import torch._inductor.config as inductor

    inductor.emulate_precision_casts = True


def allow_compiled_variants(count: int) -> None:
    """Let one function have `count` compiled graphs. Past the limit it would silently run eager."""
    import torch._dynamo.config as dynamo

    dynamo.recompile_limit = max(dynamo.recompile_limit, count)
    dynamo.accumulated_recompile_limit = max(dynamo.accumulated_recompile_limit, count)


def without_float8_wrapper(tensor: Tensor) -> Tensor:
    """The ordinary weight that torchao's all-gather wrapper holds."""
    if type(tensor).__name__ == "WeightWithDynamicFloat8CastTensor":
        return tensor._tensor  # type: ignore[attr-defined]
    return tensor


def float8_grouped_mm(rows: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    """torch's grouped_mm, computed in float8. torchao has it only as a prototype."""
    from torchao.prototype.moe_training import _to_fp8_rowwise_then_scaled_grouped_mm as kernel
    from torchao.prototype.moe_training.kernels import jagged_float8_scales as casts

    # torchao tunes this cast for each number of rows, which expert parallelism changes at every
    # call. Each of its tilings is right for any number, so it is tuned for the widths instead.
    casts._triton_fp8_per_group_colwise_scales_dual_kernel.keys = ["N1", "N2", "N_GROUPS"]
    return kernel(rows, weights, offs, rows.dtype, pad_token_groups_for_grouped_mm=False)


class _WatchedReduceScatter(DefaultReduceScatter):
    def __init__(self, watch: Callable[[Tensor], None], is_alone: bool) -> None:
        self._watch, self._is_alone = watch, is_alone
        self._input: Tensor | None = None

    def allocate(self, *args: Any, **options: Any) -> Tensor:
        buffer = super().allocate(*args, **options)
        # A lone shard has no reduce-scatter. FSDP asks for the output once the input is filled.
        if self._input is not None:
            self._watch(self._input)
        self._input = buffer if self._is_alone and self._input is None else None
        return buffer

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *args: Any, **kw: Any) -> Any:
        work = super().__call__(output_tensor, input_tensor, *args, **kw)
        self._watch(input_tensor)
        return work


def watch_unreduced_gradients(unit: FSDPModule, watch: Callable[[Tensor], None]) -> None:
    """Have `watch` called with this rank's own gradients of a unit, as one flat tensor.

    On a GPU it runs on FSDP's stream for reductions, beside the backward pass.
    """
    if group := unit._get_fsdp_state()._fsdp_param_group:
        is_alone = group._reduce_scatter_process_group.size() == 1
        unit.set_custom_reduce_scatter(_WatchedReduceScatter(watch, is_alone))


def forget_forward_passes(root: Any) -> None:
    """Clear FSDP's record of the units that have run, which only a backward pass would clear."""
    if isinstance(root, FSDPModule):
        context = root._get_fsdp_state()._comm_ctx
        for group in context.post_forward_order:
            group._post_forward_indices.clear()
        context.post_forward_order.clear()


def is_strided(placement: Placement) -> bool:
    return isinstance(placement, _StridedShard)


def make_dtensor(
    part: Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...], like: Tensor
) -> DTensor:
    """Wrap a local shard as a DTensor with the shape of `like`, on the device where it is.

    DTensor.from_local would move `part` to the mesh's device, which undoes CPU offload.
    """
    meta = TensorMeta(like.shape, like.stride(), part.dtype)
    return DTensor(part, DTensorSpec(mesh, placements, meta), requires_grad=False)


def same_spread(tensor: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that wraps a local shard as a DTensor sharded like `tensor`.

    The function holds no reference to `tensor` itself.
    """
    if not isinstance(tensor, DTensor):
        return lambda part: part
    spec = tensor._spec
    return lambda part: DTensor(part, spec, requires_grad=False)


def arrived(tensor: Tensor) -> Tensor:
    """The plain result of a collective that may still be under way."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def leaves(value: Any, kind: type) -> list[Any]:
    """The values of type `kind` within any nest of tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, kind)]


def map_tensors(function: Callable[[Any], Tensor], value: Any) -> Any:
    """Apply `function` to each tensor within any nest of tuples, lists and dicts."""
    return tree_map_only(Tensor, function, value)


def let_length_vary(vector: Tensor) -> Tensor:
    """Mark a tensor's first dimension as dynamic, so that no new length causes a recompile."""
    torch._dynamo.maybe_mark_dynamic(vector, 0)
    return vector


def compile_recomputed_side_effects() -> None:
    """Let a recomputed block be compiled although it sets a global.

    transformers' attention sets and resets one, which would leave its block uncompiled.
    """
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


@contextmanager
def with_parameters(module: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """Let tensors that are part of a graph stand in for parameters, which setattr refuses."""
    slots: list[tuple[Any, str, Tensor]] = []
    for name, value in values.items():
        path, _, leaf = name.rpartition(".")
        owner: Any = module.get_submodule(path)._parameters
        slots.append((owner, leaf, owner[leaf]))
        owner[leaf] = value
    try:
        yield
    finally:
        for owner, leaf, original in slots:
            owner[leaf] = original
