"""Orders the test windows so that a model answers each before any input shows its future."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain

import numpy as np

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.importing.duplicates import hash_poses
from motionboard.evaluator.protocol import Indices
from motionboard.evaluator.scenes import Scene

WindowBatch = list[tuple[Scene, int]]

_BLOCK_VALUE_COUNT = 2**18
_SEVERAL_SOURCES = -1


def build_causal_batches(scenes: Sequence[Scene]) -> list[WindowBatch]:
    """Return batches in chronological order, each with the next start of every recording.

    A window's future appears in later windows' inputs. The child responds before it receives those,
    so even a model that controls its process cannot copy the ground truth.
    """
    grouped: dict[tuple[int, int], WindowBatch] = defaultdict(list)
    for scene in scenes:
        for index, rank in enumerate(scene.start_ranks.tolist()):
            grouped[rank, scene.persons].append((scene, index))
    return [grouped[key] for key in sorted(grouped)]


@cache
def plan_processes(benchmark: Benchmark) -> list[list[WindowBatch]]:
    """Return the batches of each process in which a model that can remember windows must run.

    One process suffices unless recordings share motion, as when a published scene combines random
    persons. A window then goes to the first process that has seen no pose of its future.
    """
    scenes = list(benchmark.scenes.values())
    batches = build_causal_batches(scenes)
    if benchmark.sealed or not (shared := _find_shared_poses(scenes)):
        return [batches]
    processes: list[_Process] = []
    for batch in batches:
        for process in processes:
            process.end_batch()
        for window in batch:
            poses = shared.get(window, _NO_POSES)
            if not (chosen := next((p for p in processes if not p.has_seen(poses)), None)):
                processes.append(chosen := _Process())
            chosen.add_window(window, poses)
    return [process.batches for process in processes]


@dataclass(frozen=True)
class _SharedPoses:
    """The hashes of those poses of a window that also occur in another source."""

    source: int
    observed: set[int]
    future: set[int]


_NO_POSES = _SharedPoses(0, set(), set())


@dataclass
class _Process:
    batches: list[WindowBatch] = field(default_factory=list)
    sources_by_pose: dict[int, int] = field(default_factory=dict)
    unanswered_poses: set[int] | None = None
    """The future poses of the last batch, or None if that batch is complete."""

    def has_seen(self, poses: _SharedPoses) -> bool:
        """Return whether an input from another source showed one of the future `poses`."""
        return any(
            self.sources_by_pose.get(key, poses.source) != poses.source for key in poses.future
        )

    def end_batch(self) -> None:
        self.unanswered_poses = None

    def add_window(self, window: tuple[Scene, int], poses: _SharedPoses) -> None:
        if self.unanswered_poses is None or self.unanswered_poses & poses.observed:
            self.batches.append([])
            self.unanswered_poses = set()
        self.batches[-1].append(window)
        self.unanswered_poses |= poses.future
        for key in poses.observed:
            if self.sources_by_pose.setdefault(key, poses.source) != poses.source:
                self.sources_by_pose[key] = _SEVERAL_SOURCES


def _find_shared_poses(scenes: Sequence[Scene]) -> dict[tuple[Scene, int], _SharedPoses]:
    """Return the windows that have a pose in common with another source."""
    hashes = [_hash_windows(scene) for scene in scenes]
    sources = [_number_sources(scene) * len(scenes) + index for index, scene in enumerate(scenes)]
    keys = np.concatenate([values.ravel() for values in hashes])
    key_sources = np.concatenate(
        [numbers.repeat(values[0].size) for numbers, values in zip(sources, hashes, strict=True)]
    )
    keys, key_sources = keys[order := keys.argsort()], key_sources[order]
    shared_keys = keys[1:][(keys[1:] == keys[:-1]) & (key_sources[1:] != key_sources[:-1])]
    if not (shared := set(shared_keys.tolist())):
        return {}
    windows = {}
    for scene, values, numbers in zip(scenes, hashes, sources, strict=True):
        for index, source in enumerate(numbers.tolist()):
            observed, future = (
                shared.intersection(chain.from_iterable(part.tolist()))
                for part in np.split(values[index], [scene.protocol.observed], axis=1)
            )
            if observed or future:
                # A pose that the window's own input shows, as of someone at rest, is no answer.
                windows[scene, index] = _SharedPoses(source, observed, future - observed)
    return windows


def _number_sources(scene: Scene) -> Indices:
    """Return each window's source, within which `Scene.starts` is the true order of the motion.

    Ready-cut windows of unknown origin are stored as abutting, so each of those is its own source.
    """
    if scene.min_start_gap < scene.protocol.observed + scene.protocol.future:
        return np.unique(scene.recordings, return_inverse=True)[1]
    return np.arange(len(scene))


def _hash_windows(scene: Scene) -> Indices:
    """Return the hash of every pose in `scene`: (windows, persons, frames)."""
    stored = np.load(scene.file, mmap_mode="r")
    step = max(1, _BLOCK_VALUE_COUNT // stored[0].size)
    blocks = (np.asarray(stored[first : first + step]) for first in range(0, len(stored), step))
    hashes = np.concatenate([hash_poses(block) for block in blocks])
    length = scene.protocol.observed + scene.protocol.future
    if scene.offsets is None:
        return hashes.reshape(len(scene), -1, length)
    frames = np.add.outer(scene.offsets, np.arange(length))
    return hashes.reshape(len(hashes), -1)[frames].swapaxes(1, 2)
