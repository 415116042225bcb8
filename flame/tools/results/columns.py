"""A JSON Lines file's numbers as columns, fast enough for a million lines."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.json

# A number's place in a line: ("loss",), or ("source_tokens", NAME).
Key = tuple[str, ...]
Columns = dict[Key, np.ndarray]

BLOCK_BYTES = 32 << 20
_NUMBERS = ("step", "tokens", "loss", "grad_norm", "lr", "tokens_per_s", "val_loss")


def read_columns(path: Path) -> tuple[Columns, int]:
    """Floats, with NaN where a line has none, and the count of lines that could not be read."""
    tables, unreadable = [], 0
    for block in _blocks(path):
        parsed, lost = _parse(block)
        tables += parsed
        unreadable += lost
    parts = [(len(table), dict(_numbers(table.column_names, table.columns))) for table in tables]
    keys = dict.fromkeys(key for _, part in parts for key in part)
    columns = {
        key: np.concatenate([part.get(key, np.full(rows, np.nan)) for rows, part in parts])
        for key in keys
    }
    return columns, unreadable


def _blocks(path: Path) -> Iterator[bytes]:
    """Whole lines. The last line of a live run may be half written, so it comes alone."""
    with open(path, "rb") as file:
        while block := (file.read(BLOCK_BYTES) + file.readline()).removeprefix(codecs.BOM_UTF8):
            end = block.rfind(b"\n") + 1
            yield from (part for part in (block[:end], block[end:]) if part and not part.isspace())


def _parse(block: bytes) -> tuple[list[pa.Table], int]:
    """Halving finds a damaged line without giving up the fast parser for its neighbours."""
    schema = pa.schema([(name, pa.float64()) for name in _NUMBERS])
    options = pyarrow.json.ParseOptions(explicit_schema=schema)
    # The parser is not safe on a block that opens with anything but an object.
    if block.lstrip().startswith(b"{"):
        try:
            return [pyarrow.json.read_json(io.BytesIO(block), parse_options=options)], 0
        except pa.ArrowException:
            pass
    block = block.strip()
    middle = block.find(b"\n", len(block) // 2) + 1 or block.rfind(b"\n") + 1
    if not middle:
        return [], int(bool(block))
    (first, lost), (second, more) = _parse(block[:middle]), _parse(block[middle:])
    return first + second, lost + more


def _numbers(
    names: list[str], arrays: list[pa.ChunkedArray], above: Key = ()
) -> Iterator[tuple[Key, np.ndarray]]:
    for name, array in zip(names, arrays, strict=True):
        if pa.types.is_struct(array.type):
            fields = [field.name for field in array.type]
            yield from _numbers(fields, array.flatten(), (*above, name))
        elif pa.types.is_floating(array.type) or pa.types.is_integer(array.type):
            yield (*above, name), array.cast(pa.float64(), safe=False).to_numpy()
