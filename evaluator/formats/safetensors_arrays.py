"""Lists the tensors of an untrusted safetensors file as NumPy arrays.

The safetensors package is not in the base install, and cannot give bfloat16 without torch.
"""

import json
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.byte_sources import Source
from motionboard.evaluator.formats.npy import (
    SAVE_PLAIN_ADVICE,
    StoredArray,
    is_possible_array,
    wrap_bfloat16,
)

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 2**22
_DTYPES = {
    "BOOL": "?",
    "BF16": "<u2",
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
}


def list_safetensors_arrays(source: Source, read_buffer: Callable[[], Any]) -> list[StoredArray]:
    """Return the tensors in `source`, whose bytes `read_buffer` returns when one is loaded."""
    data_start = _LENGTH_BYTES + int.from_bytes(source.read_head()[:_LENGTH_BYTES], "little")

    def load(shape: tuple[int, ...], dtype: np.dtype[Any], offset: int) -> NDArray[Any]:
        return np.ndarray(shape, dtype, read_buffer(), offset)

    def build_array(name: str, entry: Any) -> StoredArray:
        if entry["dtype"] not in _DTYPES:
            raise Refusal.from_mismatch(
                f"{name} has dtype {entry['dtype']!s:.20}",
                expected="float16, bfloat16, float32 or float64",
                fix="Convert the tensor with .float()",
            )
        shape, dtype = tuple(entry["shape"]), np.dtype(_DTYPES[entry["dtype"]])
        start, end = entry["data_offsets"]
        if not (
            is_possible_array(shape, dtype)
            and type(start) is int
            and 0 <= start == end - math.prod(shape) * dtype.itemsize
            and data_start + end <= source.size
        ):
            raise ValueError("the tensor is outside the file")
        array = StoredArray(name, shape, dtype, partial(load, shape, dtype, data_start + start))
        return wrap_bfloat16(array) if entry["dtype"] == "BF16" else array

    try:
        if data_start > min(source.size, _MAX_HEADER_BYTES):
            raise ValueError("the header is too long")
        header = json.loads(next(source.read_chunks(data_start))[_LENGTH_BYTES:])
        header.pop("__metadata__", None)
        return [build_array(f"{source.name}/{key:.200}", entry) for key, entry in header.items()]
    except KeyError, OverflowError, RecursionError, TypeError, ValueError:
        raise Refusal.from_mismatch(
            f"{source.name} is truncated or damaged",
            expected=f"a complete safetensors file with a header under {_MAX_HEADER_BYTES:,} bytes",
            fix=SAVE_PLAIN_ADVICE,
        ) from None
