"""Finds a custom dataset's files, and reads the shape, joints and frame rate of each."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.custom.config import ConfigError, suggest_name
from motionboard.evaluator.errors import Refusal, format_alternatives, format_list
from motionboard.evaluator.formats.archives import open_arrays
from motionboard.evaluator.formats.npy import NamedFile, is_metadata_file
from motionboard.evaluator.importing.notes import Note, format_relative_path, report_skipped
from motionboard.evaluator.mocap.bvh import read_bvh
from motionboard.evaluator.mocap.c3d import read_c3d
from motionboard.evaluator.mocap.capture import Capture
from motionboard.evaluator.mocap.isolation import read_in_child
from motionboard.evaluator.mocap.matlab import read_matlab
from motionboard.evaluator.mocap.table import read_table
from motionboard.evaluator.protocol import Floats

# A directory's default format is the first of which it has a file.
SUFFIXES = {
    "numpy": (".npy", ".npz"),
    "bvh": (".bvh",),
    "c3d": (".c3d",),
    "trc": (".trc",),
    "matlab": (".mat",),
    "csv": (".csv", ".tsv"),
}
AXES = "persons", "frames", "joints", "xyz"
MAX_FILE_BYTES = 16 * 10**9

_Load = Callable[[], NDArray[Any]]

_CAPTURE_READERS: dict[str, Callable[[NamedFile], Capture]] = {
    ".bvh": read_bvh,
    ".c3d": partial(read_in_child, read_c3d),
    ".trc": read_table,
    ".csv": read_table,
    ".tsv": read_table,
}
_MAX_FILES = 100_000
# A first frame is a calibration pose if its step is this many times each of the next steps.
_CALIBRATION_STEP_RATIO, _CALIBRATION_FRAMES = 10, 12


@dataclass(frozen=True, eq=False)
class RecordingSource:
    """An array that has not been loaded yet, with what its file states about it."""

    file: NamedFile
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: _Load
    array_index: int = 0
    joints: tuple[str, ...] | None = None
    parents: tuple[int, ...] | None = None
    frame_rate: float | None = None
    units: str | None = None
    has_calibration_pose: bool = False
    """Whether the file begins with a pose that is not part of the motion, which `load` omits."""


class _SpooledArray:
    """A parsed array in a temporary file, so that an import parses once and holds one recording."""

    def __init__(self, array: NDArray[Any]) -> None:
        with NamedTemporaryFile(suffix=".npy", delete=False) as stream:
            self._path = Path(stream.name)
            weakref.finalize(self, self._path.unlink, missing_ok=True)
            np.save(stream, array)

    def load(self) -> NDArray[Any]:
        return np.asarray(np.load(self._path))


def find_files(
    directory: Path, format_name: str | None, note: Note, excluded: Collection[Path] = ()
) -> dict[str, NamedFile]:
    """Return the recordings by relative path without suffix, skipping the paths in `excluded`."""
    candidates: list[NamedFile] = []
    skipped = defaultdict[str, list[str]](list)
    excluded_directories = {path.resolve() for path in excluded}

    def skip_unreadable(error: OSError) -> None:
        skipped["directory cannot be read"].append(str(error.filename))

    # Path.walk lists a link to a directory among the files.
    for parent, directories, names in directory.walk(on_error=skip_unreadable):
        directories[:] = [
            name for name in directories if (parent / name).resolve() not in excluded_directories
        ]
        for path in (parent / name for name in names if parent / name not in excluded):
            if is_metadata_file(relative := format_relative_path(path, directory)):
                skipped["hidden or metadata file"].append(relative)
            elif relative.endswith("/"):
                skipped["link to a directory, which is not followed"].append(relative)
            else:
                candidates.append(NamedFile(relative, path))
        if len(candidates) > 10 * _MAX_FILES:
            raise ConfigError(
                f"recordings.folder, {directory}, has over {10 * _MAX_FILES:,} files."
            )
    present = {get_format_name(file) for file in candidates}
    choices = [format_name] if format_name else list(SUFFIXES)
    if not (chosen := next((name for name in choices if name in present), None)):
        suffixes = format_alternatives(suffix for name in choices for suffix in SUFFIXES[name])
        raise ConfigError(f"recordings.folder, {directory}, has no {suffixes} file.")
    files: dict[str, NamedFile] = {}
    for file in candidates:
        if get_format_name(file) != chosen:
            skipped[f"not {format_alternatives(SUFFIXES[chosen])}"].append(file.name)
        elif not file.name.isprintable():
            raise Refusal(f"{file.name!r} has a character that cannot be shown. Rename it.")
        elif (other := files.setdefault(file.name[: -len(file.path.suffix)], file)) is not file:
            raise Refusal(f"{other.name} and {file.name} have the same name. Remove one.")
    if len(files) > _MAX_FILES:
        raise ConfigError(f"recordings.folder, {directory}, has over {_MAX_FILES:,} recordings.")
    for reason, paths in sorted(skipped.items()):
        report_skipped(note, reason, paths)
    return dict(sorted(files.items()))


def _get_suffix(file: NamedFile) -> str:
    return Path(file.name).suffix.lower()


def get_format_name(file: NamedFile) -> str | None:
    suffix = _get_suffix(file)
    return next((name for name, suffixes in SUFFIXES.items() if suffix in suffixes), None)


def read_source(
    name: str, file: NamedFile, array: str | None = None, axes: Sequence[str] | None = None
) -> RecordingSource:
    """Describe the motion in `file`. `array` and `axes` are the values of those TOML keys."""
    if _get_suffix(file) in _CAPTURE_READERS:
        source, positions = read_capture(name, file)
        return replace(source, load=_SpooledArray(positions).load)
    shapes, create_loader = list_arrays(file)
    keys = [key for key, _, _ in shapes]
    if array is None:
        indices = [
            i for i, (_, shape, _) in enumerate(shapes) if is_matrix(shape) or len(shapes) == 1
        ]
    elif not (indices := [index for index, key in enumerate(keys) if key == array]):
        raise ConfigError(
            f"recordings.array is {array[:60]!r}, which {file.name} does not hold. "
            f"{suggest_name(array, keys)}"
        )
    if len(indices) != 1:
        found = format_list(f"{shapes[index][0]} {shapes[index][1]}" for index in indices)
        raise Refusal.from_mismatch(
            f"{file.name} holds {len(indices)} arrays that could be motion{found and ': '}{found}",
            expected="one recording, or one array of windows, in a file",
            fix="Choose one with recordings.array, or list this file under split.ignore",
        )
    _, shape, dtype = shapes[index := indices[0]]
    source = RecordingSource(file, name, shape, dtype, create_loader(index), index)
    return _reorder_axes(source, axes) if axes else source


def is_matrix(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` could be motion. MATLAB's scalars and vectors have two axes."""
    return len(shape) > 2 or (len(shape) == 2 and 1 not in shape)


def list_arrays(
    file: NamedFile,
) -> tuple[list[tuple[str, tuple[int, ...], np.dtype[Any]]], Callable[[int], _Load]]:
    """Return each array's key, shape and dtype, and a factory of loaders by index."""
    if get_format_name(file) == "matlab":
        variables = read_in_child(read_matlab, file)
        shapes = [(key, array.shape, array.dtype) for key, array in variables.items()]
        return shapes, lambda index: _SpooledArray(variables[shapes[index][0]]).load

    def load_array(index: int) -> NDArray[Any]:
        with open_arrays([file], MAX_FILE_BYTES) as arrays:
            return arrays[index].load()

    with open_arrays([file], MAX_FILE_BYTES) as arrays:
        return [
            (a.name.removeprefix(f"{file.name}/").removesuffix(".npy"), a.shape, a.dtype)
            for a in arrays
        ], lambda index: partial(load_array, index)


def _reorder_axes(source: RecordingSource, axes: Sequence[str]) -> RecordingSource:
    """Return `source`, whose axes are `axes`, as (frames, persons, joints, 3)."""
    lengths = dict(zip(axes, source.shape, strict=False))
    # A fourth coordinate is a residual or a confidence.
    if len(axes) != len(source.shape) or lengths["xyz"] not in (3, 4):
        raise ConfigError(
            f"recordings.axes is {list(axes)}, but {source.file.name} has shape {source.shape}. "
            'Expected a name for each axis, and a length of 3 or 4 for "xyz".'
        )
    order = [axes.index(axis) for axis in ("frames", "persons", "joints", "xyz") if axis in axes]
    shape = lengths["frames"], lengths.get("persons", 1), lengths["joints"], 3
    return replace(
        source, shape=shape, load=lambda: source.load().transpose(order)[..., :3].reshape(shape)
    )


def read_capture(name: str, file: NamedFile) -> tuple[RecordingSource, Floats]:
    """Return the source of a BVH, C3D, TRC or CSV `file`, and the result of its `load`."""
    read = _CAPTURE_READERS[_get_suffix(file)]
    capture = read(file)
    start = int(capture.parents is not None and _has_calibration_pose(capture.positions))
    positions = capture.positions[start:]
    return RecordingSource(
        file,
        name,
        positions.shape,
        positions.dtype,
        lambda: read(file).positions[start:],
        joints=capture.joints,
        parents=capture.parents,
        frame_rate=capture.frame_rate,
        units=capture.units,
        has_calibration_pose=bool(start),
    ), positions


@np.errstate(all="ignore")
def _has_calibration_pose(positions: Floats) -> bool:
    """Return whether `positions`, (frames, joints, 3), jump after their first frame."""
    steps = np.abs(np.diff(positions[:_CALIBRATION_FRAMES], axis=0)).mean(axis=(1, 2))
    return len(steps) > 2 and bool(steps[0] > _CALIBRATION_STEP_RATIO * np.median(steps[1:]) > 0)


def group_joints(names: Sequence[str]) -> list[dict[str, int]]:
    """Return, for each `PERSON:` prefix in `names`, the index of each name without the prefix."""
    groups = defaultdict[str, dict[str, int]](dict)
    for index, name in enumerate(names):
        person, separator, joint = name.partition(":")
        groups[person if separator else ""].setdefault(joint if separator else name, index)
    return list(groups.values())
