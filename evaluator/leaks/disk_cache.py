"""Caches a dataclass of arrays in a file, which is used only if its key and its checksum match.

The file holds the key's SHA-256, the CRC-32 of the rest, and one .npy record for each array.
"""

import hashlib
import io
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.lib import format as npy

from motionboard.evaluator.formats.writing import write_atomically

_CRC_BYTES = 4
_BLOCK_BYTES = 2**18


def load_or_build[T](path: Path, key: str, value_type: type[T], build: Callable[[], T]) -> T:
    """Return the value that `path` holds for `key`, or else call `build` and try to store it.

    The fields of `value_type` are arrays or dataclasses of arrays. A missing, outdated, damaged or
    unwritable file costs time, and never changes the result.
    """
    digest = hashlib.sha256(key.encode()).digest()
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(digest)) == digest and file.read(_CRC_BYTES) == _compute_crc(file):
            return cast(T, _read_value(file, value_type))
    records = io.BytesIO()
    _write_value(records, build())
    records.seek(0)
    parts = digest, _compute_crc(records), records.getvalue()
    with suppress(OSError):
        write_atomically(path, lambda stream: stream.writelines(parts), mode=0o600)
    # A built value is read back too, since an array's memory layout affects rounding.
    return cast(T, _read_value(records, value_type))


def _compute_crc(stream: BinaryIO) -> bytes:
    """Return the CRC-32 of the rest of `stream`, and restore its position."""
    position, crc = stream.tell(), 0
    for block in iter(partial(stream.read, _BLOCK_BYTES), b""):
        crc = zlib.crc32(block, crc)
    stream.seek(position)
    return crc.to_bytes(_CRC_BYTES)


def _write_value(stream: BinaryIO, value: Any) -> None:
    if is_dataclass(value):
        for field in fields(value):
            _write_value(stream, getattr(value, field.name))
    else:
        npy.write_array(stream, np.ascontiguousarray(value), allow_pickle=False)


def _read_value(stream: BinaryIO, value_type: Any) -> Any:
    if is_dataclass(value_type) and isinstance(value_type, type):
        return value_type(*(_read_value(stream, field.type) for field in fields(value_type)))
    return npy.read_array(stream)
