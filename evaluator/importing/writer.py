"""Writes a benchmark's directory atomically."""

import hashlib
import hmac
import json
import math
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.baselines import predict_sample
from motionboard.evaluator.benchmark import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    NAME_PATTERN,
    PRIVATE_SUFFIX,
    SAMPLE_FILE,
    SPLITS,
    Benchmark,
    Origin,
    Split,
    get_benchmark_directory,
    get_download_name,
    open_benchmark,
)
from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.formats.writing import write_array
from motionboard.evaluator.integrity import verify_all_files, write_checksums
from motionboard.evaluator.partitions import Partitions, build_partitions
from motionboard.evaluator.protocol import Floats, Indices, ProgressCallback, Protocol

_VALIDATION_INTERVAL = 8
# Small enough that a block is hashed and written from the CPU cache.
_BLOCK_VALUE_COUNT = 2**19


@dataclass(frozen=True)
class Window:
    id: str
    recording: str
    start: int
    """The index of the first frame, at the recording's stored frame rate."""
    cut_frames: Callable[[Indices, Indices], Floats]
    """Takes window starts and frame offsets, and returns those frames with the inputs' axes."""
    row: int | None = None
    """The index of a ready-cut window in its file, which `cut_frames` takes instead of `start`."""


@dataclass(frozen=True)
class SceneWindows:
    name: str
    code: str
    persons: int
    splits: dict[Split, list[Window]]

    @property
    def test_recordings(self) -> list[str]:
        """The name of the recording of each test window."""
        return [window.recording for window in self.splits["test"]]


def check_name(name: str) -> None:
    if not NAME_PATTERN.fullmatch(name):
        raise MotionboardError(
            f"{name!r} cannot name a benchmark: use up to 64 letters, digits, - and _."
        )


def select_validation_recordings[Recording](recordings: Sequence[Recording]) -> Sequence[Recording]:
    """Return every eighth recording from the end, so that even two give one for validation."""
    return recordings[:0:-_VALIDATION_INTERVAL][::-1]


def list_window_ids(windows: Iterable[tuple[str, int]]) -> list[str]:
    """Return `RECORDING:START` for each such pair, followed by `#2`, `#3`... where it repeats."""
    counts, ids = Counter[str](), []
    for name in (f"{recording}:{start}" for recording, start in windows):
        counts[name] += 1
        ids.append(name + (f"#{counts[name]}" if counts[name] > 1 else ""))
    return ids


def derive_opaque_ids(ids: Iterable[str], hidden_motion: Iterable[Floats]) -> list[str]:
    """Return a new id for each of `ids`, which `hidden_motion` keys so that an import repeats."""
    key = hashlib.sha256()
    for motion in hidden_motion:
        key.update(motion.tobytes())
    return [hmac.digest(key.digest(), name.encode(), "sha256").hex()[:16] for name in ids]


def anonymize_windows(windows: list[Window], hidden_motion: Iterable[Floats]) -> list[Window]:
    """Sort `windows` by the ids of `derive_opaque_ids`, which replace theirs."""
    ids = derive_opaque_ids((window.id for window in windows), hidden_motion)
    renamed = [replace(window, id=name) for window, name in zip(windows, ids, strict=True)]
    return sorted(renamed, key=lambda window: window.id)


def write_benchmark(
    home: Path,
    name: str,
    protocol: Protocol,
    scenes: Sequence[SceneWindows],
    prepare: Callable[[Path, Partitions], dict[str, dict[str, Any]]],
    *,
    origin: Origin,
    sealed: bool,
    private: Collection[str],
    progress: ProgressCallback,
    extra_hash_input: str = "",
) -> Benchmark:
    """Write and open the benchmark `name`. An identical one may already exist.

    `prepare` adds the family's files to the temporary directory, and returns the manifest keys of
    each partition.
    """

    def write_files(directory: Path) -> dict[str, Any]:
        writer = _BenchmarkWriter(directory, protocol, scenes, progress)
        manifest = writer.write(private, extra_hash_input)
        partitions = build_partitions({s.name: s.test_recordings for s in scenes}, private)
        return manifest | merge_partition_keys(prepare(directory, partitions))

    return commit_benchmark(home, name, write_files, origin=origin, sealed=sealed)


def merge_partition_keys(manifests: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the manifest keys of the public partition, with any private one's nested in them."""
    private = {"private": manifests[PRIVATE_SUFFIX]} if PRIVATE_SUFFIX in manifests else {}
    return manifests[""] | private


def commit_benchmark(
    home: Path,
    name: str,
    write_files: Callable[[Path], dict[str, Any]],
    *,
    origin: Origin,
    sealed: bool,
) -> Benchmark:
    """Create the benchmark `name`. `write_files` fills a directory and returns the manifest."""
    directory = get_benchmark_directory(home, name)
    # The data directory holds ground truth, so other system users must not read it.
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory.parent.mkdir(exist_ok=True)
    with TemporaryDirectory(dir=directory.parent, prefix=".importing-") as temporary_root:
        temporary_path = Path(temporary_root, name)
        temporary_path.mkdir()
        manifest = write_files(temporary_path) | {"origin": origin, "sealed": sealed}
        (temporary_path / MANIFEST_FILE).write_text(json.dumps(manifest), encoding="utf-8")
        write_checksums(temporary_path)
        if directory.exists():
            verify_all_files(open_benchmark(home, name))
        else:
            temporary_path.rename(directory)
    benchmark = open_benchmark(home, name)
    if (benchmark.data_hash, benchmark.origin) != (manifest["data_hash"], origin):
        raise MotionboardError(
            f"A different benchmark is already named {name} ({benchmark.label}), and its scores "
            f"depend on its data staying as it is. This import is "
            f"{'sealed' if sealed else 'not sealed'}. Choose another --name."
        )
    return benchmark


class _BenchmarkWriter:
    def __init__(
        self,
        directory: Path,
        protocol: Protocol,
        scenes: Sequence[SceneWindows],
        progress: ProgressCallback,
    ) -> None:
        self._protocol = protocol
        self._directory = directory
        self._scenes = scenes
        self._progress = progress
        self._counts = {split: sum(len(s.splits[split]) for s in scenes) for split in SPLITS}
        self._completed_count = 0
        # A test window is cut whole, and any other in two parts.
        self._total_count = 2 * sum(self._counts.values()) - self._counts["test"]
        self._digest = hashlib.sha256()

    def write(self, private: Collection[str], extra_hash_input: str) -> dict[str, Any]:
        (self._directory / "windows").mkdir(parents=True)
        for scene in self._scenes:
            self._write_truth(scene)
        self._write_download("test", future_frames=0)
        self._write_download("test", self._protocol.future)
        self._write_download("train", self._protocol.step)
        self._write_download("validation", self._protocol.step)
        self._write_sample()
        self._digest.update(extra_hash_input.encode())
        if private:
            flags = [[name in private for name in s.test_recordings] for s in self._scenes]
            self._digest.update(f"private {flags}".encode())
        return {
            "format_version": FORMAT_VERSION,
            "protocol": self._protocol.spec,
            "data_hash": self._digest.hexdigest(),
            "window_counts": self._counts,
            "scenes": [
                {
                    "name": scene.name,
                    "code": scene.code,
                    "persons": scene.persons,
                    "ids": [window.id for window in scene.splits["test"]],
                    "recordings": scene.test_recordings,
                    "starts": [
                        w.start // self._protocol.stored_per_frame for w in scene.splits["test"]
                    ],
                }
                for scene in self._scenes
            ],
        }

    def _write_truth(self, scene: SceneWindows) -> None:
        windows, frames = scene.splits["test"], self._protocol.observed + self._protocol.future
        shape = self._get_array_shape(scene, len(windows), frames)
        truth = np.empty(shape, "<f4")
        # Sealed windows are shuffled. Sorting them loads each recording only once.
        order = sorted(range(len(windows)), key=lambda index: windows[index].recording)
        ordered_windows = [windows[index] for index in order]
        for block in self._cut_windows(ordered_windows, np.arange(frames), shape):
            truth[order[: len(block)]] = block
            del order[: len(block)]
        np.save(self._get_truth_path(scene), truth)

    def _write_download(self, split: Split, future_frames: int) -> None:
        observed = self._protocol.observed
        parts = {"": np.arange(observed)}
        if future_frames:
            parts[".future"] = observed + np.arange(future_frames)
        path = self._directory / get_download_name(split, futures=future_frames > 0)
        with zipfile.ZipFile(path, "w") as archive:
            # NumPy does not list the comment among the arrays.
            archive.comment = self._protocol.definition.encode()
            for scene in self._scenes:
                if not (windows := scene.splits[split]):
                    continue
                for suffix, frames in parts.items():
                    shape = self._get_array_shape(scene, len(windows), len(frames))
                    if split == "test":
                        blocks = self._read_truth_frames(scene, frames)
                    else:
                        blocks = self._cut_windows(windows, frames, shape)
                    self._add_array(archive, scene.name + suffix, shape, blocks)
                ids = np.array([window.id for window in windows])
                self._add_array(archive, f"{scene.name}.ids", ids.shape, [ids])

    def _write_sample(self) -> None:
        predict = partial(predict_sample, self._protocol)
        with zipfile.ZipFile(self._directory / SAMPLE_FILE, "w") as archive:
            for scene in self._scenes:
                inputs = self._read_truth_frames(scene, np.arange(self._protocol.observed))
                write_array(archive, scene.name, len(scene.splits["test"]), map(predict, inputs))

    def _add_array(
        self,
        archive: zipfile.ZipFile,
        key: str,
        shape: tuple[int, ...],
        blocks: Iterable[NDArray[Any]],
    ) -> None:
        """Write `blocks` as the array `key`, cutting and hashing the next block in the meantime."""
        self._digest.update(f"{key} {shape}".encode())
        remaining = iter(blocks)

        def hash_next() -> NDArray[Any] | None:
            if (block := next(remaining, None)) is not None:
                self._digest.update(np.ascontiguousarray(block).data)
            return block

        def iter_hashed() -> Iterator[NDArray[Any]]:
            pending = executor.submit(hash_next)
            while (block := pending.result()) is not None:
                pending = executor.submit(hash_next)
                yield block

        with ThreadPoolExecutor(1) as executor:
            write_array(archive, key, shape[0], iter_hashed())

    def _cut_windows(
        self, windows: Sequence[Window], frames: Indices, shape: tuple[int, ...]
    ) -> Iterator[Floats]:
        for _, group in groupby(windows, key=lambda window: window.recording):
            first, *_ = members = list(group)
            positions = np.array([w.start if w.row is None else w.row for w in members])
            for starts in _iter_blocks(positions, shape):
                yield first.cut_frames(starts, frames)
                self._completed_count += len(starts)
                self._progress(self._completed_count, self._total_count)

    def _read_truth_frames(self, scene: SceneWindows, frames: Indices) -> Iterator[Floats]:
        truth = np.load(self._get_truth_path(scene), mmap_mode="r")
        return (block.take(frames, axis=-3) for block in _iter_blocks(truth, truth.shape))

    def _get_truth_path(self, scene: SceneWindows) -> Path:
        return self._directory / "windows" / f"{scene.name}.npy"

    def _get_array_shape(self, scene: SceneWindows, windows: int, frames: int) -> tuple[int, ...]:
        *persons, _, joints, _ = self._protocol.get_input_shape(scene.persons)
        return windows, *persons, frames, joints, 3


def _iter_blocks(rows: NDArray[Any], shape: tuple[int, ...]) -> Iterator[NDArray[Any]]:
    """Split `rows` into blocks, where each row stands for one window of an array of `shape`."""
    step = max(1, _BLOCK_VALUE_COUNT // math.prod(shape[1:]))
    return (rows[first : first + step] for first in range(0, len(rows), step))
