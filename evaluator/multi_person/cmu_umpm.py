"""Reads TBIFormer's ready-cut windows of CMU-Mocap (UMPM), Mix1, Mix2 and MuPoTS-3D."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.npy import StoredArray, check_floats, read_npy
from motionboard.evaluator.importing.clip_preset import ImportContext
from motionboard.evaluator.importing.clips import Clip
from motionboard.evaluator.importing.duplicates import hash_poses
from motionboard.evaluator.importing.notes import report_skipped
from motionboard.evaluator.importing.source_files import find_source_files
from motionboard.evaluator.importing.window_overlaps import select_disjoint_windows
from motionboard.evaluator.multi_person import ready_cut
from motionboard.evaluator.multi_person.protocols import CMU_UMPM
from motionboard.evaluator.protocol import Flags, Floats, Indices

_WINDOW_FRAMES = CMU_UMPM.observed + CMU_UMPM.future
_BLOCK_WINDOWS = 64
_TRAINING_SHARE = 7 / 8


class _Layout(NamedTuple):
    scene: str
    person_count: int
    official_window_count: int
    frame_step: int = 1
    is_mixed: bool = True
    """Whether each window combines persons from random recordings."""


_TRAINING_FILE, _MAIN_TEST_FILE = "train_3_75_mocap_umpm.npy", "test_3_75_mocap_umpm.npy"
_LAYOUTS = {
    _MAIN_TEST_FILE: _Layout("cmu_umpm", 3, 3000),
    "mix1_6persons.npy": _Layout("mix1", 6, 1000),
    "mix2_10persons.npy": _Layout("mix2", 10, 1000),
    "mupots_150_2persons.npy": _Layout("mupots2", 2, 176, frame_step=2, is_mixed=False),
    "mupots_150_3persons.npy": _Layout("mupots3", 3, 192, frame_step=2, is_mixed=False),
    _TRAINING_FILE: _Layout("cmu_umpm", 3, 13000),
}
_EXPECTED_LAYOUT = f"TBIFormer's files, such as {_MAIN_TEST_FILE}"


@dataclass(frozen=True, eq=False)
class _WindowFile:
    layout: _Layout
    array: StoredArray
    add_progress: Callable[[int], None]
    """Receives the window count of each block that has been read."""

    def __post_init__(self) -> None:
        check_floats(self.array)
        ready_cut.check_window_shape(self.array.name, self.array.shape, self._window_shape)

    def __len__(self) -> int:
        return self.array.shape[0]

    @property
    def _window_shape(self) -> tuple[int, int, int]:
        return self.layout.person_count, _WINDOW_FRAMES * self.layout.frame_step, CMU_UMPM.joints

    def read_blocks(self) -> Iterator[Floats]:
        """Yield windows with every stored frame. Each block maps the file anew, to free memory."""
        for first in range(0, len(self), _BLOCK_WINDOWS):
            values = self.array.load()[first : first + _BLOCK_WINDOWS]
            yield ready_cut.convert_windows(self.array.name, values, self._window_shape, first)
            self.add_progress(len(values))

    def read_windows(self) -> Iterator[Floats]:
        """Yield each window in float32, at the protocol's frame rate."""
        for block in self.read_blocks():
            yield from block[:, :, :: self.layout.frame_step].astype(np.float32)

    def read_hashes(self) -> Indices:
        """Return the hash of each pose: (windows, persons, stored frames)."""
        return np.concatenate([hash_poses(block) for block in self.read_blocks()])


def read_clips(directory: Path, context: ImportContext) -> Iterator[Clip]:
    """Yield one clip for each window. Each test file is a scene."""
    paths = find_source_files(directory, _parse_name, expected=_EXPECTED_LAYOUT, note=context.note)
    arrays = {name: read_npy(paths[name]) for name in _LAYOUTS if name in paths}
    completed_count = 0

    def add_progress(window_count: int) -> None:
        nonlocal completed_count
        completed_count += window_count
        # Each window is read twice: to hash it, and to import it.
        context.progress(completed_count, 2 * sum(array.shape[0] for array in arrays.values()))

    files = {name: _WindowFile(_LAYOUTS[name], a, add_progress) for name, a in arrays.items()}
    if _MAIN_TEST_FILE not in files and _TRAINING_FILE in files:
        raise Refusal.from_mismatch(
            f"{_MAIN_TEST_FILE} is missing", expected=f"it beside {_TRAINING_FILE}", fix="Add it"
        )
    context.check_completeness(
        [f"{name} is missing" for name in _LAYOUTS if name not in files]
        + [
            f"{name} has {len(file):,} of {file.layout.official_window_count:,} windows"
            for name, file in files.items()
            if len(file) != file.layout.official_window_count
        ]
    )
    hashes = {name: file.read_hashes() for name, file in files.items()}
    training_file = files.pop(_TRAINING_FILE, None)
    training_hashes = np.unique(hashes.pop(_TRAINING_FILE, np.empty(0, np.intp)))
    selected = _select_windows(files, hashes, training_hashes, context)
    for name, file in files.items():
        sources = _list_sources(file.layout, hashes[name], context.sealed)
        for window, (recording, first_frame), is_selected in zip(
            file.read_windows(), sources, selected[name], strict=True
        ):
            if is_selected:
                scene = file.layout.scene
                yield Clip(recording, "test", window.copy(), [0], scene, first_frame=first_frame)
    if training_file:
        yield from _read_training_clips(training_file)


def _parse_name(path: str) -> str | None:
    name = path.rpartition("/")[2].lower()
    return name if name in _LAYOUTS else None


def _select_windows(
    files: dict[str, _WindowFile],
    hashes: dict[str, Indices],
    training_hashes: Indices,
    context: ImportContext,
) -> dict[str, Flags]:
    """Return whether each test window is kept, which all are unless the import is sealed."""
    is_unseen = {}
    for name, file in files.items():
        futures = hashes[name][..., CMU_UMPM.observed * file.layout.frame_step :]
        is_unseen[name] = ~np.isin(futures, training_hashes).any(axis=(1, 2))
        if count := np.count_nonzero(~is_unseen[name]):
            context.note(
                f"In {count:,} windows of {file.array.name}, a person's future is also in the "
                f"training file. They are {'left out' if context.sealed else 'kept'}."
            )
    if not context.sealed:
        return {name: np.ones(len(file), bool) for name, file in files.items()}
    gaps = {name: CMU_UMPM.future * file.layout.frame_step for name, file in files.items()}
    selected = select_disjoint_windows(hashes, is_unseen, gaps)
    empty = [name for name, is_selected in selected.items() if not is_selected.any()]
    if _MAIN_TEST_FILE in empty:
        raise Refusal.from_mismatch(
            f"Every window of {_MAIN_TEST_FILE} has a person who is also in the training file",
            expected="test motion that the training file does not show",
            fix="Check that the files are the released ones",
        )
    report_skipped(context.note, "each window repeats other motion, so none can be sealed", empty)
    return selected


def _list_sources(layout: _Layout, hashes: Indices, sealed: bool) -> list[tuple[str, int]]:
    """Return each window's recording and first frame. A recording is a unit of the intervals."""
    if layout.is_mixed and not sealed:
        return [(layout.scene, index * _WINDOW_FRAMES) for index in range(len(hashes))]
    sources, first_index, stored_frame = [], 0, 0
    for index, window in enumerate(hashes):
        # A window that begins inside the previous one continues its recording.
        overlaps = np.flatnonzero((hashes[index - 1] == window[:, :1]).all(axis=0))
        if index and len(overlaps) and not layout.is_mixed:
            stored_frame += int(overlaps[0])
        else:
            first_index, stored_frame = index, 0
        sources.append((f"{layout.scene}/{first_index:04}", stored_frame // layout.frame_step))
    return sources


def _read_training_clips(file: _WindowFile) -> Iterator[Clip]:
    """Yield the windows of the training file, with its last eighth as the validation split."""
    training_count = max(1, int(len(file) * _TRAINING_SHARE))
    scene = file.layout.scene
    for index, window in enumerate(file.read_windows()):
        if index < training_count:
            yield Clip(f"train/{index:05}", "train", window, [0], scene)
        else:
            first_frame = index * _WINDOW_FRAMES
            yield Clip("validation", "validation", window, [0], scene, first_frame=first_frame)
