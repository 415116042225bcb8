"""From job.task to a task and its checks: the one place that knows the tasks by name."""

from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

from flame.config.schema import JobConfig

if TYPE_CHECKING:
    from flame.tasks.task import Task

_CHECKS = {
    "causal_lm": "flame.tasks.text_checks",
    "vision_language": "flame.tasks.vision_checks",
    "flow_matching": "flame.tasks.video_checks",
}


class Checks(Protocol):
    """A module that imports no torch, so that it can run before launch."""

    def check(self, config: JobConfig) -> None: ...

    def notices(self, config: JobConfig) -> list[str]: ...


def checks_of(config: JobConfig) -> Checks:
    return cast(Checks, import_module(_CHECKS[config.job.task]))


def new_task(config: JobConfig) -> "Task":
    match config.job.task:
        case "causal_lm":
            from flame.tasks.causal_lm import CausalLM

            return CausalLM(config.model, config.training, config.parallelism)
        case "vision_language":
            from flame.tasks.vision_language import VisionLanguage

            return VisionLanguage(config.model, config.vision, config.training, config.parallelism)
        case "flow_matching":
            from flame.tasks.flow_matching import FlowMatching

            return FlowMatching(config.model, config.video, config.training, config.validation)
