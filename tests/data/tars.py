"""Small images, and WebDataset shards of them or of text."""

import io
import json
import tarfile

from PIL import Image


def saved(image, kind="PNG", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def picture(number, tiles=1):
    """Its red and green spell its number."""
    return saved(Image.new("RGB", (4 * tiles, 4), (number % 256, number // 256, 7)))


def pairs(numbers):
    return {
        f"{n:04}": {"png": picture(n, 1 + n % 2), "txt": f"p{n}" + "." * (n % 7)} for n in numbers
    }


def tar_bytes(samples, kind=tarfile.USTAR_FORMAT):
    """`samples` maps a key to members by extension: bytes, text, or what becomes JSON."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=kind) as tar:
        for key, members in samples.items():
            for extension, content in members.items():
                content = content if isinstance(content, str | bytes) else json.dumps(content)
                content = content.encode() if isinstance(content, str) else content
                member = tarfile.TarInfo(f"{key}.{extension}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def write_tar(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_bytes(samples))
    return path


def text_samples(texts):
    return {f"{n:04}": {"txt": text} for n, text in enumerate(texts)}
