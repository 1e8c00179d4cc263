"""Reads the header of the first array in an archive from the first bytes of the file alone."""

import io
import tarfile
from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.archive_members import ZIP_MEMBER_HEADER, ZIP_MEMBER_MAGIC
from motionboard.evaluator.formats.byte_sources import Source, translate_archive_errors
from motionboard.evaluator.formats.compression import (
    ZIP_METHODS,
    Decompress,
    find_stream_decompressor,
)
from motionboard.evaluator.formats.npy import (
    HEADER_BYTES,
    NamedFile,
    StoredArray,
    is_array_file,
    read_header,
    remove_compression_suffix,
)
from motionboard.evaluator.formats.signatures import detect_container

_UTF8_FLAG = 0x800


def read_first_header(file: NamedFile) -> StoredArray | None:
    """Return the first array of an archive, or None if its first bytes do not describe it.

    The result has only a name, shape and dtype, so `file` may be incomplete. Errors are left to
    `open_arrays`, which reads the complete file.
    """
    name, head = file.name, Source.from_file(file).read_head()
    if detect_container(head) == "npy":
        return None
    with suppress(Refusal), translate_archive_errors(name):
        if decompress := find_stream_decompressor(head):
            name, head = remove_compression_suffix(name), _decompress_head(decompress, head)
        if detect_container(head) == "tar":
            name, head = _find_first_tar_array(name, head)
        if detect_container(head) == "zip":
            name, head = _find_first_zip_array(name, head)
        shape, _, dtype, _ = read_header(name, head)
        return StoredArray(name, shape, dtype, partial(np.empty, 0))
    return None


def _decompress_head(decompress: Decompress, head: bytes) -> bytes:
    return next(decompress(iter([head])), b"")[:HEADER_BYTES]


def _find_first_tar_array(name: str, head: bytes) -> tuple[str, bytes]:
    with tarfile.TarFile(fileobj=io.BytesIO(head)) as archive:
        for entry in islice(archive, HEADER_BYTES // tarfile.BLOCKSIZE):
            if entry.isreg() and is_array_file(entry.name):
                return f"{name}/{entry.name}", head[entry.offset_data :]
    return name, b""


def _find_first_zip_array(name: str, head: bytes) -> tuple[str, bytes]:
    while head.startswith(ZIP_MEMBER_MAGIC):
        flags, method, name_size, extra_size = ZIP_MEMBER_HEADER.unpack_from(head)
        head = head[ZIP_MEMBER_HEADER.size :]
        key = head[:name_size].decode("utf-8" if flags & _UTF8_FLAG else "cp437")
        key, head = key.replace("\\", "/"), head[name_size + extra_size :]
        if is_array_file(key) and method in ZIP_METHODS:
            return f"{name}/{key}", _decompress_head(ZIP_METHODS[method], head)
    return name, b""
