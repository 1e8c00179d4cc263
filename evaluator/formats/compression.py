"""Decompresses untrusted streams and zip members in chunks of bounded size."""

import bz2
import lzma
import struct
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from functools import partial
from itertools import chain
from typing import Any

from motionboard.evaluator.errors import Refusal

Chunks = Iterator[bytes]
Decompress = Callable[[Chunks], Chunks]
"""Maps compressed chunks to decompressed chunks, some of which may be empty."""

DECOMPRESSION_ERRORS = (zlib.error, lzma.LZMAError, zstd.ZstdError)

_OUTPUT_BYTES = 2**18
# `xz -9` needs 65 MiB. libzstd has a default window limit of the same 128 MiB.
_MAX_DICTIONARY_BYTES = 2**27
# inflate64 has no output limit. A Deflate64 stream expands by a factor of at most 30,000.
_DEFLATE64_INPUT_BYTES = 1024
# The prefix of an LZMA zip member: the packed lc, lp and pb, and the dictionary size.
_ZIP_LZMA_HEADER = struct.Struct("<4xBI")


class _ZlibDecompressor:
    """Gives zlib the interface that the bz2, lzma and zstd decompressors share."""

    def __init__(self, window_bits: int) -> None:
        self._inflater = zlib.decompressobj(window_bits)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        output = self._inflater.decompress(self._inflater.unconsumed_tail + data, max_length)
        self.needs_input = len(output) < max_length
        self.eof, self.unused_data = self._inflater.eof, self._inflater.unused_data
        return output


def _decompress_streams(create_decompressor: Callable[[], Any], chunks: Chunks) -> Chunks:
    """Decompress concatenated streams, which parallel compressors write, and skip zero padding."""
    decompressor = create_decompressor()
    for chunk in chunks:
        while chunk := chunk.lstrip(b"\0") if decompressor.eof else chunk:
            if decompressor.eof:
                decompressor = create_decompressor()
            yield decompressor.decompress(chunk, _OUTPUT_BYTES)
            while not (decompressor.eof or decompressor.needs_input):
                yield decompressor.decompress(b"", _OUTPUT_BYTES)
            chunk = decompressor.unused_data
        yield b""
    if not decompressor.eof:
        raise EOFError("the stream ends before its end marker")


def _decompress_deflate64(chunks: Chunks) -> Chunks:
    try:
        import inflate64
    except ModuleNotFoundError:
        raise Refusal(
            "The zip is compressed with Deflate64, which needs the package inflate64. Run "
            "`pip install inflate64`, or extract the zip."
        ) from None
    inflater = inflate64.Inflater()
    # inflate64 1.0.4 never releases an input buffer, so one is reused instead of leaking each.
    buffer = bytearray(_DEFLATE64_INPUT_BYTES)
    for chunk in chunks:
        for start in range(0, len(chunk), len(buffer)):
            piece = chunk[start : start + len(buffer)]
            buffer[: len(piece)] = piece
            yield inflater.inflate(buffer if len(piece) == len(buffer) else piece)
            if inflater.eof:
                return


def _decompress_zip_lzma(chunks: Chunks) -> Chunks:
    head = next(chunks, b"")
    properties, dictionary_bytes = _ZIP_LZMA_HEADER.unpack_from(head)
    lzma_filter = {
        "id": lzma.FILTER_LZMA1,
        "dict_size": min(dictionary_bytes, _MAX_DICTIONARY_BYTES),
        "lc": properties % 9,
        "lp": properties // 9 % 5,
        "pb": properties // 45,
    }
    yield from _decompress_streams(
        partial(lzma.LZMADecompressor, lzma.FORMAT_RAW, filters=[lzma_filter]),
        chain([head[_ZIP_LZMA_HEADER.size :]], chunks),
    )


_decompress_bzip2 = partial(_decompress_streams, bz2.BZ2Decompressor)
_decompress_zstd = partial(_decompress_streams, zstd.ZstdDecompressor)

_STREAM_FORMATS: dict[bytes, Decompress] = {
    b"\x1f\x8b": partial(_decompress_streams, partial(_ZlibDecompressor, 16 + zlib.MAX_WBITS)),
    b"BZh": _decompress_bzip2,
    b"\xfd7zXZ\0": partial(
        _decompress_streams, partial(lzma.LZMADecompressor, memlimit=_MAX_DICTIONARY_BYTES)
    ),
    b"\x28\xb5\x2f\xfd": _decompress_zstd,
    # pzstd starts with a skippable frame.
    b"\x50\x2a\x4d\x18": _decompress_zstd,
}
ZIP_METHODS: dict[int, Decompress] = {
    0: iter,
    8: partial(_decompress_streams, partial(_ZlibDecompressor, -zlib.MAX_WBITS)),
    9: _decompress_deflate64,
    12: _decompress_bzip2,
    14: _decompress_zip_lzma,
    93: _decompress_zstd,
}
"""The decompressor of each compression method number in the zip specification."""


def find_stream_decompressor(head: bytes) -> Decompress | None:
    """Return the decompressor of the gzip, bzip2, xz or zstd stream that starts with `head`."""
    return next((f for magic, f in _STREAM_FORMATS.items() if head.startswith(magic)), None)
