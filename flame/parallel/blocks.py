"""What wraps each block's forward: compilation, recomputation and the offload of activations.

Each replaces the forward and not the module, so parameter names stay as they are. Blocks are
compiled one at a time, and equal ones share a compiled graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from flame.config.schema import OffloadConfig, RecomputeConfig, TrainingConfig
from flame.dtensors import local
from flame.kernels.selection import Compiler
from flame.models.plan import ModelPart
from flame.parallel.precision import Cast
from flame.torch_compat import (
    MATMUL_OPS,
    arrived,
    attention_and_scatter_ops,
    compile_recomputed_side_effects,
    let_length_vary,
    recompute_pointwise_results,
    same_spread,
)


def wrap_blocks(
    part: ModelPart,
    training: TrainingConfig,
    recompute: RecomputeConfig,
    offload: OffloadConfig,
    cast: Cast | None,
    device: torch.device,
) -> None:
    """Give each of a part's blocks its cast, compilation, recomputation and offload."""
    compiler = make_compiler(training)

    def wrap(index: int, block: nn.Module, rows_vary: bool) -> None:
        # A cast lies outside of compiled code, and inside of whatever else runs the block again.
        if cast and not compiler:
            cast(block)
        # Choosing among operators has to happen where the compiler sees them; a whole block is
        # recomputed from outside, so that plain and recomputed blocks share one compiled graph.
        if is_per_op(recompute):
            recompute_block(block, index, recompute)
            if compiler:
                compile_recomputed_side_effects()
        if compiler:
            compiled = compiler(block.forward)
            block.forward = for_any_row_count(compiled) if rows_vary else compiled
            if cast:
                cast(block)
        if not is_per_op(recompute):
            recompute_block(block, index, recompute)
        if offload.mode == "full":
            offload_block(block, device)

    for index, block in part.blocks.items():
        wrap(index, block, rows_vary=False)
    for index, block in enumerate(part.encoder.blocks if part.encoder else ()):
        wrap(index, block, rows_vary=True)


def make_compiler(training: TrainingConfig) -> Compiler | None:
    """torch.compile with the job's settings, or None if the job does not compile."""
    if not training.compile:
        return None
    # The backward pass reads their inputs anyway, so this costs one write of each.
    recompute_pointwise_results()
    return partial(torch.compile, backend=training.compile_backend, dynamic=False)


def for_any_row_count(compiled: Callable) -> Callable:
    """Wrap a compiled function so that one graph serves any number of rows."""

    def forward(hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return compiled(let_length_vary(hidden), *args, **kwargs)

    return forward


def is_per_op(config: RecomputeConfig) -> bool:
    """Whether recomputation chooses among a block's operators, and not among blocks."""
    return config.mode == "selective" and config.selective_ac_option == "op"


def recompute_block(block: nn.Module, index: int, config: RecomputeConfig) -> None:
    """Have the backward pass run the block again, if the config selects this block."""
    if config.mode == "none":
        return
    options: dict[str, Any] = {"use_reentrant": False}
    if is_per_op(config):
        options["context_fn"] = _keep_costly_results
    elif config.mode == "selective" and index % int(config.selective_ac_option):
        # The first of each n: the model's last block is needed again at once, so saves nothing.
        return
    forward = block.forward

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, **options, **kwargs)

    block.forward = recomputed


def _keep_costly_results() -> Any:
    """Keep attention, reduce-scatters and every second matmul; recompute the rest."""
    costly = attention_and_scatter_ops() | {torch.ops.flame.document_attention.default}
    matmuls = {False: 0, True: 0}

    def policy(ctx: Any, op: Callable, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        keep = op in costly
        if op in MATMUL_OPS:
            matmuls[ctx.is_recompute] += 1
            keep = matmuls[ctx.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def offload_block(block: nn.Module, device: torch.device) -> None:
    """Keep what the block saves for its backward pass in CPU memory. Weights stay put."""
    forward = block.forward

    def offloaded(*args: Any, **kwargs: Any) -> Any:
        weights = {_storage(local(parameter)) for parameter in block.parameters()}

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            part = arrived(local(tensor))
            if _storage(part) in {None, *weights} or 0 in part.stride():
                return lambda: tensor
            host, home = _copied(part, "cpu", pin_memory=device.type == "cuda"), part.device
            spread = same_spread(tensor)
            return lambda: spread(_copied(host, home))

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda restore: restore()):
            return forward(*args, **kwargs)

    block.forward = offloaded


def _copied(tensor: Tensor, device: torch.device | str, pin_memory: bool = False) -> Tensor:
    """A copy on another device with the same strides, which compiled code checks."""
    copy = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device, pin_memory=pin_memory
    )
    return copy.copy_(tensor, non_blocking=True)


def _storage(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if type(tensor) is Tensor else None
