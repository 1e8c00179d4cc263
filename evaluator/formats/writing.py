"""Writes files atomically, and streams arrays into archives."""

import glob
import io
import os
import secrets
import zipfile
from collections import deque
from collections.abc import Buffer, Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray


class ArrayBlocks(NamedTuple):
    """The array `key`, as `blocks` that have `row_count` rows in total."""

    key: str
    row_count: int
    blocks: Iterable[NDArray[Any]]


class _ChunkQueue(io.RawIOBase):
    """An unseekable stream that keeps what was written until it is taken."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, data: Buffer) -> int:
        self._chunks.append(bytes(data))
        return len(self._chunks[-1])

    def take_bytes(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)


def write_atomically[T](path: Path, write: Callable[[BinaryIO], T], mode: int = 0o666) -> T:
    """Call `write` on a temporary file, rename that to `path`, and return the call's result."""
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        with open(temporary_path, "xb", opener=partial(os.open, mode=mode)) as stream:
            result = write(stream)
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(path)
        return result
    except OSError as error:
        # Report the destination instead of the temporary file.
        error.filename = error.filename and str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_array(
    archive: zipfile.ZipFile, key: str, row_count: int, blocks: Iterable[NDArray[Any]]
) -> None:
    """Stream `blocks`, with `row_count` rows in total, into the .npz `archive` as array `key`."""
    deque(_write_blocks(archive, ArrayBlocks(key, row_count, blocks)), maxlen=0)


def stream_npz(arrays: Iterable[ArrayBlocks], comment: str = "") -> Iterator[bytes]:
    """Yield the bytes of an uncompressed .npz file of `arrays`, one block at a time."""
    with zipfile.ZipFile(queue := _ChunkQueue(), "w") as archive:
        archive.comment = comment.encode()
        for array in arrays:
            for _ in _write_blocks(archive, array):
                yield queue.take_bytes()
    yield queue.take_bytes()


def _write_blocks(archive: zipfile.ZipFile, array: ArrayBlocks) -> Iterator[None]:
    """Write `array` into `archive`, and yield after each block."""
    key, row_count, blocks = array
    with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
        for index, block in enumerate(blocks):
            if index == 0:
                header = {"descr": block.dtype.str, "shape": (row_count, *block.shape[1:])}
                npy.write_array_header_1_0(member, header | {"fortran_order": False})
            member.write(np.ascontiguousarray(block).view(np.uint8).data)
            yield


def delete_with_temporaries(path: Path) -> None:
    """Delete `path` and any temporary files that an interrupted `write_atomically` left."""
    for file in (path, *path.parent.glob(f".{glob.escape(path.name)}.*.part")):
        file.unlink(missing_ok=True)
