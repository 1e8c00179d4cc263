"""Converts local paths and in-memory predictions to lists of files or dicts of arrays."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from motionboard.evaluator.errors import NotFound, Refusal
from motionboard.evaluator.formats.npy import NamedFile, select_array_files

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Predictions = Paths | Mapping[str, ArrayLike]


def list_named_files(paths: Paths) -> list[NamedFile]:
    """Return the files in `paths`, their ONNX data files, and the array files in directories."""
    files = []
    for source in [paths] if isinstance(paths, str | os.PathLike) else paths:
        if not isinstance(source, str | os.PathLike):
            raise Refusal.from_mismatch(
                f"The predictions contain an unnamed {type(source).__name__}",
                expected="paths, or a mapping from scene names to arrays",
                fix='Pass {"park": array, ...}, or {"all": array} for all scenes in one array',
            )
        path = Path(source)
        if path.is_file():
            files.append(NamedFile(path.name, path))
            files += _find_external_data_files(path) if path.suffix.lower() == ".onnx" else []
        elif path.is_dir():
            paths_by_name = {
                p.relative_to(path).as_posix(): p for p in path.rglob("*") if p.is_file()
            }
            files += [
                NamedFile(name, paths_by_name[name])
                for name in select_array_files(sorted(paths_by_name))
            ]
        else:
            raise NotFound(f"There is no file {path}.")
    return list(dict.fromkeys(files))


def _find_external_data_files(graph: Path) -> list[NamedFile]:
    """Return the external data files that the ONNX file `graph` refers to in its directory."""
    siblings = [NamedFile(path.name, path) for path in sorted(graph.parent.glob("*.data"))]
    content = graph.read_bytes() if siblings else b""
    # Match the protobuf encoding of the key `location` and of a 1- or 2-byte value length.
    key = rb"(?s)location\x12(?:[\0-\x7f]|[\x80-\xff].)"
    return [
        file for file in siblings if re.search(key + re.escape(os.fsencode(file.name)), content)
    ]


def convert_to_arrays(predictions: Mapping[str, ArrayLike]) -> dict[str, Any]:
    arrays = {}
    for name, values in predictions.items():
        try:
            arrays[str(name)] = np.asarray(values)
        except (ValueError, TypeError, RuntimeError) as error:
            raise Refusal.from_mismatch(
                f"{name} cannot be converted to an array ({str(error).rstrip('.')})",
                expected="one NumPy array for each scene",
                fix="Join batches with numpy.concatenate, and convert a tensor with "
                ".detach().float().cpu().numpy()",
            ) from None
    return arrays


@contextmanager
def open_as_files(predictions: Predictions) -> Iterator[list[NamedFile]]:
    if not isinstance(predictions, Mapping):
        yield list_named_files(predictions)
        return
    with TemporaryDirectory() as directory:
        path = Path(directory, "predictions.npz")
        np.savez(path, **convert_to_arrays(predictions))
        yield [NamedFile(path.name, path)]
