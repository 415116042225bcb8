"""A table of clips and their captions: JSON lines, JSON or CSV."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from flame.data.video.clip import read_text, suffix_of
from flame.errors import UserError

TABLE_SUFFIXES = ("jsonl", "json", "csv")
FILE_FIELDS = ("file_name", "video", "video_path", "image", "image_path", "file", "path")
CAPTION_FIELDS = ("caption", "text", "prompt", "description")


def read_table(path: Path, caption_field: str | None) -> Iterator[tuple[str, str, str]]:
    """Each row's place, file and caption. A missing caption is empty."""
    text = read_text(path)
    rows = list(_csv_rows(text, path) if suffix_of(path.name) == "csv" else _json_rows(text, path))
    columns = list(dict.fromkeys(_plain(name) for _, row in rows for name in row))
    captions = (_plain(caption_field),) if caption_field else CAPTION_FIELDS
    cures = {
        FILE_FIELDS: "Name the files' column file_name.",
        captions: "Name the captions' column in training.text_field.",
    }
    for wanted, cure in cures.items():
        if rows and not set(wanted) & set(columns):
            raise UserError(
                f"{path} has no column {' or '.join(wanted)}, only {', '.join(columns)}. {cure}"
            )
    for place, row in rows:
        # A table of both videos and images leaves one of the two columns empty in each row.
        if not (file := next(filter(None, (text_of(row, (f,)) for f in FILE_FIELDS)), "")):
            raise UserError(f"{path}, {place}: no file is named. Give it, or remove the row.")
        yield place, file, text_of(row, captions)


def text_of(row: Mapping[str, Any], fields: tuple[str, ...]) -> str:
    """Of the first of these fields that the row has. Of a list of captions, the first."""
    values = {_plain(name): value for name, value in row.items()}
    value = next((values[field] for field in map(_plain, fields) if field in values), None)
    if isinstance(value, list) and value:
        value = value[0]
    return value.strip() if isinstance(value, str) else ""


def _plain(column: str) -> str:
    return "_".join(column.lower().replace("-", " ").split()).replace("filename", "file_name")


def _json_rows(text: str, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Whatever the suffix says: objects one after another, a list of them, or {"data": [...]}."""
    decoder, at, line = json.JSONDecoder(), 0, 1
    while True:
        start = at
        while start < len(text) and text[start].isspace():
            start += 1
        if start == len(text):
            return
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
        except RecursionError:
            raise UserError(f"{path}, line {line}: the JSON is nested too deeply.") from None
        if isinstance(value, dict) and isinstance(value.get("data"), list):
            value = value["data"]
        rows = [(f"line {line}", value)]
        if isinstance(value, list):
            rows = [(f"entry {number}", row) for number, row in enumerate(value, 1)]
        for place, row in rows:
            if not isinstance(row, dict):
                raise UserError(
                    f'{path}, {place}: write an object, {{"file_name": ..., "caption": ...}}.'
                )
            yield place, row
        line += text.count("\n", start, at)


def _csv_rows(text: str, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    lines = io.StringIO(text).readlines()
    skipped, delimiter = _find_header(lines)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = next(reader, [])
        for cells in reader:
            place = f"line {skipped + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{path}, {place}: more cells than the header has. Put quotes around a "
                    f"caption that holds {delimiter!r}."
                )
            if any(cell.strip() for cell in cells) and cells != header:
                yield place, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise UserError(
            f"{path}, line {skipped + reader.line_num}: not valid CSV: {error}. Within a quoted "
            "caption, write each quote twice."
        ) from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Spreadsheets put titles above it, and choose the delimiter by the user's language."""
    for number, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            names = [_plain(cell.strip().strip('"')) for cell in line.split(delimiter)]
            if len(names) > 1 and set(names) & set(FILE_FIELDS):
                return number, delimiter
    return 0, ","
