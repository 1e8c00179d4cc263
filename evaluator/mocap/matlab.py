"""Reads the numeric arrays of a MATLAB file: versions 4 to 7 with SciPy, and 7.3 with h5py."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.errors import MotionboardError, Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.mocap.capture import import_extra

_HDF5_VERSION = 2
# Deflate compresses by at most about 1,030 to 1.
_MAX_COMPRESSION_RATIO = 1100


def read_matlab(file: NamedFile) -> dict[str, NDArray[Any]]:
    """Return each real array by name, with MATLAB's shape. A struct's field is `STRUCT.FIELD`."""
    matlab = import_extra("scipy.io.matlab", file)
    try:
        with file.path.open("rb") as stream:
            if matlab.matfile_version(stream)[0] == _HDF5_VERSION:
                return _read_hdf5(file)
            variables = matlab.loadmat(stream)
        return {
            key: array
            for name, value in variables.items()
            if not name.startswith("__")
            for key, array in _iter_arrays(name, value)
        }
    except MotionboardError:
        raise
    # Both libraries raise many types of error for a damaged file.
    except Exception as error:
        raise Refusal(f"{file.name} is not a readable MATLAB file: {error!r}") from None


def _iter_arrays(name: str, value: object) -> Iterator[tuple[str, NDArray[Any]]]:
    if not isinstance(value, np.ndarray):
        return
    if value.dtype.kind in "fiu":
        yield name, value
    elif value.size == 1:
        for field in value.dtype.names or ():
            yield from _iter_arrays(f"{name}.{field}", value[field].item())


def _read_hdf5(file: NamedFile) -> dict[str, NDArray[Any]]:
    h5py = import_extra("h5py", file)
    arrays: dict[str, NDArray[Any]] = {}
    remaining_bytes = _MAX_COMPRESSION_RATIO * file.path.stat().st_size

    def add_array(name: str, item: Any) -> None:
        nonlocal remaining_bytes
        if name.startswith("#") or not isinstance(item, h5py.Dataset):
            return
        if item.dtype.kind not in "fiu" or item.attrs.get("MATLAB_class") == b"char":
            return
        remaining_bytes -= item.nbytes
        # An external or virtual dataset would read another file of the host.
        if item.external or item.is_virtual or remaining_bytes < 0:
            raise Refusal(f"{file.name} does not contain the data of {name[:60]!r}. Save it again.")
        arrays[name.replace("/", ".")] = np.asarray(item).T

    with h5py.File(file.path, "r") as content:
        content.visititems(add_array)
    return arrays
