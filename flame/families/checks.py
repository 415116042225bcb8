"""Whether a model can be split as the job asks."""

import math
from typing import Any, Literal

from flame.config.layout import DEGREE_KEYS, divisors, nearest_multiples, nearest_values
from flame.config.schema import ParallelismConfig, TrainingConfig
from flame.errors import UserError
from flame.families.family import FAMILIES
from flame.families.shape import Shape, is_described
from flame.families.stages import split_stages


def context_method(shape: Shape, parallelism: ParallelismConfig) -> Literal["allgather", "ulysses"]:
    method = parallelism.context_parallel_rotate_method
    if method != "alltoall":
        return method
    ways = parallelism.tensor_parallel_degree * parallelism.context_parallel_degree
    return "ulysses" if shape.kv_heads % ways == 0 else "allgather"


def check_model(
    fields: dict[str, Any], training: TrainingConfig, parallelism: ParallelismConfig
) -> None:
    if not is_described(fields):
        _check_only_data_parallel(fields["model_type"], training, parallelism)
        return
    shape = Shape.from_fields(fields)
    check_heads(shape)
    check_split(shape, training.seq_len, parallelism)


def check_heads(shape: Shape) -> None:
    if shape.heads % shape.kv_heads:
        raise UserError(
            f"The model's {shape.kv_heads} key-value heads do not divide its {shape.heads} "
            f"attention heads. Use {nearest_values(shape.kv_heads, divisors(shape.heads))} "
            "key-value heads."
        )
    if shape.head_dim % 2 or not shape.head_dim:
        raise UserError(
            f"The model's heads are {shape.head_dim} wide, but rotary embeddings need an even "
            "width. Change hidden_size, head_dim or the number of heads."
        )


def check_split(shape: Shape, seq_len: int, parallelism: ParallelismConfig) -> None:
    tensor, context = parallelism.tensor_parallel_degree, parallelism.context_parallel_degree
    sizes = {
        "attention heads": shape.heads,
        "key-value heads": shape.kv_heads,
        "MLP columns": shape.mlp,
    }
    if uneven := [f"{size} {name}" for name, size in sizes.items() if size % tensor]:
        raise UserError(
            f"parallelism.tensor_parallel_degree {tensor} does not divide the model's "
            f"{', '.join(uneven)}. "
            f"Use {nearest_values(tensor, divisors(math.gcd(*sizes.values())))}."
        )

    method = context_method(shape, parallelism)
    local_kv_heads = shape.kv_heads // tensor
    if method == "ulysses" and local_kv_heads % context:
        raise UserError(
            f"With ulysses, parallelism.context_parallel_degree {context} must divide the "
            f"{local_kv_heads} key-value heads of a rank ({shape.kv_heads} over "
            f"tensor_parallel_degree {tensor}). "
            f"Use {nearest_values(context, divisors(local_kv_heads))}, "
            "or set parallelism.context_parallel_rotate_method to allgather."
        )

    factors = {"tensor_parallel_degree": tensor, "context_parallel_degree": context}
    reasons = [f"{name} {factor}" for name, factor in factors.items() if factor > 1]
    parts = tensor * context
    if context > 1 and method == "allgather":
        parts *= 2
        reasons.append("2 for causal load balancing")
    if seq_len % parts:
        raise UserError(
            f"training.seq_len {seq_len} must be a multiple of {parts} ({' x '.join(reasons)}). "
            f"Use {nearest_multiples(seq_len, parts)}."
        )
    split_stages(shape, parallelism)


def _check_only_data_parallel(
    model_type: str, training: TrainingConfig, parallelism: ParallelismConfig
) -> None:
    supported = f"{', '.join(FAMILIES)} and fla's transformer"
    for axis in ("tensor", "context", "pipeline"):
        key = DEGREE_KEYS[axis]
        if (degree := getattr(parallelism, key)) > 1:
            raise UserError(
                f"parallelism.{key} is {degree}, but a {model_type} model has no {axis} "
                f"parallelism; only {supported} do. Set it to 1, and the ranks share the data."
            )
    if training.varlen:
        raise UserError(
            f"training.varlen cannot keep a {model_type} model's documents apart; it can for "
            f"{supported}. Switch it off."
        )
