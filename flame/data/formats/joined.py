"""bz2 and xz files of several streams, as pbzip2 and cat make them.

The standard library's readers take a damaged or padded later stream for the end of the file.
"""

import bz2
import io
import lzma
from collections.abc import Callable
from typing import IO, Any

Decompressor = bz2.BZ2Decompressor | lzma.LZMADecompressor
_READ_BYTES = 1 << 16


class JoinedStreams(io.RawIOBase):
    def __init__(self, stored: IO[bytes], new_decompressor: Callable[[], Decompressor]) -> None:
        self._stored, self._new_decompressor = stored, new_decompressor
        self._decompressor = new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = b""
        while len(buffer) and not content:
            compressed = b""
            if self._decompressor.eof:
                if not (compressed := self._after_padding()):
                    break
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input:
                compressed = self._stored.read(_READ_BYTES)
                if not compressed:
                    raise EOFError("it ends inside a stream")
            content = self._decompressor.decompress(compressed, len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def _after_padding(self) -> bytes:
        rest = self._decompressor.unused_data.lstrip(b"\0")
        while not rest and (more := self._stored.read(_READ_BYTES)):
            rest = more.lstrip(b"\0")
        return rest
