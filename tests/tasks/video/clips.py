"""Clips whose pixels are known exactly, and the config to read them with."""

import io
import tarfile

import av
import numpy as np
from PIL import Image

from flame.config.data import DataConfig
from flame.tasks.video.config import VideoConfig
from flame.tasks.video.data.listing import list_clips
from flame.tasks.video.data.sources import clip_sources


def pixels(seed, frames=5, height=16, width=16):
    return np.random.RandomState(seed).randint(0, 256, (frames, height, width, 3), dtype=np.uint8)


def lossless(frames, prepare=lambda stream: None, options=None, times=None):
    file = io.BytesIO()
    with av.open(file, "w", format="mp4", options=options) as container:
        stream = container.add_stream("libx264rgb", rate=8, options={"crf": "0"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "rgb24"
        prepare(stream)
        for values, time in zip(frames, times or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(values, format="rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def picture(frame, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, kind, **options)
    return file.getvalue()


def decoded(path):
    with av.open(path if isinstance(path, io.BytesIO) else str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def shard(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in members.items():
            content = content.encode() if isinstance(content, str) else content
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return file.getvalue()


def listed(dataset, **settings):
    config = DataConfig(dataset=(str(dataset),), **settings)
    return [c for source in clip_sources(config, VideoConfig()) for c in list_clips(source, config)]
