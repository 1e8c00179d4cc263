"""Reads the arrays of a pickle or a torch.save file without NumPy's or torch's unpickling code.

Every global that the pickle names is replaced by a class that only records its arguments. The
arrays are then built from those records, with their bounds checked.
"""

import io
import operator
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.npy import (
    SAVE_PLAIN_ADVICE,
    StoredArray,
    is_possible_array,
    wrap_array,
    wrap_bfloat16,
)
from motionboard.evaluator.formats.pickle_validation import PickleLimitError, check_pickle

LEGACY_TORCH_MAGIC = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"

_MAX_OPCODES = 500_000
_MAX_ID_LENGTH = 256
_MAX_IDS = 50_000
_STORAGE_DTYPES = {
    "torch.DoubleStorage": "<f8",
    "torch.FloatStorage": "<f4",
    "torch.HalfStorage": "<f2",
    # NumPy has no bfloat16, so it is read as its bits.
    "torch.BFloat16Storage": "<u2",
    "torch.LongStorage": "<i8",
    "torch.IntStorage": "<i4",
    "torch.ShortStorage": "<i2",
    "torch.CharStorage": "i1",
    "torch.ByteStorage": "u1",
    "torch.BoolStorage": "?",
}
_RECORDED_GLOBALS = {
    *_STORAGE_DTYPES,
    "_codecs.encode",
    "__builtin__.bytes",
    "argparse.Namespace",
    "builtins.dict",
    "__builtin__.dict",
    "builtins.list",
    "__builtin__.list",
    "collections.OrderedDict",
    "collections.defaultdict",
    "numpy.dtype",
    "numpy.ndarray",
    "numpy.core.multiarray._reconstruct",
    "numpy.core.multiarray.scalar",
    "numpy.core.numeric._frombuffer",
    "torch.Size",
    "torch.device",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_tensor_v2",
    "torch.storage._load_from_bytes",
}

StorageReader = Callable[[str], Any]
"""Returns the bytes of the torch storage with the given key, as a buffer."""


class RecordedCall(dict[Any, Any]):
    """Records a call of the global `path`. It is a dict so that a pickle can set its items."""

    path = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state

    # A NumPy scalar can be a key of a dict.
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


@dataclass(frozen=True)
class _Storage:
    dtype: np.dtype[Any]
    length: int
    read: Callable[[], Any]


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, name: str, read_storage: StorageReader) -> None:
        super().__init__(io.BytesIO(content), encoding="latin-1")
        self._name, self._read_storage = name, read_storage
        self._classes: dict[str, type] = {}
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> type:
        path = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if path not in _RECORDED_GLOBALS:
            raise Refusal.from_mismatch(
                f"{self._name} is a pickle that asks for {path:.100}, which could run code",
                expected="NumPy arrays or torch tensors, alone or in dicts and lists",
                fix=SAVE_PLAIN_ADVICE,
            )
        if path not in self._classes:
            self._classes[path] = type("Call", (RecordedCall,), {"path": path})
        return self._classes[path]

    def persistent_load(self, saved_id: Any) -> _Storage:
        _, storage_class, key, _, length, *_ = saved_id
        dtype, read_storage = np.dtype(_STORAGE_DTYPES[storage_class.path]), self._read_storage
        storage = _Storage(dtype, operator.index(length), lambda: read_storage(key))
        return self.storages.setdefault(key, storage)


class PickleReader:
    """Lists the arrays in pickles. One opcode budget covers every pickle that it reads."""

    def __init__(self) -> None:
        self._remaining_opcodes = _MAX_OPCODES

    def list_arrays(
        self,
        name: str,
        content: bytes,
        read_storage: StorageReader | None = None,
        mapped: Any = None,
    ) -> list[StoredArray]:
        """Return the arrays in the pickle `content`, each named by `name` and its keys.

        `read_storage` is required for the data.pkl of a zipped torch.save file. `mapped` is the
        buffer of a whole legacy torch.save file, if `content` holds only its first bytes.
        """
        with _translate_pickle_errors(name):
            return list(self._find_arrays(name, self._load(name, content, read_storage, mapped)))

    def _load(
        self, name: str, content: bytes, read_storage: StorageReader | None, mapped: Any = None
    ) -> object:
        stream = io.BytesIO(content)
        buffers: dict[str, memoryview] = {}

        def read_next() -> tuple[Any, dict[str, _Storage]]:
            start = stream.tell()
            self._remaining_opcodes -= check_pickle(stream, self._remaining_opcodes)
            pickled = content[start : stream.tell()]
            unpickler = _Unpickler(pickled, name, read_storage or buffers.__getitem__)
            return unpickler.load(), unpickler.storages

        if not content.startswith(LEGACY_TORCH_MAGIC):
            return read_next()[0]
        # Three headers, the value and its storages' keys, then each storage's length and bytes.
        *_, (value, storages), (keys, _) = (read_next() for _ in range(5))
        offset = stream.tell()
        for key in keys:
            start = offset + 8
            offset = start + storages[key].length * storages[key].dtype.itemsize
            buffers[key] = memoryview(content if mapped is None else mapped)[start:offset]
        return value

    def _find_arrays(self, name: str, value: Any) -> Iterator[StoredArray]:
        # A value that the pickle shares is visited once for each reference to it.
        self._remaining_opcodes -= 1
        if self._remaining_opcodes <= 0:
            raise PickleLimitError(f"holds over {_MAX_OPCODES:,} values")
        path = value.path if isinstance(value, RecordedCall) else ""
        if path.endswith("._reconstruct"):
            _, shape, _, _, data = value.state
            if isinstance(data, list):
                # An object array, which is how numpy.save wraps a dict.
                yield from self._find_arrays(name, data[0] if shape == () else data)
            else:
                yield wrap_array(name, reconstruct_array(value))
        elif path.endswith("._frombuffer"):
            yield wrap_array(name, _build_array(*value.arguments))
        elif path.endswith("._rebuild_parameter"):
            yield from self._find_arrays(name, value.arguments[0])
        elif path.endswith("._rebuild_tensor_v2"):
            storage, offset, shape, strides, *_ = value.arguments
            if isinstance(storage, RecordedCall):
                storage = self._load(name, _decode_bytes(storage.arguments[0]), None)
            yield _build_tensor(name, storage, offset, shape, strides)
        elif isinstance(value, dict):
            for key, item in value.items():
                if isinstance(key := _decode_scalar(key), str | int):
                    yield from self._find_arrays(f"{name}/{key!s:.200}", item)
        elif isinstance(value, list | tuple):
            if ids := _read_strings(value):
                self._remaining_opcodes -= len(ids)
                yield wrap_array(name, np.array(ids))
            else:
                for index, item in enumerate(value):
                    yield from self._find_arrays(f"{name}/arr_{index}", item)


def _read_strings(items: list[Any] | tuple[Any, ...]) -> list[str]:
    """Return `items` as window ids, or an empty list if they are anything else."""
    strings = []
    for item in items if len(items) <= _MAX_IDS else ():
        text = _decode_scalar(item)
        if not isinstance(text, str) or len(text) > _MAX_ID_LENGTH:
            return []
        strings.append(text)
    return strings


def _decode_scalar(value: Any) -> Any:
    """Return the Python value of a pickled NumPy scalar, and any other `value` unchanged."""
    if not (isinstance(value, RecordedCall) and value.path.endswith(".scalar")):
        return value
    dtype, data = _build_dtype(value.arguments[0]), _decode_bytes(value.arguments[1])
    return np.ndarray((), dtype, data).item()


def _decode_bytes(data: Any) -> Any:
    """Return `data` as bytes. Pickle protocol 2 stores them as Latin-1 text."""
    if isinstance(data, RecordedCall):
        data = data.arguments[0] if data.arguments else b""
    return data.encode("latin-1") if isinstance(data, str) else data


def _build_dtype(record: RecordedCall) -> np.dtype[Any]:
    code: str = record.arguments[0]
    if not (code[0] in "fiubcUS" and code[1:].isdecimal()):
        raise ValueError(f"unsupported dtype {code!r:.20}")
    return np.dtype((">" if record.state[1] == ">" else "<") + code)


def reconstruct_array(record: RecordedCall) -> NDArray[Any]:
    """Build the array of a recorded call of NumPy's `_reconstruct`. It must hold no objects."""
    _, shape, dtype, fortran_order, data = record.state
    return _build_array(data, dtype, shape, "F" if fortran_order else "C")


def _build_array(
    data: Any, dtype: RecordedCall, shape: Any, order: Any, axis_order: Any = None
) -> NDArray[Any]:
    array = np.frombuffer(_decode_bytes(data), _build_dtype(dtype))
    if not is_possible_array(shape, array.dtype):
        raise ValueError(f"impossible shape {shape}")
    # Protocol 5 stores a transposed array in memory order, with the permutation of its axes.
    if order == "K" and axis_order is not None:
        return array.reshape(shape).transpose(axis_order)
    return array.reshape(shape, order=order)


def _build_tensor(
    name: str, storage: _Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> StoredArray:
    dtype = storage.dtype
    if not is_possible_array(shape, dtype) or any(type(n) is not int for n in (offset, *strides)):
        raise ValueError(f"impossible shape {shape}")
    # In Python's integers, because NumPy's own bounds check can overflow.
    last_index = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if min((offset, *strides)) < 0 or (all(shape) and last_index >= storage.length):
        raise ValueError("the tensor is outside its storage")

    def load() -> NDArray[Any]:
        with _translate_pickle_errors(name):
            byte_strides = [stride * dtype.itemsize for stride in strides]
            buffer = np.frombuffer(storage.read(), dtype, storage.length)
            return np.ndarray(shape, dtype, buffer, offset * dtype.itemsize, byte_strides)

    array = StoredArray(name, tuple(shape), dtype, load)
    return wrap_bfloat16(array) if dtype == "<u2" else array


@contextmanager
def _translate_pickle_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Refusal, MemoryError:
        raise
    # A damaged pickle can raise any exception type.
    except Exception as error:
        cause = error if isinstance(error, PickleLimitError) else "is truncated or damaged"
        raise Refusal.from_mismatch(
            f"{name} {cause}",
            expected="a complete pickle of arrays or tensors",
            fix=SAVE_PLAIN_ADVICE,
        ) from None
