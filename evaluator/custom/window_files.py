"""Reads a file of ready-cut windows, with the recordings and starts that it may state."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.custom.config import ConfigError
from motionboard.evaluator.custom.recordings import (
    MAX_PERSONS,
    RecordingFormat,
    get_leading_axes,
)
from motionboard.evaluator.custom.sources import MAX_FILE_BYTES, RecordingSource
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.archives import open_arrays
from motionboard.evaluator.formats.npy import StoredArray
from motionboard.evaluator.importing.notes import Note, report_skipped
from motionboard.evaluator.protocol import Floats, Indices, Protocol

LoadArray = Callable[[RecordingSource], NDArray[Any]]

_BLOCK_POSES = 2**14
_MAX_NAME_LENGTH = 200
_MAX_START = 10**9


@dataclass(frozen=True, eq=False)
class WindowFile:
    source: RecordingSource
    format: RecordingFormat
    load_array: LoadArray
    """Loads `source`. Files share it, so that only one stays in memory."""
    frames_first: bool
    persons: int
    frames: int
    """The number of stored frames of a window."""
    recordings: NDArray[np.str_] | None = None
    starts: Indices | None = None
    """The first stored frame of each window in its recording."""

    def __len__(self) -> int:
        return self.source.shape[0]

    def load_windows(self, rows: Indices) -> Floats:
        """Return float64 metres with z up: (windows, persons, stored frames, joints, 3)."""
        stored = self.load_array(self.source)[rows]
        if self.frames_first:
            motion = stored.reshape(len(rows), self.frames, self.persons, -1, 3).swapaxes(1, 2)
        else:
            motion = stored.reshape(len(rows), self.persons, self.frames, -1, 3)
        return self.format.convert_motion(motion)

    def iter_blocks(self) -> Iterator[tuple[Indices, Floats]]:
        """Yield the rows and the result of `load_windows` for consecutive windows."""
        step = max(1, _BLOCK_POSES // (self.persons * self.frames))
        for rows in np.split(np.arange(len(self)), range(step, len(self), step)):
            yield rows, self.load_windows(rows)


def read_window_file(
    source: RecordingSource,
    layout: RecordingFormat,
    protocol: Protocol,
    load_array: LoadArray,
    note: Note,
) -> WindowFile:
    length = protocol.observed + protocol.future
    leading = get_leading_axes(source, layout, len(protocol.skeleton.joints))
    shapes = {"frames": (leading[1] if leading[1:] else 1, leading[0])}
    if leading[1:]:
        shapes["persons"] = leading[0], leading[1]
    candidates = [
        WindowFile(source, layout, load_array, axis == "frames", persons, frames)
        for axis, (persons, frames) in shapes.items()
        if 0 < persons <= MAX_PERSONS and -(-frames // layout.frame_stride) == length
        if layout.first_axis in (None, axis) or not leading[1:]
    ]
    if len(candidates) != 1 or not source.shape[0]:
        raise ConfigError(
            f"recordings.ready_cut is true, and {source.file.name} has shape {source.shape}. "
            f"Expected one or more windows of 1 to {MAX_PERSONS} persons and "
            f"{length * layout.frame_stride} frames (windows.observed + windows.future, at the "
            "files' frame rate). If persons and frames could be swapped, set recordings.first_axis."
        )
    with open_arrays([source.file], MAX_FILE_BYTES) as arrays:
        others = {
            array.name.rpartition("/")[2].removesuffix(".npy"): array
            for index, array in enumerate(arrays)
            if index != source.array_index
        }
        count = source.shape[0]
        recordings, starts = (others.pop(key, None) for key in ("recordings", "starts"))
        report_skipped(note, "not named recordings or starts", (a.name for a in others.values()))
        if starts and not recordings:
            raise Refusal(f"{source.file.name} has starts but no recordings. Add that array.")
        return replace(
            candidates[0],
            recordings=_read_names(recordings, count) if recordings else None,
            starts=_read_starts(starts, count) if starts else None,
        )


def _read_names(array: StoredArray, count: int) -> NDArray[np.str_]:
    expected = f"a name of 1 to {_MAX_NAME_LENGTH} printable characters, or an integer,"
    values = _load_column(array, count, "USiu", expected)
    if values.dtype.kind == "S":
        values = np.strings.decode(values, errors="replace")
    for name in np.unique(names := values.astype(str)).tolist():
        if not (name.isprintable() and 0 < len(name) <= _MAX_NAME_LENGTH):
            raise _build_column_error(array, f"the name {name[:60]!r}", count, expected)
    return names


def _read_starts(array: StoredArray, count: int) -> Indices:
    expected = f"an integer from 0 to {_MAX_START:,}"
    starts = _load_column(array, count, "iu", expected)
    if len(invalid := starts[(starts < 0) | (starts > _MAX_START)]):
        raise _build_column_error(array, f"the value {invalid[0]}", count, expected)
    return starts.astype(np.intp)


def _load_column(array: StoredArray, count: int, kinds: str, expected: str) -> NDArray[Any]:
    if array.shape != (count,) or array.dtype.kind not in kinds or not array.dtype.itemsize:
        raise _build_column_error(array, f"{array.dtype} of shape {array.shape}", count, expected)
    return np.array(array.load())


def _build_column_error(array: StoredArray, found: str, count: int, expected: str) -> Refusal:
    return Refusal.from_mismatch(
        f"{array.name} has {found}",
        expected=f"{expected} for each of the {count:,} windows",
        fix="Save one item for each window, or leave the array out",
    )
