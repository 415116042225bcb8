"""job.task vision_language: next-token prediction on text with images in it."""

import re
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from flame.config.option import Feature
from flame.config.schema import JobConfig
from flame.engine.task_definition import TaskDefinition
from flame.plugins import TASKS
from flame.tasks.vision.config import VisionConfig
from flame.tasks.vision.families import VISION_FAMILIES

if TYPE_CHECKING:
    from flame.data.task_data import RecordData
    from flame.engine.task import Task


@TASKS.register("vision_language")
class Vision(TaskDefinition):
    section = ("vision", VisionConfig)
    features = (
        *("row_length", "packing", "token_shares", "record_stream", "transforms", "mock_data"),
        *("model_config", "model_library", "remote_code", "attention_kernels", "logits"),
        *("split_layers", "float8", "lora"),
    )
    reasons: ClassVar[dict[Feature, str]] = {
        "pipeline": "it has no pipeline parallelism",
        "roles": "flame knows the roles of a language model's parameters only",
    }
    model_types = tuple(VISION_FAMILIES)
    auto_class = "AutoModelForImageTextToText"
    held_out_size = 1 << 17  # The rows' pixels stay in memory.

    def data_files(self, job: JobConfig, source: Any) -> list[str]:
        from flame.data.sources.held_out import source_locations

        return source_locations(source, job.training, with_media=True)

    def check(self, job: JobConfig) -> None:
        from flame.tasks.vision.checks import check

        check(job)

    def notices(self, job: JobConfig) -> list[str]:
        from flame.tasks.vision.checks import notices

        return notices(job)

    def build(self, job: JobConfig) -> "Task":
        from flame.engine.task import Task
        from flame.tasks.vision.model import VisionLanguage

        model = VisionLanguage(job.model, job.section(VisionConfig), job.training, job.parallelism)
        return Task(model, _data(job, model.config, model.encoder))

    def trains_most_weights(self, job: JobConfig) -> bool:
        return "language" not in job.section(VisionConfig).freeze

    def base_models(self, job: JobConfig) -> list[str | None]:
        return [job.model.pretrained, job.section(VisionConfig).encoder]

    def build_data(self, job: JobConfig) -> "RecordData":
        self.check(job)
        from flame.tasks.vision.model import load_encoder

        return _data(job, *load_encoder(job.model, job.section(VisionConfig)))

    def load_processor(self, source: str, config: Any, trusted: bool) -> Any:
        from flame.config.model import ModelConfig
        from flame.tasks.vision.checks import require_pillow

        require_pillow()
        from flame.tasks.vision.processor import ProcessorEncoder

        section = ModelConfig(pretrained=source, tokenizer_path=source, trust_remote_code=trusted)
        return ProcessorEncoder(config, section, VisionConfig())

    def published_name(self, config: Any, name: str) -> str:
        """Published CLIP and SigLIP encoders have one more level, which transformers 4 needs."""
        if not config.vision_config.model_type.endswith("_vision_model"):
            return name
        return re.sub(r"^vision_tower\.(?!vision_model\.)", r"\g<0>vision_model.", name)


def _data(job: JobConfig, model_config: Any, encoder: Any) -> Any:
    from flame.tasks.vision.data.task_data import ImageTextData
    from flame.tasks.vision.processor import require_own_processor

    vision = job.section(VisionConfig)
    check = partial(require_own_processor, model_config, job.model, vision)
    return ImageTextData(job.training, vision, encoder, check)
