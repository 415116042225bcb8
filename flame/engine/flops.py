"""The cost of a token, by which a length in training.flops becomes one in steps."""

from collections.abc import Callable
from dataclasses import replace

from flame.config.schema import JobConfig, ParallelismConfig, PlannedStage
from flame.engine.task_definition import definition_of
from flame.errors import UserError
from flame.log import quietly

# Gives the FLOPs of training on one of a job's tokens.
Cost = Callable[[JobConfig], float]


def token_flops(config: JobConfig) -> float:
    """The FLOPs of training on one token, as the metrics count them. This imports torch.

    With training.varlen, every document is taken to be as long as it may be.
    """
    import numpy as np

    from flame.data.stream.packer import longest_segment
    from flame.families.model_config import read_model_fields
    from flame.models.check.before_launch import check_model
    from flame.models.libraries import import_custom

    # flame plan takes a job with no data and no tokenizer, and has yet to choose its layout.
    model = replace(config.model, tokenizer_path=config.model.tokenizer_path or "bytes")
    config = config.with_section(model).with_section(ParallelismConfig())
    check_model(read_model_fields(model), config)
    definition, length = definition_of(config.job.task), config.training.seq_len
    if config.experimental.custom_model_path:
        import_custom(config.experimental.custom_model_path)
    positions = np.arange(length)[None] % longest_segment(config.training)
    row = {"input_ids": np.zeros_like(positions), "position_ids": positions}
    with quietly():
        flops = definition.build(config).model.flops(row)
    if not flops:
        raise UserError(
            "training.flops cannot be used, since flame cannot count this model's FLOPs. Give the "
            "length as steps, tokens or epochs."
        )
    return flops / length


def stage_flops(
    job: JobConfig, was: PlannedStage | None, done: int, trained: int, cost: Cost | None
) -> tuple[float, float]:
    """Return a stage's `token_flops` and `excess_flops`. It has `trained` tokens by step `done`."""
    earlier, excess = (was.token_flops, was.excess_flops) if was else (0.0, 0.0)
    flops = cost(job) if cost and job.training.flops else earlier
    if was and was.start < done and earlier:
        excess += trained * (earlier - flops)
    return flops, excess
