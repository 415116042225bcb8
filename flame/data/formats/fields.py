"""From the fields of a JSON object, a table's row or a shard's sample to its text and images."""

import json
from collections.abc import Callable, Iterable, Mapping
from itertools import zip_longest
from typing import Any

from flame.data.choosing import is_image_name
from flame.data.formats.records import (
    DEFAULT_FIELDS,
    IDS_FIELD,
    BadRecord,
    Illustrated,
    ImagePath,
    Malformed,
    Part,
    ReadContext,
    Record,
    find_name,
)

IMAGE_FIELDS = ("image", "images", "file_name", "file_names", "jpg", "png", "webp")
# An interleaved document's texts, which go with the list of its images.
TEXTS_FIELD = "texts"
CAPTION_FIELDS = ("caption", "txt")
# With no image, a record's text is that which the text task reads in any format.
TEXT_ALONE_FIELDS = (*DEFAULT_FIELDS, TEXTS_FIELD, *CAPTION_FIELDS)
# What is put between two texts that have no image in between.
PARAGRAPH = "\n\n"


def image_field(context: ReadContext, names: Iterable[str]) -> str | None:
    if context.images is None:
        return None
    # The key is one for all sources, so those that lack its field go by the usual names.
    names, asked = list(names), context.images.image_field
    return (asked and find_name(names, (asked,))) or find_name(names, IMAGE_FIELDS)


def text_field(context: ReadContext, names: Iterable[str], has_image: bool = False) -> str | None:
    names = list(names)
    if context.images is None or context.field:
        return context.find_field(names)
    if has_image or image_field(context, names):
        return find_name(names, (TEXTS_FIELD, "text", *CAPTION_FIELDS, *DEFAULT_FIELDS))
    return find_name(names, TEXT_ALONE_FIELDS)


def masked_ids_field(context: ReadContext, fields: Mapping[str, Any]) -> str | None:
    if IDS_FIELD not in fields:
        return None
    return context.masked_ids_field([name for name in fields if isinstance(fields[name], list)])


def text_alone(context: ReadContext, fields: Mapping[str, Any], field: str) -> Record:
    value = fields[field]
    if field != TEXTS_FIELD or not isinstance(value, list):
        return context.document(fields, field)
    return PARAGRAPH.join(_text(text) for text in value if text not in (None, "")) or None


def mixed_record(
    context: ReadContext,
    fields: Mapping[str, Any],
    bad: Callable[[str], BadRecord],
    find_image: Callable[[str], Part] = ImagePath,
) -> Record:
    """With no field for images it is text alone, unless a metadata file should have had one."""
    origin = bad("")
    texts_name, images_name = text_field(context, fields), image_field(context, fields)
    if texts_name is None:
        raise Malformed(context.missing_field(fields))
    if images_name is None and origin.file.is_metadata:
        present = ", ".join(repr(name[:40]) for name in list(fields)[:30])
        raise Malformed(
            f"no field names an image (the fields are {present}; set vision.image_field)"
        )
    texts, images = fields[texts_name], fields[images_name] if images_name else []
    if images_name == "file_name" and not (origin.file.is_metadata or is_image_name(str(images))):
        images = []  # In a corpus of code, say, it is the name of the text.
    if isinstance(texts, list) and not any(isinstance(text, int) for text in texts):
        parts = _interleaved(texts, images or [], find_image)
    elif images == []:
        return context.document(fields, masked_ids_field(context, fields) or texts_name)
    else:
        images = images if isinstance(images, list) else [images]
        parts = [*(_image(image, find_image) for image in images), _text(texts)]
    if not any(isinstance(part, str) and not part.isspace() for part in parts):
        if all(isinstance(part, str) for part in parts):
            return None
        raise Malformed("it has an image but no text")
    return Illustrated(tuple(parts), origin)


def listed_cells(fields: dict[str, str]) -> dict[str, Any]:
    """A CSV holds a list as JSON."""
    lists = {}
    for name, cell in fields.items():
        if name.strip().lower() in (TEXTS_FIELD, "images", "file_names") and cell.startswith("["):
            try:
                lists[name] = json.loads(cell)
            except ValueError:
                raise Malformed(f"{name} is not a JSON list") from None
    return fields | lists


def _interleaved(texts: list[Any], images: Any, find_image: Callable[[str], Part]) -> list[Part]:
    if not isinstance(images, list) or (images and len(images) != len(texts)):
        raise Malformed("its texts and its images are not two lists of one length")
    parts: list[Part] = []
    for text, image in zip_longest(texts, images):
        if image is not None:
            parts.append(_image(image, find_image))
        if text in (None, ""):
            continue
        if parts and isinstance(parts[-1], str):
            parts[-1] += PARAGRAPH + _text(text)
        else:
            parts.append(_text(text))
    return parts


def _text(value: Any) -> str:
    if value in (None, ""):
        raise Malformed("it has an image but no text")
    if not isinstance(value, str):
        raise Malformed(f"its text is {type(value).__name__}, not a string")
    return value


def _image(value: Any, find_image: Callable[[str], Part]) -> Part:
    if isinstance(value, dict):  # As the datasets library stores one.
        value = value.get("bytes") or value.get("path")
    if not value:
        raise Malformed("its image is missing")
    if not isinstance(value, bytes | str):
        raise Malformed(f"its image is {type(value).__name__}, not bytes or a file name")
    return value if isinstance(value, bytes) else find_image(value)
