"""A user's task, as `flame.api.task` takes it: one record a row, and a loss for each row."""

from typing import TYPE_CHECKING, Any, ClassVar

from flame.config.option import Feature
from flame.config.schema import JobConfig
from flame.engine.task_definition import TaskDefinition
from flame.errors import UserError

if TYPE_CHECKING:
    from flame.engine.task import Task

METHODS = ("model", "encode", "loss")


class Custom(TaskDefinition):
    """The definition of a task that a user has written as a class with three methods."""

    users_class: ClassVar[Any]

    features = ("row_length", "record_stream", "transforms", "model_config", "remote_code")
    unused = ("token_shares",)
    held_out_size = 4096
    reasons: ClassVar[dict[Feature, str]] = {
        "roles": "flame knows the roles of a language model's parameters only",
        "packing": "each of its rows is one record",
        "split_layers": "it has data parallelism only (FSDP and HSDP)",
        "pipeline": "it has data parallelism only (FSDP and HSDP)",
    }

    def check(self, job: JobConfig) -> None:
        from flame.config.consistency import check_required
        from flame.data.sources.checks import check_data, holds_only_ids
        from flame.data.sources.held_out import check_held_out, held_out_sources
        from flame.data.sources.spec import source_specs

        check_required(job)
        check_data(job.training, job.model.tokenizer_path or "")
        check_held_out(job.training, job.validation)
        held_out = [each.spec for each in held_out_sources(job.training, job.validation)]
        for spec in [*source_specs(job.training), *held_out]:
            if holds_only_ids(spec):
                raise UserError(f"job.task {job.job.task} takes records, and {spec.name} has none.")

    def build(self, job: JobConfig) -> "Task":
        from flame.engine.task import Task
        from flame.tasks.custom.model import CustomModel

        model = CustomModel(self.users_class, job)
        return Task(model, model.data)


def define(users_class: Any) -> type[TaskDefinition]:
    """A TaskDefinition for the user's class, unless it is one already."""
    if issubclass(users_class, TaskDefinition):
        return users_class
    if missing := [name for name in METHODS if not hasattr(users_class, name)]:
        raise UserError(f"The task {users_class.__name__} lacks the methods {', '.join(missing)}.")
    fields = {"users_class": users_class, "__module__": users_class.__module__}
    return type(users_class.__name__, (Custom,), fields)
