"""Reads tensors from safetensors, torch or pickle files as data only, and writes safetensors."""

import io
import mmap
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.formats.checkpoint_detection import (
    CheckpointFormat,
    detect_model_container,
)
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.formats.pickle_validation import PickleLimitError, check_pickle
from motionboard.evaluator.formats.writing import write_atomically
from motionboard.models.checkpoints.restricted_unpickler import (
    MAX_OPCODES,
    read_legacy_torch,
    read_plain_pickle,
)

Tensors = dict[str, Tensor]

_MAX_NESTING_DEPTH = 3
# Globals that training scripts save beside their weights, and that `weights_only` rejects.
_IGNORED_GLOBALS = [
    "argparse.Namespace",
    "types.SimpleNamespace",
    *(f"datetime.{name}" for name in ("date", "datetime", "timedelta", "timezone")),
    "numpy.dtype",
    "numpy.ndarray",
    *(f"pathlib{module}.{name}Path" for module in ("", "._local") for name in ("Posix", "Windows")),
    *(
        f"numpy.{core}.{name}"
        for core in ("core", "_core")
        for name in ("multiarray.scalar", "multiarray._reconstruct", "numeric._frombuffer")
    ),
]
# Globals that `weights_only` allows by default.
_PLAIN_VALUES = [
    "collections.Counter",
    "torch.Size",
    "torch.device",
    *(
        f"{module}.{name}"
        for module in ("builtins", "__builtin__")
        for name in ("bytearray", "complex", "set")
    ),
]
_SAVE_WEIGHTS_ADVICE = (
    "Save only the weights, with torch.save(model.state_dict(), path), or write any other "
    "architecture out with motionboard.export_onnx"
)


class _Ignored:
    """Is constructed instead of an ignored global, so that none of that global's code runs."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


def read_state_dicts(file: NamedFile) -> dict[str, Tensors]:
    """Return every mapping of names to tensors in `file`, by its key path."""
    file_format = detect_model_container(file)
    try:
        with torch.serialization.safe_globals([(_Ignored, name) for name in _IGNORED_GLOBALS]):
            state_dicts = dict(_iter_state_dicts(_read_checkpoint(file, file_format), ()))
    except MemoryError:
        raise
    # A corrupt pickle can raise any exception type.
    except Exception as error:
        raise _build_read_error(file, error) from None
    if non_dense := [
        name for tensors in state_dicts.values() for name, t in tensors.items() if not _is_dense(t)
    ]:
        raise Refusal.from_mismatch(
            f"{file.name} holds sparse, quantized or meta tensors: {format_list(non_dense):.300}",
            expected="dense tensors with their values",
            fix=_SAVE_WEIGHTS_ADVICE,
        )
    return state_dicts


def find_shared_prefix(names: Iterable[str]) -> str:
    """Return the module prefix common to all `names`, which `read_state_dicts` strips."""
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return "".join(f"{level[0]}." for level in takewhile(lambda n: len(set(n)) == 1, levels))


def write_weights(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    # Copy, since safetensors rejects tensors that share memory.
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    write_atomically(path, lambda stream: stream.write(safetensors.torch.save(copies, metadata)))


def _read_checkpoint(file: NamedFile, file_format: CheckpointFormat | None) -> object:
    if file_format == "safetensors":
        return safetensors.torch.load_file(file.path)
    # Pass a stream, since torch would otherwise choose its reader by the file's suffix.
    with (
        file.path.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
    ):
        if mapped[:2] != b"PK":
            read = read_plain_pickle if file_format == "pickle" else read_legacy_torch
            return read(mapped, dict.fromkeys([*_IGNORED_GLOBALS, *_PLAIN_VALUES], _Ignored))
        # Use the zip reader of torch, which may select a different member than zipfile would.
        pickled = torch._C.PyTorchFileReader(stream).get_record("data.pkl")
        check_pickle(io.BytesIO(pickled), MAX_OPCODES)
        stream.seek(0)
        return torch.load(stream, map_location="cpu", weights_only=True)


def _is_dense(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return False
    # Types that pack several numbers into a byte cannot be converted.
    try:
        torch.empty(1, dtype=tensor.dtype).to(torch.complex64)
    except RuntimeError:
        return False
    return True


def _iter_state_dicts(content: object, keys: tuple[Any, ...]) -> Iterator[tuple[str, Tensors]]:
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if not isinstance(content, Mapping) or len(keys) > _MAX_NESTING_DEPTH:
        return
    tensors = {
        str(name).replace("_orig_mod.", ""): value
        for name, value in content.items()
        if isinstance(value, Tensor)
    }
    if tensors:
        # Strip the prefix that wrappers such as DataParallel and Lightning add.
        prefix = len(find_shared_prefix(tensors))
        yield "/".join(map(str, keys)), {name[prefix:]: t for name, t in tensors.items()}
    for key, value in content.items():
        yield from _iter_state_dicts(value, (*keys, key))


def _build_read_error(file: NamedFile, error: Exception) -> Refusal:
    match = re.search(r"GLOBAL (\S+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and match:
        return Refusal.from_mismatch(
            f"{file.name} is a pickle that asks for {match[1]:.100}, which could run code",
            expected="tensors and plain values",
            fix=_SAVE_WEIGHTS_ADVICE,
        )
    if isinstance(error, PickleLimitError):
        return Refusal.from_mismatch(
            f"{file.name} {error}", expected="tensors and plain values", fix=_SAVE_WEIGHTS_ADVICE
        )
    return Refusal.from_mismatch(
        f"{file.name} is damaged, or is not what torch.save or safetensors writes by default",
        expected="a whole file of tensors",
        fix=f"Check that the copy is complete. {_SAVE_WEIGHTS_ADVICE}",
    )
