"""Parses untrusted .npy headers, and describes arrays whose data is read on demand."""

import io
import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from motionboard.evaluator.errors import Refusal

HEADER_BYTES = 4096
_MAX_AXES = 32
_MAX_EMPTY_ARRAY_SIZE = 2**26
PICKLE_MAGIC = tuple(bytes([0x80, version]) for version in range(2, 6))
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}

FORMATS = (
    "a .npy, .npz, pickle, torch.save or safetensors file, or a zip, tar, gzip, bzip2, xz or zstd "
    "archive of them"
)
_SAVE_AGAIN_ADVICE = (
    "Save it again with numpy.save or numpy.savez, and check that the copy is complete"
)
SAVE_PLAIN_ADVICE = "Save plain float arrays, one per scene, with numpy.savez(path, **arrays)"
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zstd?)$", re.IGNORECASE)
CONTAINER_SUFFIX = re.compile(
    r"\.(np[yz]|zip|pkl|pickle|pth?|safetensors|tar|tgz|tbz2?|txz|tzst)$", re.IGNORECASE
)


class NamedFile(NamedTuple):
    """A file's `path` on disk, with the `name` that messages show to the user."""

    name: str
    path: Path


@dataclass(frozen=True)
class StoredArray:
    name: str
    """The array's path through archives and directories, joined by slashes."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], NDArray[Any]]
    read_blocks: Callable[[int], Iterator[NDArray[Any]]] | None = None
    """Yields blocks of a given row count without `load`. It is None if rows cannot be streamed."""
    bfloat16_bits: StoredArray | None = None
    """The uint16 array that this float32 array is converted from, if it is stored as bfloat16."""

    def iter_blocks(self, row_count: int) -> Iterator[NDArray[Any]]:
        """Yield the array in blocks of `row_count` rows, streaming them if possible."""
        if self.read_blocks:
            return self.read_blocks(row_count)
        array = self.load()
        return (array[start : start + row_count] for start in range(0, len(array), row_count))

    def transpose(self, axes: tuple[int, ...]) -> StoredArray:
        """Return the array with its axes permuted as by `numpy.transpose`, reading no data."""
        if self.bfloat16_bits:
            return wrap_bfloat16(self.bfloat16_bits.transpose(axes))

        def read_blocks(row_count: int) -> Iterator[NDArray[Any]]:
            return (block.transpose(axes) for block in self.iter_blocks(row_count))

        return StoredArray(
            self.name,
            tuple(self.shape[axis] for axis in axes),
            self.dtype,
            lambda: self.load().transpose(axes),
            read_blocks if axes[0] == 0 else None,
        )


def wrap_bfloat16(bits: StoredArray) -> StoredArray:
    """Return the float32 values of `bits`, which holds bfloat16 as uint16. NumPy lacks the type."""

    def convert_bits(block: NDArray[Any]) -> NDArray[Any]:
        return np.left_shift(block, 16, dtype=np.uint32).view(np.float32)

    return StoredArray(
        bits.name,
        bits.shape,
        np.dtype(np.float32),
        lambda: convert_bits(bits.load()),
        lambda row_count: map(convert_bits, bits.iter_blocks(row_count)),
        bits,
    )


def wrap_array(name: str, array: NDArray[Any]) -> StoredArray:
    return StoredArray(name, array.shape, array.dtype, partial(np.asarray, array))


def check_floats(array: StoredArray) -> None:
    if array.dtype.kind != "f" or array.dtype.itemsize > 8:
        raise Refusal.from_mismatch(
            f"{array.name} has dtype {array.dtype}",
            expected="float16, float32 or float64, in metres",
            fix="Save the model's output with .astype(numpy.float32), without rounding it",
        )


def format_size(size: int) -> str:
    if size >= 1e9:
        return f"{size / 1e9:,.2f} GB"
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size:,} bytes"


def is_metadata_file(name: str) -> bool:
    """Return whether `name` is a metadata file from macOS or is inside a hidden directory."""
    *parents, file = name.split("/")
    hidden = any(part == "__MACOSX" or (part[:1] == "." and part.strip(".")) for part in parents)
    return hidden or file.startswith("._") or file == ".DS_Store"


def remove_compression_suffix(name: str) -> str:
    return _COMPRESSION_SUFFIX.sub("", name)


def is_array_file(name: str) -> bool:
    """Return whether `name` is a NumPy file or a zip archive, compressed or not."""
    has_suffix = remove_compression_suffix(name).lower().endswith((".npy", ".npz", ".zip"))
    return has_suffix and not is_metadata_file(name)


def is_numpy_file(name: str) -> bool:
    """Return whether `name` is an .npy or .npz file. Unlike these, a .zip may be a code package."""
    return is_array_file(name) and not remove_compression_suffix(name).lower().endswith(".zip")


def select_array_files(names: Collection[str]) -> list[str]:
    """Return the files to read in a directory or an archive that holds `names`.

    Beside NumPy files, the other formats are usually checkpoints or settings, and are skipped.
    So is the compressed copy of a file that is itself present.
    """
    present = set(names)
    stems = {name: remove_compression_suffix(name) for name in names if not is_metadata_file(name)}
    originals = [name for name, stem in stems.items() if stem == name or stem not in present]
    return [name for name in originals if is_array_file(name)] or [
        name for name in originals if CONTAINER_SUFFIX.search(stems[name])
    ]


def is_npy(file: NamedFile) -> bool:
    """Return whether `file` is an .npy whose header describes all of it, unlike a pickled dict."""
    with file.path.open("rb") as stream:
        header = stream.read(64)
    return header.startswith(npy.MAGIC_PREFIX) and b"'descr': '|O'" not in header


def read_npy(file: NamedFile) -> StoredArray:
    with file.path.open("rb") as stream:
        head = stream.read(HEADER_BYTES)
    return parse_stored_array(
        file.name, head, file.path.stat().st_size, lambda: np.memmap(file.path, mode="r")
    )


def parse_stored_array(
    name: str,
    head: bytes,
    size: int,
    read_buffer: Callable[[], Any],
    read_chunks: Callable[..., Iterator[bytes]] | None = None,
) -> StoredArray:
    shape, fortran_order, dtype, offset = read_header(name, head)
    if dtype.hasobject:
        raise Refusal.from_mismatch(
            f"{name} is an object array", expected="numbers", fix=SAVE_PLAIN_ADVICE
        )
    expected_size = math.prod(shape) * dtype.itemsize
    if expected_size != size - offset:
        cause = "has data after its array, as when several are saved to one file"
        if expected_size > size - offset:
            cause = "is truncated, or its header declares too large a shape"
        raise Refusal.from_mismatch(
            f"{name} {cause}: it holds {size - offset:,} bytes of data",
            expected=f"{expected_size:,} bytes for shape {shape} of {dtype.name}",
            fix=_SAVE_AGAIN_ADVICE,
        )
    order: Any = "F" if fortran_order else "C"

    def read_blocks(row_count: int) -> Iterator[NDArray[Any]]:
        assert read_chunks
        chunks = read_chunks(row_count * math.prod(shape[1:]) * dtype.itemsize, offset)
        return (np.frombuffer(chunk, dtype).reshape(-1, *shape[1:]) for chunk in chunks)

    return StoredArray(
        name,
        shape,
        dtype,
        lambda: np.ndarray(shape, dtype, read_buffer(), offset, order=order),
        read_blocks if read_chunks and not fortran_order else None,
    )


def read_header(name: str, head: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    if not head:
        raise Refusal.from_mismatch(f"{name} is empty", expected=FORMATS, fix=_SAVE_AGAIN_ADVICE)
    if not npy.MAGIC_PREFIX.startswith(head[:6]):
        problem = f"{name} is not a NumPy file: it starts with {head[:12]!r}"
        raise Refusal.from_mismatch(problem, expected=FORMATS, fix=_SAVE_AGAIN_ADVICE)
    stream = io.BytesIO(head)
    try:
        shape, fortran_order, dtype = _HEADER_READERS[npy.read_magic(stream)](stream)
        if not is_possible_array(shape, dtype):
            raise ValueError(shape)
    # NumPy evaluates the header as a Python literal, which fails in as many ways as a parser can.
    except Exception:
        problem = f"{name} has a truncated or damaged header"
        raise Refusal.from_mismatch(problem, expected=FORMATS, fix=_SAVE_AGAIN_ADVICE) from None
    return shape, fortran_order, dtype, stream.tell()


def is_possible_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    """Return whether NumPy could have written an array of this `shape` and `dtype`.

    An empty array has a lower size limit, because the file size does not bound its shape.
    """
    if len(shape) > _MAX_AXES or any(type(length) is not int or length < 0 for length in shape):
        return False
    max_size = 2**63 if all(shape) and dtype.itemsize else _MAX_EMPTY_ARRAY_SIZE
    return not dtype.shape and math.prod(filter(None, shape)) < max_size
