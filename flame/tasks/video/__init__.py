"""The task flow_matching: text-to-video diffusion on a Wan pipeline from diffusers.

`data/` turns captioned clips into rows of latents, which it keeps in `cache`. `model` is the
transformer with its loss, and `wan/` the pretrained pipeline around it. `task` joins model and
data, and `export` writes the result as diffusers loads it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from flame.config.option import Feature
from flame.config.schema import JobConfig
from flame.engine.task_definition import TaskDefinition
from flame.plugins import TASKS
from flame.run_folder import PIPELINE_INDEX
from flame.tasks.video.config import VideoConfig

if TYPE_CHECKING:
    from flame.engine.task import Task
    from flame.export.task_hooks import Request


@TASKS.register("flow_matching")
class Video(TaskDefinition):
    """What the launcher knows of the task without torch: its keys, features and checks."""

    section = ("video", VideoConfig)
    features = ("mock_data", "lora")
    held_out_size = 64
    unused = ("row_length", "packing", "token_shares", "record_stream", "remote_code")
    reasons: ClassVar[dict[Feature, str]] = {
        "roles": "flame knows the roles of a language model's parameters only",
        "split_layers": "it has data parallelism only (FSDP and HSDP)",
        "pipeline": "it has data parallelism only (FSDP and HSDP)",
        "float8": "it has no float8",
        "logits": "its loss has no logits",
        "model_config": "the pipeline's own config decides the model",
        "model_library": "the pipeline's own config decides the model",
        "attention_kernels": "diffusers chooses the kernel, by DIFFUSERS_ATTN_BACKEND",
    }

    def data_files(self, job: JobConfig, source: Any) -> list[str] | None:
        from flame.data.formats.webdataset import names_shards
        from flame.data.sources.held_out import with_only
        from flame.tasks.video.data.listing import local_clips
        from flame.tasks.video.data.sources import clip_sources

        if source.kind == "builtin" or names_shards(source):
            return None
        sources = clip_sources(with_only(job.training, source), job.section(VideoConfig), True)
        return [clip.place for each in sources for clip in local_clips(each)]

    def check(self, job: JobConfig) -> None:
        from flame.tasks.video.checks import check

        check(job)

    def notices(self, job: JobConfig) -> list[str]:
        from flame.tasks.video.checks import notices

        return notices(job)

    def build(self, job: JobConfig) -> "Task":
        from flame.tasks.video.task import VideoTask

        return VideoTask(job)

    def writes_samples(self, job: JobConfig) -> bool:
        video = job.section(VideoConfig)
        return bool(video.prompts or video.prompts_file)

    def export_writer(self, request: "Request") -> Callable[[Path], None] | None:
        if request.assets is None or not (request.assets / PIPELINE_INDEX).is_file():
            return None
        from flame.tasks.video.export import writer

        return writer(request)
