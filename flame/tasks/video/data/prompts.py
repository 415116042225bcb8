"""The videos to sample at each validation."""

from dataclasses import dataclass
from pathlib import Path

from flame.errors import UserError
from flame.tasks.video.config import Bucket, VideoConfig, parse_buckets
from flame.tasks.video.data.sources import checked_entries

_KINDS: dict[str, type] = {"caption": str} | dict.fromkeys(
    ("num_inference_steps", "num_frames", "height", "width", "frame_rate"), int
)
_FIELDS_OF = {
    "sample_size": {"num_frames", "height", "width"},
    "sample_steps": {"num_inference_steps"},
    "sample_fps": {"frame_rate"},
}


@dataclass(frozen=True)
class Prompt:
    text: str
    size: Bucket
    steps: int
    fps: int
    # Where the size is set, for messages.
    size_key: str
    # The keys of [video] in whose place a JSON file gives its own values.
    overridden: frozenset[str] = frozenset()


def read_prompts(video: VideoConfig, first_bucket: Bucket) -> list[Prompt]:
    """They are taken as they are written: an id token is not put before them."""
    key = "video.sample_size"
    (size,) = parse_buckets(video.sample_size, key) or (first_bucket,)
    prompts = [
        Prompt(text, size, video.sample_steps, video.sample_fps, key) for text in video.prompts
    ]
    if not video.prompts_file:
        return prompts
    path = Path(video.prompts_file)
    for place, entry in checked_entries(path, "video.prompts_file", "data", _KINDS):
        if "caption" not in entry:
            raise UserError(f"{place} has no caption. Give it one.")
        sides = zip(("num_frames", "height", "width"), size, strict=True)
        own_size = Bucket(*(entry.get(name, default) for name, default in sides))
        steps = entry.get("num_inference_steps", video.sample_steps)
        fps = entry.get("frame_rate", video.sample_fps)
        overridden = frozenset(key for key, names in _FIELDS_OF.items() if names <= entry.keys())
        prompts.append(Prompt(entry["caption"], own_size, steps, fps, place, overridden))
    return prompts
