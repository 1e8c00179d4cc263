"""Reads a split's .npz file through memory maps, and joins its overlapping windows."""

import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.packed_windows import PackedWindows
from motionboard.evaluator.protocol import Floats, Indices, Protocol

# The end of a zip member's local header: the lengths of its name and of its extra field.
_LOCAL_HEADER = struct.Struct("<26xHH")
_OVERLAP_TOLERANCE_M = 1e-3


@dataclass(frozen=True, eq=False)
class SplitScene:
    """One scene of a split's file. Methods return new arrays with the axes of an input window."""

    name: str
    protocol: Protocol
    observed: Floats
    future: Floats
    """It has no frames if the file holds only the test inputs."""
    ids: list[str]
    packed: PackedWindows | None = None
    """The stored frames, if the file is packed. `observed` and `future` are then lazy."""
    stored_groups: NDArray[np.bytes_] | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def persons(self) -> int:
        return self.protocol.count_persons(self.observed)

    @property
    def window_frames(self) -> int:
        return int(self.observed.shape[-3] + self.future.shape[-3])

    @cached_property
    def recordings(self) -> list[str]:
        """The recording of each training or validation window, whose id is `RECORDING:START`."""
        return [window_id.rpartition(":")[0] for window_id in self.ids]

    @cached_property
    def groups(self) -> list[str]:
        """The group in which each training or validation window is scored."""
        if self.stored_groups is not None:
            return _decode_strings(self.stored_groups)
        get_name = self.protocol.family.get_group_name
        return [get_name(self.protocol, self.name, recording) for recording in self.recordings]

    @cached_property
    def stored_starts(self) -> Indices:
        """The first frame of each window, at the frame rate at which its recording is stored."""
        return np.array([int(name.rpartition(":")[2].partition("#")[0]) for name in self.ids])

    @cached_property
    def starts(self) -> Indices:
        return self.stored_starts // self.protocol.stored_per_frame

    @cached_property
    def chains(self) -> list[Indices]:
        """The maximal runs of windows in which each window shares frames with the next."""
        phases = self.stored_starts % self.protocol.stored_per_frame
        order = np.lexsort((self.starts, phases, np.array(self.recordings)))
        chains = []
        for _, members in groupby(order, key=lambda row: (self.recordings[row], phases[row])):
            rows = np.array(list(members))
            has_gap = np.diff(self.starts[rows]) >= self.window_frames
            chains += np.split(rows, np.flatnonzero(has_gap) + 1)
        return chains

    @cached_property
    def available_frames(self) -> Indices:
        """The number of frames from the start of each window to the end of its chain."""
        counts = np.empty(len(self), np.intp)
        for rows in self.chains:
            counts[rows] = self.starts[rows[-1]] + self.window_frames - self.starts[rows]
        return counts

    def read_frames(self, row: int, frame_count: int) -> Floats:
        """Return `frame_count` frames from the start of window `row`, in its coordinates.

        Frames after its end come from later windows. `available_frames` limits `frame_count`.
        """
        parts, length = [window := self._read_window(row)], self.window_frames
        current = row
        while length < frame_count:
            chain = self._chain_by_row[row]
            end = self.starts[row] + length
            following = int(chain[np.searchsorted(self.starts[chain], end) - 1])
            overlap = int(end - self.starts[following])
            tail, window = window[..., -overlap:, :, :], self._read_window(following)
            # Each window was centred on its own, so the shared frames differ by a translation.
            offsets = (tail - window[..., :overlap, :, :]).reshape(-1, 3)
            if following == current or np.abs(offsets - offsets[0]).max() > _OVERLAP_TOLERANCE_M:
                raise MotionboardError(
                    f"The window {self.ids[current]} of {self.name} has no successor with the same "
                    f"shared frames, so {frame_count} frames cannot be read from {self.ids[row]}."
                )
            window += offsets[0]
            parts.append(window[..., overlap:, :, :])
            current, length = following, length + self.window_frames - overlap
        return np.concatenate(parts, axis=-3)[..., :frame_count, :, :]

    def _read_window(self, row: int) -> Floats:
        return np.concatenate([self.observed[row], self.future[row]], axis=-3)

    @cached_property
    def _chain_by_row(self) -> dict[int, Indices]:
        return {row: chain for chain in self.chains for row in chain.tolist()}


def read_split_file(path: Path, protocol: Protocol) -> dict[str, SplitScene]:
    """Return the scenes of the file at `path`, which is stored or downloaded, by name."""
    try:
        arrays = dict(_map_arrays(path))
        names = dict.fromkeys(key.partition(".")[0] for key in arrays)
        return {name: _build_scene(name, protocol, arrays) for name in names}
    except (zipfile.BadZipFile, struct.error, LookupError, ValueError) as error:
        raise MotionboardError(
            f"{path} is damaged ({error}). Expected the uncompressed .npz file of a split."
        ) from error


def _build_scene(name: str, protocol: Protocol, arrays: dict[str, NDArray[Any]]) -> SplitScene:
    if (observed := arrays.get(name)) is not None:
        future = arrays.get(f"{name}.future", observed[..., :0, :, :])
        return SplitScene(name, protocol, observed, future, arrays[f"{name}.ids"].tolist())
    frames, offsets, [length], ids = (
        arrays[f"{name}.{suffix}"] for suffix in ("frames", "offsets", "length", "ids")
    )
    packed = PackedWindows(frames, offsets, int(length))
    return SplitScene(
        name,
        protocol,
        packed.select_frames(slice(protocol.observed)),
        packed.select_frames(slice(protocol.observed, None)),
        _decode_strings(ids),
        packed,
        arrays.get(f"{name}.groups"),
    )


def _decode_strings(strings: NDArray[np.bytes_]) -> list[str]:
    return [string.decode() for string in strings.tolist()]


def _map_arrays(path: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    with path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            stream.seek(member.header_offset)
            stream.seek(sum(_LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))), 1)
            npy.read_magic(stream)
            shape, is_fortran, dtype = npy.read_array_header_1_0(stream)
            if dtype.hasobject:
                raise ValueError(f"{member.filename} holds objects")
            array = np.memmap(path, dtype, "r", stream.tell(), shape, "F" if is_fortran else "C")
            yield member.filename.removesuffix(".npy"), np.asarray(array)
