"""A WebDataset shard's samples as records, in windows that are known by their offset."""

import codecs
import json
import posixpath
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from flame.data.choosing import is_image_name
from flame.data.formats import sequential
from flame.data.formats.decoding import NOT_UTF8, UTF16_MARKS
from flame.data.formats.fields import (
    TEXT_ALONE_FIELDS,
    image_field,
    masked_ids_field,
    mixed_record,
    text_alone,
    text_field,
)
from flame.data.formats.records import (
    RECORD_OVERHEAD_BYTES,
    BadRecord,
    ListBlock,
    Malformed,
    Piece,
    ReadContext,
    Record,
    Window,
    find_name,
)
from flame.data.formats.text import tidy_text
from flame.data.formats.webdataset import END, Samples, ShardSample, shard_samples
from flame.data.shuffle import derive_seed
from flame.data.storage import DataFile

TEXT_MEMBERS = ("txt", "text", "caption")
# A window also ends after this many times its size in images that are dropped, to come in time.
_PASSED_PER_KEPT = 8


@dataclass
class _OpenShard:
    samples: Samples
    nbytes: int = 2 << 20


@dataclass
class _ShardBlock(ListBlock):
    following: int = END


class ShardReader:
    """With the offset, a resume seeks in a plain tar. Others are read up to it, unparsed."""

    def __init__(self, context: ReadContext, piece: Piece) -> None:
        self._context, self._piece = context, piece

    def window(self, number: int) -> Window | None:
        if number == END:
            return None
        file, low, scale = self._piece.file, self._piece.low, self._piece.scale
        key = (file, "block", number)
        load = partial(self._context.cache.get, key, partial(self._load, number))
        block = load()
        # Lanes that share a shard take its samples in turn, from a start that favours none.
        indices = range((low + derive_seed(number)) % scale, len(block), scale)
        return Window(key, load, indices, block.span, scale > 1, block.following)

    def _load(self, start: int) -> _ShardBlock:
        context, file = self._context, self._piece.file
        shard = context.cache.pop(("reader", file, start))
        if shard is None:
            if start and context.cache.is_full and (file.compression or not file.has_ranges):
                context.cache.warn_too_small()
            shard = _OpenShard(
                shard_samples(context.storage, file, context.max_record_bytes, start)
            )
        block = _next_block(context, file, shard.samples, start)
        if block.following != END:
            context.cache.put(("reader", file, block.following), shard)
        return block


def scan_shard(
    context: ReadContext, file: DataFile, report: Callable[[float], None] | None
) -> Iterator[Record]:
    """Past the cache, so that a command ends as soon as its reader has seen enough."""
    with closing(shard_samples(context.storage, file, context.max_record_bytes)) as samples:
        start = 0
        while start != END:
            block = _next_block(context, file, samples, start)
            yield from (block[index] for index in range(len(block)))
            start = block.following
            if report:
                report(block.span[1])


def _next_block(context: ReadContext, file: DataFile, samples: Samples, start: int) -> _ShardBlock:
    taken, size, passed, following = [], 0, 0, END
    for sample in samples:
        if context.images is None:  # The text task keeps no images in memory.
            sample.members = {n: b"" if is_image_name(n) else c for n, c in sample.members.items()}
        taken.append(sample)
        size += sum(map(len, sample.members.values())) + 2 * RECORD_OVERHEAD_BYTES
        passed += sample.size
        if max(size, passed // _PASSED_PER_KEPT) >= sequential.BLOCK_BYTES:
            following = sample.following
            break
    nearby = {name for sample in taken for name in sample.members}
    block = _ShardBlock([partial(_record, context, s, nearby) for s in taken], size)
    stored = 0 if file.compression else file.size
    before, after = (min(at / stored, 1) if stored else 0 for at in (start, following))
    block.span, block.following = (before, 1 if following == END else after), following
    return block


def _record(context: ReadContext, sample: ShardSample, nearby: set[str]) -> Record:
    """`nearby` has the extensions in its window, which tell a missing image from text alone."""
    bad = partial(BadRecord, sample.file, f"sample {sample.key}")
    if sample.problem:
        return bad(sample.problem)
    try:
        if context.images is not None:
            return _with_images(context, sample, nearby, bad)
        fields = _text_fields(context, sample)
        wanted = (context.field,) if context.field else TEXT_ALONE_FIELDS
        if (name := masked_ids_field(context, fields) or find_name(fields, wanted)) is None:
            raise Malformed(_lacking("text", sample, "training.text_field", fields))
        return text_alone(context, fields, name)
    except Malformed as error:
        return bad(str(error))


def _with_images(
    context: ReadContext, sample: ShardSample, nearby: set[str], bad: Callable[[str], BadRecord]
) -> Record:
    assert context.images is not None
    images = [name for name in sample.members if is_image_name(name)]
    asked = (context.images.image_field or "").lower()
    if asked in sample.members:
        images = [asked]
    fields = _text_fields(context, sample, wants_layout=len(images) != 1)
    if (name := text_field(context, fields, has_image=bool(images))) is None:
        raise Malformed(_lacking("text", sample, "training.text_field", fields))
    is_pair = not isinstance(fields[name], list)
    if is_pair and asked in nearby and asked not in sample.members:
        raise Malformed(_lacking("image", sample, "vision.image_field", {}))
    if is_pair and len(images) == 1:
        # Beside one image, a JSON's image field is only where that came from.
        fields = {name: fields[name], context.images.image_field or "image": images[0]}
    elif image_field(context, fields) is None:
        if images:
            raise Malformed(
                f"nothing says where its images go ({', '.join(images[:5])}): list them in its "
                "JSON, or choose one with vision.image_field"
            )
        if is_pair and any(map(is_image_name, nearby)):
            raise Malformed(_lacking("image", sample, "vision.image_field", {}))
    return mixed_record(context, fields, bad, partial(_member, sample))


def _text_fields(
    context: ReadContext, sample: ShardSample, wants_layout: bool = False
) -> dict[str, Any]:
    """The text member as the field `text`, or else the fields of the JSON member."""
    members = sample.members
    name = find_name(members, (context.field,) if context.field else TEXT_MEMBERS)
    if name is None and context.field == "text" and "json" not in members:
        name = find_name(members, TEXT_MEMBERS)
    fields = {}
    if "json" in members and (name is None or wants_layout):
        try:
            fields = json.loads(_decode(members["json"]), strict=False)
        except (ValueError, RecursionError) as error:
            raise Malformed(f"its .json is not JSON ({error})") from None
        if not isinstance(fields, dict):
            raise Malformed(f"its .json holds a {type(fields).__name__}, not an object")
    if name is None:
        return fields
    return fields | {context.field or "text": tidy_text(_decode(members[name]), ends_file=True)}


def _decode(content: bytes) -> str:
    try:
        if content[:2] in UTF16_MARKS:
            return content.decode("utf-16")
        return content.removeprefix(codecs.BOM_UTF8).decode()
    except UnicodeDecodeError:
        raise Malformed(NOT_UTF8) from None


def _member(sample: ShardSample, name: str) -> bytes:
    """By its extension, such as 0.jpg, or by its whole name."""
    stem = posixpath.basename(sample.key).lower()
    for extension in (name.lower(), posixpath.basename(name).lower().removeprefix(f"{stem}.")):
        if extension in sample.members:
            return sample.members[extension]
    raise Malformed(f"its image {name[:80]} is not among its members")


def _lacking(what: str, sample: ShardSample, key: str, fields: dict[str, Any]) -> str:
    present = ", ".join([*(f".{name}" for name in sample.members), *fields][:30])
    return (
        f"it has no {what} (there is {present}; set {key}, or put each sample's members side "
        "by side, as tar --sort=name does)"
    )
