"""Streaming decompression by file suffix."""

import bz2
import io
import lzma
import sys
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from isal import igzip

if sys.version_info >= (3, 14):
    from compression import zstd
else:  # Cluster containers have older versions of Python.
    from backports import zstd

_CHUNK_BYTES = 1 << 16
_MAX_PADDING_BYTES = 1024  # xz allows zeros between streams. More than this indicates an incomplete download.


class _MultiStreamReader(io.RawIOBase):
    """Decompresses concatenated xz or bzip2 streams.

    The standard library's readers treat a later stream that is corrupt, or that follows padding, as the end of file.
    """

    def __init__(
        self, file: IO[bytes], create_decompressor: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor]
    ) -> None:
        self._file = file
        self._create_decompressor = create_decompressor
        self._decompressor = create_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            compressed = b""
            if self._decompressor.eof:
                compressed = self._decompressor.unused_data + self._file.read(_CHUNK_BYTES)
                compressed = compressed[:_MAX_PADDING_BYTES].lstrip(b"\0") + compressed[_MAX_PADDING_BYTES:]
                if not compressed:
                    return 0
                self._decompressor = self._create_decompressor()
            elif self._decompressor.needs_input:
                compressed = self._file.read(_CHUNK_BYTES)
                if not compressed:
                    raise EOFError("it ends in the middle of a stream")
            if decompressed := self._decompressor.decompress(compressed, len(buffer)):
                buffer[: len(decompressed)] = decompressed
                return len(decompressed)


def _open_xz(file: IO[bytes]) -> IO[bytes]:
    return io.BufferedReader(_MultiStreamReader(file, partial(lzma.LZMADecompressor, lzma.FORMAT_XZ)), _CHUNK_BYTES)


def _open_bz2(file: IO[bytes]) -> IO[bytes]:
    return io.BufferedReader(_MultiStreamReader(file, bz2.BZ2Decompressor), _CHUNK_BYTES)


DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": igzip.open,
    ".bz2": _open_bz2,
    ".xz": _open_xz,
    # Reddit's dumps use a 2 GiB window, which zstd rejects by default.
    ".zst": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),
}
"""Maps a suffix to a function that wraps a binary file in a decompressing reader."""
