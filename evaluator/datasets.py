"""Map-style datasets of one split, which read its .npz file and nothing else."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.names import resolve_name
from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.registry import get_protocol
from motionboard.evaluator.split_file import SplitScene, read_split_file


class _SplitDataset:
    """`protocol_spec` is a `Protocol.spec`. `scene` selects one scene or action, in any case."""

    def __init__(self, path: Path, protocol_spec: str, scene: str | None) -> None:
        self.path, self.protocol = path.absolute(), get_protocol(protocol_spec)
        scenes = read_split_file(self.path, self.protocol)
        if not scenes:
            raise MotionboardError(f"{path} has no windows.")
        self._scenes, self._group = list(scenes.values()), None
        if scene:
            groups = (group for item in self._scenes for group in item.groups)
            name = resolve_name("scene", scene, dict.fromkeys([*scenes, *groups]))
            if name in scenes:
                self._scenes = [scenes[name]]
            else:
                self._group = name
        self._items: list[tuple[SplitScene, int]] = []
        self._arguments: tuple[Any, ...] = (self.path, protocol_spec, scene)

    def __len__(self) -> int:
        return len(self._items)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the constructor's arguments, so that a worker process maps the file itself."""
        return type(self), self._arguments

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} items in {self.path}>"

    @property
    def ids(self) -> list[str]:
        """The id of each item's first window."""
        return [scene.ids[row] for scene, row in self._items]

    @property
    def scenes(self) -> list[str]:
        """The scene of each item."""
        return [scene.name for scene, _ in self._items]

    def _is_selected(self, scene: SplitScene, row: int) -> bool:
        return self._group is None or scene.groups[row] == self._group

    def _read_centred(self, scene: SplitScene, row: int, frame_count: int) -> Floats:
        centre = self.protocol.compute_centre(scene.observed[row : row + 1])
        centred: Floats = (scene.read_frames(row, frame_count) - centre).reshape(
            *scene.observed.shape[1:-3], frame_count, -1, 3
        )
        return centred


class WindowDataset(_SplitDataset):
    """Items are (observed, future) in float32 metres, centred as the site centres a model's input.

    With `full_future`, futures are as long as the test's, and windows that start too near the end
    of their recording are left out.
    """

    def __init__(
        self, path: Path, protocol_spec: str, scene: str | None = None, full_future: bool = False
    ) -> None:
        super().__init__(path, protocol_spec, scene)
        self._arguments += (full_future,)
        self._frame_count = self._scenes[0].window_frames
        if full_future:
            self._frame_count = self.protocol.observed + self.protocol.future
        for item in self._scenes:
            rows: Sequence[int] = range(len(item))
            if self._frame_count > item.window_frames:
                rows = np.flatnonzero(item.available_frames >= self._frame_count).tolist()
            self._items += [(item, row) for row in rows if self._is_selected(item, row)]
        if not self._items:
            raise MotionboardError(
                f"No window of {path.name} is followed by {self.protocol.future} frames: its "
                "recordings are too short, or its windows do not overlap. Omit full_future."
            )

    def __getitem__(self, index: int) -> tuple[Floats, Floats]:
        window = self._read_centred(*self._items[index], self._frame_count)
        observed, future = np.split(window, [self.protocol.observed], axis=-3)
        return observed.copy(), future.copy()

    def create_batch_sampler(self, batch_size: int, *, seed: int = 0) -> BatchSampler:
        """Return a `DataLoader`'s `batch_sampler` for scenes that differ in their person count."""
        if batch_size < 1:
            raise MotionboardError(f"batch_size is {batch_size}. Expected at least 1.")
        persons = np.array([scene.persons for scene, _ in self._items])
        groups = [np.flatnonzero(persons == count).tolist() for count in np.unique(persons)]
        return BatchSampler(groups, batch_size, np.random.default_rng(seed))


class RecordingDataset(_SplitDataset):
    """Items are whole recordings in float32 metres, up to the end of their last window.

    Each is centred as its first window is. Where windows do not overlap, each is its own item.
    """

    def __init__(self, path: Path, protocol_spec: str, scene: str | None = None) -> None:
        super().__init__(path, protocol_spec, scene)
        self._items = [
            (item, int(chain[0]))
            for item in self._scenes
            for chain in item.chains
            # The other chains sample the same motion between these frames.
            if item.stored_starts[chain[0]] % self.protocol.stored_per_frame == 0
            and self._is_selected(item, chain[0])
        ]

    def __getitem__(self, index: int) -> Floats:
        scene, row = self._items[index]
        return self._read_centred(scene, row, int(scene.available_frames[row]))


@dataclass(frozen=True)
class BatchSampler:
    """Yields batches of indices from one of `groups` each, in a new order at each iteration."""

    groups: list[list[int]] = field(repr=False)
    batch_size: int
    generator: np.random.Generator

    def __len__(self) -> int:
        return sum(math.ceil(len(group) / self.batch_size) for group in self.groups)

    def __iter__(self) -> Iterator[list[int]]:
        batches = [
            indices[first : first + self.batch_size]
            for indices in (self.generator.permutation(group).tolist() for group in self.groups)
            for first in range(0, len(indices), self.batch_size)
        ]
        return (batches[index] for index in self.generator.permutation(len(batches)))
