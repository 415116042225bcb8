"""The job that a ladder forecasts: whether it can have one, and its model's cost at any size."""

from dataclasses import dataclass, replace
from typing import Any

from flame.config.consistency import check_required
from flame.config.layout import resolve_layout
from flame.config.model import MtpConfig
from flame.config.outputs import CheckpointConfig
from flame.config.scaling import ScalingConfig
from flame.config.schema import JobConfig, ParallelismConfig
from flame.config.settings import merge_tables
from flame.data.stream.sizes import Effort
from flame.engine.flops import token_flops
from flame.engine.plan import from_scratch, plan_run
from flame.engine.task import TaskModel
from flame.engine.task_definition import definition_of
from flame.errors import UserError
from flame.log import quietly
from flame.models.libraries import import_custom
from flame.models.scaling import RoleRefusal
from flame.plugins import OPTIMIZERS
from flame.tools.data_stats.counting import job_stats
from flame.tools.ladder.shrinking import SmallModel

BY_HAND = "Train some sizes with flame sweep, and give their losses to flame ladder --fit."


def require_pretraining(config: JobConfig) -> None:
    """Refuse a job whose loss small copies of its model would not foretell."""
    if config.job.task != "causal_lm":
        raise UserError(
            f"A ladder shrinks text models, and job.task is {config.job.task}. {BY_HAND}"
        )
    starts = {
        "model.pretrained": config.model.pretrained,
        "checkpoint.initial_load_path": config.checkpoint.initial_load_path,
        "lora.rank": config.lora.rank,
    }
    for key in (key for key, value in starts.items() if value):
        raise UserError(
            f"With {key} the job builds on trained weights, which a smaller model cannot take. "
            "To forecast that model from scratch, unset it, and give model.config and "
            "model.tokenizer_path. To tune this job's rate, use flame sweep."
        )
    if config.distill.teacher:
        raise UserError(
            "With distill.teacher, how much a student learns depends on its distance from the "
            "teacher, and follows no such law. Unset it to forecast the job without one. To tune "
            "this job's rate, use flame sweep."
        )
    if config.stages:
        raise UserError(
            "A ladder forecasts one schedule on one mix of data, and the job has [[stages]]. Give "
            "it the pretraining alone, with any cooldown as lr_scheduler.decay_ratio. Then add the "
            "later stages to the recipe.toml that it writes."
        )
    if OPTIMIZERS.get(config.optimizer.name, "optimizer.name").__module__ != "flame.optim":
        raise UserError(
            f"A ladder carries its rate by [scaling], which has no rule for {config.optimizer.name}"
            f". Use AdamW or Muon. Or: {BY_HAND}"
        )
    if not config.validation.dataset:
        raise UserError("A ladder forecasts the held-out loss. Set validation.dataset.")
    check_required(config)


@dataclass(frozen=True)
class Cost:
    """The weights that a model multiplies each token by, and the FLOPs of training on a token."""

    parameters: float
    flops: float


@dataclass(frozen=True)
class Target:
    """The job, planned as a new run on the ranks that it is meant for."""

    # As it was given, with its global batch spelt out.
    config: JobConfig
    steps: int
    # All the fields of its model's config, also those that are left at their defaults.
    fields: dict[str, Any]
    cost: Cost

    @classmethod
    def of(cls, config: JobConfig, ranks: int) -> "Target":
        require_pretraining(config)
        try:
            config.training.global_batch_size or resolve_layout(config.parallelism, ranks)
        except UserError as error:
            raise UserError(
                f"The job's batch depends on its ranks, and its layout does not fit the {ranks} "
                "here. Set training.global_batch_size."
            ) from error
        if path := config.experimental.custom_model_path:
            import_custom(path)
        model = _model(_without_mtp(config))
        cost, stage = _cost(config, model), plan_run(config, ranks, from_scratch).jobs[0].stage
        training = replace(config.training, global_batch_size=stage.global_rows)
        return cls(config.with_section(training), stage.end, model.model_fields(), cost)

    @property
    def rows(self) -> int:
        return self.config.training.global_batch_size or 0

    @property
    def tokens(self) -> int:
        return self.steps * self.rows * self.config.training.seq_len

    @property
    def flops(self) -> float:
        return self.tokens * self.cost.flops

    def cost_at(self, model: SmallModel) -> Cost:
        """The cost of a smaller model. Raises `UserError` if that cannot be built or run."""
        overrides = merge_tables(self.config.model.overrides, model.overrides)
        job = self.config.with_section(replace(self.config.model, overrides=overrides))
        return _cost(job, _model(_without_mtp(job)))

    def scaling_from(self, base: SmallModel) -> ScalingConfig:
        """The job's [scaling], or else one from `base` that its model can take."""
        own = self.config.scaling
        whole = ScalingConfig(base_width=base.width, base_depth=own.base_depth or base.depth)
        for scaling in [own] if own.base_width else [whole, replace(own, base_width=base.width)]:
            try:
                _model(self.config.with_section(scaling)).parameter_roles()
                return scaling
            except RoleRefusal as error:
                refusal = error.fault
        raise UserError(f"A ladder carries its rate by [scaling]. {refusal} {BY_HAND}")

    def passes(self) -> dict[str, float]:
        """How often the job reads each of its sources, as a sample of them tells."""
        length: Any = dict.fromkeys(["tokens", "epochs", "flops", "stop_at_step"])
        job = self.config.with_section(replace(self.config.training, steps=self.steps, **length))
        with quietly():
            stats = job_stats(
                job.with_section(CheckpointConfig(enable_checkpoint=False)), 1, Effort()
            )
        return {source.name: source.passes for source in stats}


def _without_mtp(job: JobConfig) -> JobConfig:
    """The job without multi-token prediction, whose modules cost FLOPs but are not scored."""
    return job.with_section(MtpConfig())


def _model(job: JobConfig) -> TaskModel:
    job, definition = job.with_section(ParallelismConfig()), definition_of(job.job.task)
    with quietly():
        definition.check(job)
        return definition.build(job).model


def _cost(job: JobConfig, model: TaskModel) -> Cost:
    with quietly():
        if not (parameters := model.matrix_parameters()):
            raise UserError(f"flame cannot count this model's FLOPs, as a ladder must. {BY_HAND}")
    return Cost(parameters, token_flops(job))
