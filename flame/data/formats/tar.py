"""The members of a tar stream.

The tarfile module is not used here: it takes a cut at a member's end, or a damaged header, for
the end of the archive, and it cannot begin at an offset.
"""

import io
import zlib
from collections.abc import Iterator
from typing import NamedTuple

BLOCK = 512
_ZEROS = bytes(BLOCK)
# A download that was given its full size first has zeros where it stopped. Padding is shorter,
# unless a large blocking factor rounds the archive up to a multiple of a power of two.
_USUAL_PADDING, _MOST_PADDING = 64 << 10, 4 << 20
_LONGEST_EXTENSION = 1 << 20
_FILES = b"07\0"
# Hard and symbolic links, and sparse files.
_WITHOUT_CONTENT = b"12S"
_PAX, _LONG_NAME = b"xX", b"L"
_PREFACES = _PAX + _LONG_NAME + b"K"


class Member(NamedTuple):
    name: str
    # Where its first header begins.
    start: int
    size: int
    # None for a link, and for a member above the size limit.
    content: bytes | None


def is_tar_header(block: bytes) -> bool:
    if len(block) < BLOCK:
        return False
    # Adler-32's low half is 1 plus the sum of the bytes, and 256 of them cannot overflow it.
    low, high = zlib.adler32(block[:148] + block[156:256]), zlib.adler32(block[256:BLOCK])
    total = (low & 0xFFFF) + (high & 0xFFFF) - 2 + 8 * ord(" ")
    try:
        return total == _number(block[148:156])
    except ValueError:
        return False


def tar_members(stream: io.BufferedReader, offset: int, largest: int) -> Iterator[Member]:
    """The files from `offset`, where the stream stands. Archives joined with cat are read on."""
    start, padding = offset, 0
    extended: dict[bytes, bytes] = {}
    while len(header := stream.read(BLOCK)) == BLOCK:
        offset += BLOCK
        if header == _ZEROS:
            start, padding = offset, padding + BLOCK
            if padding > _MOST_PADDING:
                break
            continue
        if padding > _USUAL_PADDING:
            raise ValueError(f"it has a hole of zeros from byte {start - padding}")
        if not is_tar_header(header):
            raise ValueError(f"there is no tar header at byte {offset - BLOCK}")
        kind, size, padding = header[156:157], _number(header[124:136]), 0
        if kind in _PREFACES:
            if (content := _content(stream, size, _LONGEST_EXTENSION)) is None:
                raise ValueError(f"the header at byte {offset - BLOCK} is too long")
            offset += size + -size % BLOCK
            if kind in _PAX:
                extended |= _pax_fields(content)
            elif kind == _LONG_NAME:
                extended[b"path"] = content.partition(b"\0")[0]
            continue
        size = int(extended.get(b"size", size))
        content = _content(stream, size, largest)
        offset += size + -size % BLOCK
        if kind in _FILES or kind in _WITHOUT_CONTENT:
            name = (extended.get(b"path") or _name(header)).decode(errors="backslashreplace")
            yield Member(name, start, size, content if kind in _FILES else None)
        start, extended = offset, {}
    roundest = min(offset & -offset, _MOST_PADDING // 2)
    if padding > max(_USUAL_PADDING, roundest + 2 * BLOCK):
        raise ValueError(f"it holds only zeros from byte {offset - padding}")
    if not padding or extended or any(header):
        raise EOFError(f"it stops at byte {offset + len(header)}, without a tar's end mark")


def skip(stream: io.BufferedReader, count: int) -> None:
    while count:
        if not (skipped := len(stream.read(min(count, 1 << 20)))):
            raise EOFError("it stops inside a member")
        count -= skipped


def _content(stream: io.BufferedReader, size: int, largest: int) -> bytes | None:
    if size < 0:
        raise ValueError("a member's size is negative")
    content = stream.read(size) if size <= largest else None
    skip(stream, size + -size % BLOCK - len(content or b""))
    return content


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for sizes from 8 GiB.
        return int.from_bytes(field[1:], "big")
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _pax_fields(content: bytes) -> dict[bytes, bytes]:
    """Each is "LENGTH KEY=VALUE" and a line end."""
    fields, at = {}, 0
    while at < len(content) and content[at]:
        space = content.index(b" ", at)
        if (end := at + int(content[at:space])) <= space:
            raise ValueError("an extended header is damaged")
        key, _, fields[key] = content[space + 1 : end - 1].partition(b"=")
        at = end
    return fields
