"""Reads tensors from `pickle.dump` or torch before 1.6, without running code from the file.

torch reads neither safely: `_load_from_bytes`, which a pickled tensor references, unpickles its
argument without restriction. Every allowed global is replaced by a substitute from this module.

`evaluator/formats/pickled_arrays.py` reads predictions from the same formats without torch. It
cannot serve here: it flattens the key paths, and refuses the objects that checkpoints hold.
"""

import io
import mmap
import operator
import pickle
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from motionboard.evaluator.formats.pickle_validation import check_pickle

Stream = io.BytesIO | mmap.mmap
Substitutes = Mapping[str, object]

MAX_OPCODES = 10**7

_STORAGE_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexDouble": torch.complex128,
    "ComplexFloat": torch.complex64,
}


def read_plain_pickle(stream: Stream, ignored_globals: Substitutes) -> Any:
    return _Unpickler(stream, ignored_globals).load()


def read_legacy_torch(stream: Stream, ignored_globals: Substitutes) -> Any:
    """Read three header pickles, the content, the storage keys, and then each storage's bytes."""
    for _header in range(3):
        read_plain_pickle(stream, {})
    unpickler = _StorageUnpickler(stream, ignored_globals)
    content, keys = unpickler.load(), read_plain_pickle(stream, {})
    if sorted(keys) != sorted(unpickler.storages):
        raise pickle.UnpicklingError("the listed storage keys differ from the referenced ones")
    for storage in map(unpickler.storages.__getitem__, keys):
        if int.from_bytes(stream.read(8), "little") != len(storage):
            raise pickle.UnpicklingError("a storage's length differs from its declared length")
        # This raises ValueError if the file is truncated.
        storage.view(torch.uint8).numpy().data[:] = stream.read(storage.nbytes)
    return content


def _rebuild_tensor(
    storage: Tensor, offset: int, shape: Sequence[int], strides: Sequence[int], *_rest: object
) -> Tensor:
    return torch.as_strided(storage, shape, strides, offset)


_SUBSTITUTES: Substitutes = {
    "collections.OrderedDict": OrderedDict,
    "torch.storage._load_from_bytes": lambda content: read_legacy_torch(io.BytesIO(content), {}),
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_rest: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_rest: tensor,
    # Pickle protocol 2 writes bytes as a call to this function.
    "_codecs.encode": lambda text, _encoding: str.encode(text, "latin-1"),
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGE_DTYPES.items()},
    **{str(dtype): dtype for dtype in _STORAGE_DTYPES.values()},
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: Stream, ignored_globals: Substitutes) -> None:
        start = stream.tell()
        check_pickle(stream, MAX_OPCODES)
        pickle_size = stream.tell() - start
        stream.seek(start)
        # Python 2's strings may hold any bytes.
        super().__init__(io.BytesIO(stream.read(pickle_size)), encoding="latin-1")
        self._allowed = {**ignored_globals, **_SUBSTITUTES}

    def find_class(self, module: str, name: str) -> Any:
        if (path := f"{module}.{name}") not in self._allowed:
            # `_build_read_error` parses this message, which has the same format as that of torch.
            raise pickle.UnpicklingError(f"GLOBAL {path} is not allowed")
        return self._allowed[path]


class _StorageUnpickler(_Unpickler):
    """Allocates `storages`, which the caller fills from the rest of the stream."""

    def __init__(self, stream: Stream, ignored_globals: Substitutes) -> None:
        super().__init__(stream, ignored_globals)
        self.storages: dict[str, Tensor] = {}
        position = stream.tell()
        stream.seek(0, io.SEEK_END)
        self._remaining_bytes = stream.tell() - position
        stream.seek(position)

    def persistent_load(self, saved: Any) -> Tensor:
        _kind, dtype, key, _device, length, view = saved
        if key not in self.storages:
            self._remaining_bytes -= operator.index(length) * dtype.itemsize
            if self._remaining_bytes < 0 or view is not None:
                raise pickle.UnpicklingError("a storage is a view, or is larger than the file")
            self.storages[key] = torch.zeros(length, dtype=dtype)
        return self.storages[key]
