"""Writes a split's windows in the packed layout, which stores each frame once."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from motionboard.evaluator.formats.writing import write_array
from motionboard.evaluator.protocol import Floats, Indices

_BLOCK_FRAMES = 2**13


class ScenePacker:
    """Collects one scene's windows of `length` frames, in a temporary file in `directory`."""

    def __init__(self, directory: Path, length: int) -> None:
        self.ids: list[str] = []
        self.groups: list[str] = []
        self.offsets: list[int] = []
        self._length, self._frame_count = length, 0
        self._pose_shape: tuple[int, ...] = ()
        self._file = TemporaryFile(dir=directory)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def add_windows(self, motion: Floats, starts: Indices, ids: Sequence[str], group: str) -> None:
        """Store only the frames of `motion`, (..., frames, joints, 3), that some window has."""
        edges = np.bincount(starts, minlength=motion.shape[-3] + 1)
        edges -= np.bincount(starts + self._length, minlength=len(edges))
        is_covered = edges.cumsum()[:-1] > 0
        frames = np.ascontiguousarray(np.moveaxis(motion, -3, 0)[is_covered], "<f4")
        self._file.write(frames.data)
        self.offsets += (self._frame_count + is_covered.cumsum()[starts] - 1).tolist()
        self.ids += ids
        self.groups += [group] * len(ids)
        self._frame_count, self._pose_shape = self._frame_count + len(frames), frames.shape[1:]

    def read_frames(self) -> Iterator[Floats]:
        """Yield the stored frames in blocks of shape (frames, ..., joints, 3)."""
        self._file.seek(0)
        while block := self._file.read(4 * int(np.prod(self._pose_shape)) * _BLOCK_FRAMES):
            yield np.frombuffer(block, "<f4").reshape(-1, *self._pose_shape)

    def save_frames(self, path: Path) -> None:
        """Write the stored frames as an .npy file, without holding them in memory."""
        shape = self._frame_count, *self._pose_shape
        with path.open("wb") as stream:
            npy.write_array_header_1_0(
                stream, {"descr": "<f4", "fortran_order": False, "shape": shape}
            )
            stream.writelines(block.data for block in self.read_frames())

    def write_arrays(
        self,
        archive: zipfile.ZipFile,
        scene: str,
        update_hash: Callable[[bytes], None],
        *,
        with_groups: bool,
    ) -> None:
        """Write the arrays that `read_split_file` reads, and pass their bytes to `update_hash`."""

        def hash_block(block: NDArray[Any]) -> NDArray[Any]:
            update_hash(block.tobytes())
            return block

        update_hash(f"{scene} {self._frame_count} {self._pose_shape} {len(self.ids)}".encode())
        frames = map(hash_block, self.read_frames())
        write_array(archive, f"{scene}.frames", self._frame_count, frames)
        arrays = {
            "offsets": np.array(self.offsets, "<i8"),
            "length": np.array([self._length], "<i8"),
            "ids": np.array([window_id.encode() for window_id in self.ids]),
        }
        if with_groups:
            arrays["groups"] = np.array([group.encode() for group in self.groups])
        for suffix, array in arrays.items():
            write_array(archive, f"{scene}.{suffix}", len(array), [hash_block(array)])
