"""job.task causal_lm: next-token prediction on text."""

from functools import partial
from typing import TYPE_CHECKING, Any, get_args

from flame.plugins import TASKS
from flame.task_definition import Feature, TaskDefinition

if TYPE_CHECKING:
    from flame.config.schema import JobConfig
    from flame.engine.task import Task


@TASKS.register("causal_lm")
class Text(TaskDefinition):
    features = get_args(Feature)

    def check(self, job: "JobConfig") -> None:
        from flame.tasks.text.checks import check

        check(job)

    def notices(self, job: "JobConfig") -> list[str]:
        from flame.tasks.text.checks import notices

        return notices(job)

    def build(self, job: "JobConfig") -> "Task":
        from flame.tasks.text.task import CausalLM

        return CausalLM(job.model, job.training, job.parallelism, job.moe)

    def open_rows(self, job: "JobConfig") -> tuple[Any, Any]:
        from flame.data.stream.packed import open_stream
        from flame.data.stream.tokenizing import checked_tokenizer

        tokenizer = checked_tokenizer(job.training, job.model)
        return tokenizer, partial(open_stream, job.training, tokenizer)

    def epoch_tokens(self, job: "JobConfig") -> int:
        from flame.data.stream.epochs import epoch_tokens
        from flame.data.stream.tokenizing import checked_tokenizer

        return epoch_tokens(job.training, checked_tokenizer(job.training, job.model))
