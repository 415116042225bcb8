"""Whether a model can be split as the job asks."""

import math
from typing import Any, Literal

from flame.config.layout import DEGREE_KEYS, divisors, nearest_multiples, nearest_values
from flame.config.schema import JobConfig, ParallelismConfig
from flame.errors import UserError
from flame.families.family import FAMILIES, FLA_FAMILIES, Family
from flame.families.library import library_of, require_fla
from flame.families.shape import Shape, is_described
from flame.families.stages import split_stages
from flame.task_definition import definitions


def context_method(shape: Shape, parallelism: ParallelismConfig) -> Literal["allgather", "ulysses"]:
    method = parallelism.context_parallel_rotate_method
    if method != "alltoall":
        return method
    ways = parallelism.tensor_parallel_degree * parallelism.context_parallel_degree
    return "ulysses" if shape.kv_heads % ways == 0 else "allgather"


def rotation_notice(shape: Shape | None, parallelism: ParallelismConfig) -> list[str]:
    is_split = parallelism.context_parallel_degree > 1
    if not is_split or parallelism.context_parallel_rotate_method != "alltoall":
        return []
    method = context_method(shape, parallelism) if shape else "decided by the custom model's heads"
    return [
        "Unlike in fla-org/flame, the rotate method alltoall means ulysses where the heads "
        f"divide, and allgather otherwise. Here it is {method}."
    ]


def check_model(fields: dict[str, Any], config: JobConfig) -> None:
    """What can be told before the model's code is imported. The ranks check the rest."""
    model, model_type = config.model, fields["model_type"]
    has_own_code = config.experimental.custom_model_path or config.job.plugins
    for name, task in definitions().items():
        if model_type in task.model_types:
            raise UserError(
                f"{model.config} is a {model_type} model, which takes more than text. "
                f"Set job.task to {name}."
            )
    if is_described(fields) and model.library != "fla":
        shape = Shape.from_fields(fields)
        check_heads(shape)
        check_split(shape, config.training.seq_len, config.parallelism)
    elif has_own_code or (model.trust_remote_code and "auto_map" in fields):
        return
    elif library_of(fields, model.library) == "fla":
        check_axes(model_type, FLA_FAMILIES.get(model_type), config.parallelism)
        require_fla(model_type)
    else:
        check_axes(model_type, None, config.parallelism)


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


def check_axes(model_type: str, family: Family | None, parallelism: ParallelismConfig) -> None:
    for axis in ("tensor", "context", "pipeline"):
        key, is_context = DEGREE_KEYS[axis], axis == "context"
        has_axis = family is not None and not (is_context and family.own_kernels)
        if (degree := getattr(parallelism, key)) > 1 and not has_axis:
            supported = [*FAMILIES, "fla's transformer", *(() if is_context else FLA_FAMILIES)]
            raise UserError(
                f"parallelism.{key} is {degree}, but a {model_type} model has no {axis} "
                f"parallelism; only {', '.join(supported)} and custom models with a Family do. "
                "Set it to 1, and the ranks share the data."
            )
