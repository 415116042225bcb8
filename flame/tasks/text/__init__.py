"""job.task causal_lm: next-token prediction on text."""

from typing import TYPE_CHECKING, get_args

from flame.config.option import Feature
from flame.config.schema import JobConfig
from flame.engine.task_definition import TaskDefinition
from flame.plugins import TASKS

if TYPE_CHECKING:
    from flame.data.task_data import RecordData
    from flame.engine.task import Task


@TASKS.register("causal_lm")
class Text(TaskDefinition):
    features = get_args(Feature)

    def check(self, job: JobConfig) -> None:
        from flame.config.consistency import check_required
        from flame.config.model import ModelConfig
        from flame.data.sources.checks import check_data
        from flame.data.sources.held_out import check_held_out
        from flame.engine.harness.library import check_tasks
        from flame.families.model_config import read_model_fields
        from flame.models.check.before_launch import check_model

        model = job.model
        check_required(job)
        check_data(job.training, model.tokenizer_path or "")
        check_held_out(job.training, job.validation)
        check_tasks(job)
        # Last, because a hub model's config is the only thing here that needs the network.
        check_model(read_model_fields(model), job)
        if model.pretrained and model.pretrained != model.config:
            read_model_fields(ModelConfig(pretrained=model.pretrained, library=model.library))
        if job.distill.teacher:  # Its imports would slow every other job's checks.
            from flame.models.check.teacher import check_teacher

            check_teacher(job)

    def check_records(self, job: JobConfig) -> None:
        from flame.data.plan.first_records import check_first_records
        from flame.data.sources.spec import source_specs
        from flame.data.stream.source import naming_source

        for spec in source_specs(job.training):
            with naming_source(spec.name):
                check_first_records(spec, job.training)

    def notices(self, job: JobConfig) -> list[str]:
        from flame.data.sources.checks import data_notices
        from flame.data.sources.held_out import held_out_notices
        from flame.families.model_config import model_notices, read_model_fields
        from flame.families.shape import Shape, is_described
        from flame.models.check.before_launch import rotation_notice

        fields = read_model_fields(job.model)
        shape = Shape.from_fields(fields) if is_described(fields) else None
        return [
            *["Unlike in fla-org/flame, every document ends in one EOS."] * job.is_from_fla,
            *model_notices(job.model),
            *rotation_notice(shape, job.parallelism),
            *data_notices(job.training),
            *held_out_notices(job.training, job.validation),
        ]

    def build(self, job: JobConfig) -> "Task":
        from flame.tasks.text.task import TextTask

        return TextTask(job)

    def build_data(self, job: JobConfig) -> "RecordData":
        from flame.data.stream.tokenizing import checked_tokenizer
        from flame.tasks.text.data import TextData

        return TextData(job.training, checked_tokenizer(job.training, job.model))
