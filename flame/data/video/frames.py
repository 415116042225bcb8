"""Between a file's bytes and the frames of a bucket."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from flame.config.video import Bucket
from flame.data.video.clip import BadClip

if TYPE_CHECKING:
    from PIL.Image import Image

# Part of the cache's keys. Raise it when the same file would give other pixels.
DECODING_VERSION = 1
_MOST_PIXELS = 2**27


def measure(content: bytes, is_image: bool) -> Bucket:
    """Every frame is decoded, since a header's count may be wrong and damage may be anywhere."""
    with _naming_damage():
        if is_image:
            return Bucket(1, *reversed(_picture(content).size))
        frames = _video_frames(content)
        first = next(frames, None)
        if first is None:
            raise BadClip("has no frames")
        return Bucket(1 + sum(1 for _ in frames), *reversed(_upright(*first).size))


def choose_bucket(size: Bucket, buckets: Sequence[Bucket], mode: str) -> Bucket:
    """The most frames that the clip has, then the nearest shape, then the largest."""
    fitting = [bucket for bucket in buckets if bucket.frames <= size.frames]
    if not fitting:
        shortest = min(buckets)
        wanted = shortest._replace(frames=(size.frames - 1) // 4 * 4 + 1)
        raise BadClip(
            f"has {size.frames} frame{'s' * (size.frames > 1)}, and the shortest bucket "
            f"{shortest.frames}: add a bucket such as {wanted}"
        )
    if mode == "center_crop":
        fitting = [b for b in fitting if b.height <= size.height and b.width <= size.width]
    if not fitting:
        raise BadClip(
            f"is {size.height} x {size.width} (height x width), too small to crop any bucket "
            "from: use the reshape mode resize_crop"
        )
    shape = size.width / size.height
    return min(fitting, key=lambda b: (-b.frames, abs(b.width / b.height - shape), -b.height))


def read_frames(
    content: bytes, is_image: bool, length: int, bucket: Bucket, mode: str
) -> np.ndarray:
    """uint8 [frames, height, width, 3], spread evenly over the clip's `length` frames."""
    wanted = {n * (length - 1) // max(bucket.frames - 1, 1) for n in range(bucket.frames)}
    with _naming_damage():
        if is_image:
            return np.stack([_reshaped(_picture(content), bucket, mode)])
        numbered = zip(range(max(wanted) + 1), _video_frames(content), strict=False)
        return np.stack([_reshaped(_upright(*f), bucket, mode) for n, f in numbered if n in wanted])


def to_mp4(frames: np.ndarray, fps: int) -> bytes:
    """H.264 in the pixel format that every player shows."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=fps, options={"crf": "17"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        stream.thread_count = 1  # The bytes would depend on the number of cores.
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except (BadClip, MemoryError):
        raise
    except Exception as error:  # Each decoder has exceptions of its own.
        reason = getattr(error, "strerror", None) or str(error)
        reason = reason.replace("vision.max_image_pixels", "flame reads")
        raise BadClip(f"cannot be decoded ({reason})") from error


def _video_frames(content: bytes) -> Iterator[tuple[Any, float]]:
    """Each frame, with the width of its pixels as a multiple of their height."""
    import av

    if content.startswith(b"version https://git-lfs"):
        raise BadClip("is only a Git LFS pointer: fetch it with git lfs pull")
    # A playlist that is named like a video must not open other files or addresses.
    options = {"protocol_whitelist": "none"}
    with av.open(io.BytesIO(content), "r", options=options, metadata_errors="ignore") as container:
        stream: Any = container.streams.best("video")
        if stream is None:
            raise BadClip("has no video stream")
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise BadClip("is damaged or cut short")
            for frame in packet.decode():
                yield frame, float(stream.sample_aspect_ratio or 1)


def _upright(frame: Any, pixel_width: float) -> "Image":
    """As a player shows it. Phones store a portrait video on its side."""
    from PIL import Image

    picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
    if pixel_width != 1:
        picture = picture.resize((round(picture.width * pixel_width), picture.height))
    return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture


def _picture(content: bytes) -> "Image":
    from flame.data.images.decoding import decode_image

    return decode_image(content, _MOST_PIXELS)


def _reshaped(picture: "Image", bucket: Bucket, mode: str) -> np.ndarray:
    from PIL import Image, ImageOps

    size = (bucket.width, bucket.height)
    if mode == "center_crop":
        left, top = (picture.width - bucket.width) // 2, (picture.height - bucket.height) // 2
        return np.asarray(picture.crop((left, top, left + bucket.width, top + bucket.height)))
    if mode == "resize_crop":
        return np.asarray(ImageOps.fit(picture, size, Image.Resampling.BICUBIC))
    return np.asarray(picture.resize(size, Image.Resampling.BICUBIC))
