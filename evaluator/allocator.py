"""Reuses the memory of temporary arrays, and keeps large arrays in files."""

import math
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import NDArray

MAX_IN_MEMORY_ARRAY_BYTES = 2**28
_BLOCK_BYTES = 2**20


def allocate_floats(shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Return an uninitialised array. A large one is mapped from a temporary file."""
    if (size := 4 * math.prod(shape)) <= MAX_IN_MEMORY_ARRAY_BYTES:
        return np.empty(shape, np.float32)
    with TemporaryFile() as file:
        # A full disk raises an error here, whereas a sparse file would crash a later assignment.
        file.writelines([bytes(_BLOCK_BYTES)] * math.ceil(size / _BLOCK_BYTES))
        file.flush()
        return np.asarray(np.memmap(file, np.float32, "r+", shape=shape))


def raise_mmap_threshold() -> None:
    """Free one block of 30 MB, after which glibc reuses smaller ones instead of mapping each anew.

    The page faults of new mappings would take about as long as the arithmetic on them.
    """
    np.empty(30_000_000, np.uint8)
