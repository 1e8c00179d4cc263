"""A benchmark's test windows: the scenes that store them, and the groups that are scored."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from motionboard.evaluator.packed_windows import PackedWindows
from motionboard.evaluator.protocol import Flags, Floats, Indices, Protocol


@dataclass(frozen=True, eq=False)
class Scene:
    """The windows that one array of the inputs, or of a prediction, stores."""

    name: str
    code: str
    persons: int
    ids: list[str]
    recordings: list[str]
    """The name of the source recording of each test window."""
    starts: list[int]
    """The first frame of each test window in its recording, at the protocol's frame rate."""
    file: Path
    protocol: Protocol = field(repr=False)
    offsets: list[int] | None = field(default=None, repr=False)
    """The first frame of each window in `file`, if that stores frames and not windows.

    The arrays below are then lazy: indexing one copies only what it selects.
    """

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def windows(self) -> Floats:
        """The inputs, with the true future appended on the frames axis."""
        return self._select_frames(slice(None))

    @cached_property
    def observed(self) -> Floats:
        return self._select_frames(slice(self.protocol.observed))

    @cached_property
    def future(self) -> Floats:
        return self._select_frames(slice(self.protocol.observed, None))

    @cached_property
    def observed_by_person(self) -> Floats:
        """`observed` as (windows, persons, frames, joints, 3), even if it has no persons axis."""
        return self._select_frames(slice(self.protocol.observed), by_person=True)

    @cached_property
    def future_by_person(self) -> Floats:
        return self._select_frames(slice(self.protocol.observed, None), by_person=True)

    @cached_property
    def _stored(self) -> Floats | PackedWindows:
        stored = np.asarray(np.load(self.file, mmap_mode="r"))
        if self.offsets is None:
            return stored
        length = self.protocol.observed + self.protocol.future
        return PackedWindows(stored, np.array(self.offsets), length)

    def _select_frames(self, frames: slice, *, by_person: bool = False) -> Floats:
        if isinstance(stored := self._stored, PackedWindows):
            return stored.select_frames(frames, by_person=by_person)
        return (stored[:, None] if by_person and stored.ndim == 4 else stored)[..., frames, :, :]

    @cached_property
    def has_full_future(self) -> Flags:
        """Whether each future is whole. A validation future ends in NaN if its recording ends."""
        flags: Flags = np.isfinite(self.windows[..., -1, 0, 0].reshape(len(self), -1)[:, 0])
        return flags

    @property
    def prediction_shape(self) -> tuple[int, ...]:
        return (len(self), *self.protocol.list_output_shapes(self.persons)[0])

    @cached_property
    def start_ranks(self) -> Indices:
        """For each window, the number of distinct earlier starts in its recording."""
        recordings = np.unique(self.recordings, return_inverse=True)[1]
        pairs, rows = np.unique([recordings, self.starts], axis=1, return_inverse=True)
        return rows.ravel() - np.searchsorted(pairs[0], recordings)

    @cached_property
    def min_start_gap(self) -> float:
        """The fewest frames between the starts of two windows of a recording, or infinity."""
        recordings = np.unique(self.recordings, return_inverse=True)[1]
        order = np.lexsort((self.starts, recordings))
        gaps = np.diff(np.array(self.starts, float)[order])[np.diff(recordings[order]) == 0]
        return float(gaps.min(initial=np.inf))

    @cached_property
    def recording_names(self) -> list[str]:
        return list(dict.fromkeys(self.recordings))


@dataclass(frozen=True, eq=False)
class Group:
    """Windows that are scored together. Boards and the REST API call this a scene too."""

    scene: Scene
    windows: Indices
    is_part: bool = True
    """Whether this is one of the disjoint groups that together cover every window."""

    def __len__(self) -> int:
        return len(self.windows)

    @cached_property
    def recording_sizes(self) -> dict[str, int]:
        return dict(sorted(Counter(self._recordings).items()))

    def compute_recording_means(self, errors: Floats) -> Floats:
        """Average the scene's `errors`, (windows, columns), into shape (columns, recordings).

        NaN errors are imputed so that the mean and, to first order, its variance are those of the
        finite ones.
        """
        errors = errors[self.windows]
        if not (is_finite := np.isfinite(errors)).all() and is_finite.any():
            mean = np.nanmean(errors, axis=0)
            errors = mean + np.where(is_finite, errors - mean, 0) / is_finite.mean(axis=0)
        sizes = np.array(list(self.recording_sizes.values()))
        sums = np.add.reduceat(errors[self._recording_order], sizes.cumsum() - sizes)
        means: Floats = sums.T / sizes
        return means

    @cached_property
    def _recordings(self) -> list[str]:
        return [self.scene.recordings[index] for index in self.windows]

    @cached_property
    def _recording_order(self) -> Indices:
        return np.argsort(self._recordings, kind="stable")
