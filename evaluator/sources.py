"""A benchmark as the library reads it: split by split, wherever its files come from."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from motionboard.evaluator.benchmark import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    PACKED_FORMAT_VERSION,
    SPLITS,
    Benchmark,
    Origin,
    Split,
    get_benchmark_directory,
    get_download_name,
    open_benchmark,
    open_manifest,
)
from motionboard.evaluator.errors import DamagedBenchmark, MotionboardError, NotFound, format_list
from motionboard.evaluator.integrity import is_valid_archive, verify_ground_truth, write_checksums
from motionboard.evaluator.partitions import build_group_manifests, build_partitions
from motionboard.evaluator.protocol import Protocol
from motionboard.evaluator.split_file import SplitScene, read_split_file
from motionboard.version import __version__


@dataclass(frozen=True)
class BenchmarkSource:
    name: str
    protocol: Protocol
    data_hash: str
    origin: Origin
    sealed: bool
    window_counts: dict[Split, int]
    scene_codes: dict[str, str]
    cache_directory: Path
    """The directory of the files that are downloaded or derived for this data hash."""
    find_split_file: Callable[[Split, bool], Path]
    """Takes a split and whether test futures are needed, and returns the split's .npz file."""
    open_test_split: Callable[[], Benchmark]

    def get_split_path(self, split: Split, *, futures: bool = True) -> Path:
        if split not in SPLITS:
            raise MotionboardError(f"split is {split!r}. Expected one of {format_list(SPLITS)}.")
        if not self.window_counts[split]:
            raise MotionboardError(
                f"{self.name} has no {split} windows. Import data in which a scene has at least "
                "two recordings outside the test split."
            )
        return self.find_split_file(split, futures)

    def open_split(self, split: Split) -> Benchmark:
        """Return the verified benchmark whose scored windows are those of `split`."""
        if split == "test":
            return self.open_test_split()
        if split != "validation":
            raise MotionboardError(f"split is {split!r}. Expected test or validation.")
        directory = self.cache_directory / f"validation-{__version__}-{self.origin}"
        return open_cached_benchmark(directory, self.name, partial(_write_validation, self))


def open_local_source(home: Path, name: str) -> BenchmarkSource:
    """Return the source of a benchmark in `home`. This reads none of its test motion."""
    benchmark = open_manifest(home, name)

    def find_split_file(split: Split, futures: bool) -> Path:
        if not (path := benchmark.get_download_path(split, futures=futures)).is_file():
            raise DamagedBenchmark(name, f"it lacks {path.name}")
        return path

    def open_test_split() -> Benchmark:
        verify_ground_truth(opened := open_benchmark(home, name))
        return opened

    return BenchmarkSource(
        name,
        benchmark.protocol,
        benchmark.data_hash,
        benchmark.origin,
        benchmark.sealed,
        benchmark.window_counts,
        {scene.name: scene.code for scene in benchmark.scenes.values()},
        get_cache_root(home, "local", name) / benchmark.data_hash,
        find_split_file,
        open_test_split,
    )


def get_cache_root(home: Path, site_key: str, name: str) -> Path:
    """Return the directory that has a subdirectory for each cached data hash of a benchmark."""
    return home / "cache" / site_key / name


def open_cached_benchmark(home: Path, name: str, write: Callable[[Path], None]) -> Benchmark:
    """Open the benchmark `name` in `home`. If it is missing or damaged, `write` fills it first."""
    directory = get_benchmark_directory(home, name)
    try:
        verify_ground_truth(benchmark := open_benchmark(home, name))
        return benchmark
    except DamagedBenchmark:
        shutil.rmtree(directory, ignore_errors=True)
    except NotFound:
        directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=directory.parent, prefix=".writing-") as temporary_root:
        temporary_path = Path(temporary_root, name)
        (temporary_path / "windows").mkdir(parents=True)
        write(temporary_path)
        write_checksums(temporary_path)
        # Another process, such as another rank of a training run, may have finished first.
        with suppress(OSError):
            temporary_path.rename(directory)
    return open_benchmark(home, name)


def _write_validation(source: BenchmarkSource, directory: Path) -> None:
    """Store the validation windows in `directory` as an import stores the test windows."""
    protocol, path = source.protocol, source.get_split_path("validation")
    if not is_valid_archive(path):
        raise DamagedBenchmark(source.name, f"{get_download_name('validation')} fails its CRC-32")
    scenes = read_split_file(path, protocol)
    if unknown := scenes.keys() - source.scene_codes.keys():
        raise DamagedBenchmark(source.name, f"{path.name} has the scenes {format_list(unknown)}")
    for name, scene in scenes.items():
        _write_windows(scene, directory / "windows" / f"{name}.npy")
    is_packed = any(scene.packed for scene in scenes.values())
    partitions = build_partitions({name: scene.recordings for name, scene in scenes.items()}, ())
    manifest: dict[str, Any] = {
        "format_version": PACKED_FORMAT_VERSION if is_packed else FORMAT_VERSION,
        "split": "validation",
        "protocol": protocol.spec,
        "data_hash": source.data_hash,
        "origin": source.origin,
        "sealed": source.sealed,
        "window_counts": source.window_counts,
        "scenes": [
            {
                "name": name,
                "code": source.scene_codes[name],
                "persons": scene.persons,
                "ids": scene.ids,
                "recordings": scene.recordings,
                "starts": scene.starts.tolist(),
            }
            | ({"offsets": scene.packed.offsets.tolist()} if scene.packed else {})
            for name, scene in scenes.items()
        ],
    }
    if is_packed:
        scene_by_group = {group: name for name, s in scenes.items() for group in s.groups}
        by_scene = {name: np.array(scene.groups) for name, scene in scenes.items()}
        manifests = build_group_manifests(scene_by_group, by_scene, partitions)
    else:
        groups = [group for scene in scenes.values() for group in scene.groups]
        manifests = protocol.family.prepare_directory(protocol, groups, (), directory, partitions)
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest | manifests[""]), encoding="utf-8")


def _write_windows(scene: SplitScene, path: Path) -> None:
    """Write windows as long as the test's. A future that ends early is padded with NaN."""
    if scene.packed:
        np.save(path, scene.packed.frames)
        return
    length = scene.protocol.observed + scene.protocol.future
    shape = (*scene.observed.shape[:-3], length, *scene.observed.shape[-2:])
    windows = np.full(shape, np.nan, "<f4")
    for row, available in enumerate(scene.available_frames.tolist()):
        frame_count = length if available >= length else scene.window_frames
        windows[row, ..., :frame_count, :, :] = scene.read_frames(row, frame_count)
    np.save(path, windows)
