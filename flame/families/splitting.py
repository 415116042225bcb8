"""How a job's parallelism splits a model: along which axes, and which blocks go where."""

import re
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from flame.config.layout import nearest_multiples
from flame.config.schema import ParallelismConfig
from flame.errors import UserError
from flame.families.family import AXES, Axis
from flame.families.shape import Shape


def degree_key(axis: str) -> str:
    """The name of the key in `[parallelism]` that sets an axis's degree."""
    return f"{axis}_parallel_degree"


def split_axes(parallelism: ParallelismConfig) -> dict[Axis, int]:
    """The degree of each axis that splits the model itself, where that is above 1."""
    return {axis: n for axis in AXES if (n := getattr(parallelism, degree_key(axis))) > 1}


def context_method(
    kv_heads: int, parallelism: ParallelismConfig
) -> Literal["allgather", "ulysses"]:
    """How context parallelism is done. `alltoall` means ulysses if the heads divide."""
    method = parallelism.context_parallel_rotate_method
    if method != "alltoall":
        return method
    ways = parallelism.tensor_parallel_degree * parallelism.context_parallel_degree
    return "ulysses" if kv_heads % ways == 0 else "allgather"


SPLIT_POINT = re.compile(r"(?:(?:model\.)?layers\.)?([0-9]{1,9})")
SETTING = "parallelism.pipeline_parallel_split_points"


class Counted(NamedTuple):
    """The block count and sizes by which to balance the pipeline of a model without a `Shape`."""

    layers: int
    block_matrix_parameters: int = 1
    head_parameters: int = 0
    mtp_matrix_parameters: int = 0


Sizes = Shape | Counted


def pipeline_blocks(shape: Sizes, parallelism: ParallelismConfig) -> list[range]:
    """The blocks of each model part, in order. Of p ranks, rank r holds r, r + p, ..."""
    if parallelism.pipeline_parallel_degree == 1:
        return [range(shape.layers)]
    if parallelism.pipeline_parallel_split_points:
        starts = _given_starts(shape, parallelism)
    else:
        starts = list(accumulate(_balanced_sizes(shape, parallelism)))[:-1]
    return [range(start, end) for start, end in pairwise([0, *starts, shape.layers])]


def _balanced_sizes(shape: Sizes, parallelism: ParallelismConfig) -> list[int]:
    """How many blocks each model part gets, so that the slowest has the least work."""
    ranks = parallelism.pipeline_parallel_degree
    per_rank = 2 if parallelism.is_interleaved else 1
    parts = ranks * per_rank
    if parts > shape.layers:
        cure = f"Set parallelism.pipeline_parallel_degree to {max(shape.layers // per_rank, 1)}"
        if ranks <= shape.layers:
            cure += ", or use the 1F1B schedule"
        raise UserError(
            f"{parallelism.pipeline_parallel_schedule} on {ranks} pipeline ranks makes {parts} "
            f"model parts, but the model has only {shape.layers} layers. {cure}."
        )

    def sizes(last: int) -> list[int]:
        # Spare blocks go to late parts, which hold the fewest microbatches' activations.
        each, spare = divmod(shape.layers - last, parts - 1)
        return [each] * (parts - 1 - spare) + [each + 1] * spare + [last]

    def costs(blocks: list[int]) -> list[int]:
        work = [count * shape.block_matrix_parameters for count in blocks]
        work[-1] += shape.head_parameters + shape.mtp_matrix_parameters
        return sorted(work, reverse=True)

    return min(map(sizes, range(1, shape.layers // parts + 2 - (parts == shape.layers))), key=costs)


def _given_starts(shape: Sizes, parallelism: ParallelismConfig) -> list[int]:
    """The first block of each model part after the first, from the user's split points."""
    points = parallelism.pipeline_parallel_split_points
    starts = []
    for point in points:
        match = SPLIT_POINT.fullmatch(point)
        if not match or not 0 < int(match[1]) < shape.layers:
            raise UserError(
                f"{SETTING} has {point!r}. Every part needs one of the model's {shape.layers} "
                f"layers, so name blocks from layers.1 to layers.{shape.layers - 1}."
            )
        starts.append(int(match[1]))
    if starts != sorted(set(starts)):
        raise UserError(f"{SETTING} must rise, with no repeats, but are {', '.join(points)}.")

    ranks, parts = parallelism.pipeline_parallel_degree, len(starts) + 1
    if parallelism.is_interleaved:
        fits = parts % ranks == 0 and parts > ranks
        wanted = nearest_multiples(parts, ranks) if parts > 2 * ranks else str(2 * ranks)
    else:
        fits, wanted = parts == ranks, str(ranks)
    if not fits:
        raise UserError(
            f"{SETTING} make {parts} model parts, but {parallelism.pipeline_parallel_schedule} on "
            f"{ranks} pipeline ranks needs {wanted}. Give one point fewer than parts, "
            "or none for a balanced split."
        )
    return starts


def own_blocks(shape: Sizes, parallelism: ParallelismConfig, rank: int) -> dict[int, range]:
    """The blocks of each model part that this pipeline rank holds, by the part's index."""
    parts = list(enumerate(pipeline_blocks(shape, parallelism)))
    return dict(parts[rank :: parallelism.pipeline_parallel_degree])


def teachers_layout(parallelism: ParallelismConfig, has_experts: bool) -> ParallelismConfig:
    """How a teacher is split: as the student is, but for experts that it does not have."""
    if parallelism.pipeline_parallel_degree > 1:
        raise UserError(
            "A teacher cannot be used with pipeline parallelism. Set "
            "parallelism.pipeline_parallel_degree to 1: FSDP shards both models over those ranks."
        )
    return parallelism if has_experts else replace(parallelism, expert_parallel_degree=1)
