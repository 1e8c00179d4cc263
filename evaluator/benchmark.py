"""A benchmark: a protocol plus imported data, in an immutable directory that needs no database."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate, product
from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal, get_args

import numpy as np

from motionboard.evaluator.errors import (
    DamagedBenchmark,
    MotionboardError,
    NotFound,
    Refusal,
    format_list,
)
from motionboard.evaluator.plausibility import compute_plausibility
from motionboard.evaluator.protocol import OVERALL, Column, Floats, Indices, Protocol, Values
from motionboard.evaluator.registry import get_protocol
from motionboard.evaluator.scenes import Group, Scene
from motionboard.evaluator.stats.intervals import MIN_RECORDINGS, Clusters

FORMAT_VERSION = 3
"""The format that stores each window."""
PACKED_FORMAT_VERSION = 4
"""The format that stores each frame once. `downloads.py` expands its files for users."""
MANIFEST_FILE = "benchmark.json"
SAMPLE_FILE = "sample.npz"
PRIVATE_SUFFIX = ".private"
NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")

Split = Literal["test", "train", "validation"]
SPLITS: tuple[Split, ...] = get_args(Split)
Origin = Literal["official", "own", "synthetic"]

_SCENE_TITLES = {
    OVERALL: "Overall",
    "3dpw": "3DPW",
    "cmu_umpm": "CMU-Mocap (UMPM)",
    "mupots2": "MuPoTS-3D (2 persons)",
    "mupots3": "MuPoTS-3D (3 persons)",
    "sittingdown": "Sitting down",
    "takingphoto": "Taking photo",
    "walkingdog": "Walking dog",
    "walkingtogether": "Walking together",
}
_LABELS: dict[Origin, str] = {
    "official": "Official {}",
    "own": "Host's own data",
    "synthetic": "Synthetic data",
}


@dataclass(frozen=True, eq=False)
class Benchmark:
    directory: Path
    protocol: Protocol = field(repr=False)
    data_hash: str
    origin: Origin
    sealed: bool
    scenes: dict[str, Scene] = field(repr=False)
    groups: dict[str, Group] = field(repr=False)
    """If there is no group named `OVERALL`, the overall score is the mean over these."""
    window_counts: dict[Split, int]
    true_motion: Values = field(repr=False)
    """The scores of the true futures, for the metrics where they are not zero."""
    private: Benchmark | None = field(default=None, repr=False)
    """The same scenes, with the windows of the private recordings as its groups."""
    is_private: bool = False
    split: Split = "test"
    """The split of the windows in `scenes`. `sources.py` derives the validation benchmark."""

    @property
    def name(self) -> str:
        return self.directory.name + self.suffix

    @property
    def suffix(self) -> str:
        return PRIVATE_SUFFIX if self.is_private else ""

    @property
    def is_packed(self) -> bool:
        return any(scene.offsets is not None for scene in self.scenes.values())

    @property
    def partitions(self) -> list[Benchmark]:
        return [self, self.private] if self.private else [self]

    @cached_property
    def partition_rows(self) -> dict[Scene, Indices | slice]:
        """The rows of each scene in this partition, as a slice if that is all of them."""
        if not (self.private or self.is_private):
            return dict.fromkeys(self.scenes.values(), slice(None))
        groups = self.disjoint_groups.values()
        return {
            scene: np.sort(np.concatenate([g.windows for g in groups if g.scene is scene]))
            for scene in self.scenes.values()
        }

    def scatter_to_input_order(self, scene: Scene, values: Floats) -> Floats:
        """Expand this partition's `values` to all windows of `scene`, filling the rest with NaN."""
        scattered = np.full((len(scene), *values.shape[1:]), np.nan)
        scattered[self.partition_rows[scene]] = values
        return scattered

    @property
    def label(self) -> str:
        label = _LABELS[self.origin].format(self.protocol.dataset)
        if self.split != "test":
            return f"{label}, {self.split} split"
        return f"{label}, sealed" if self.sealed else label

    @cached_property
    def size_limit(self) -> int:
        """The maximum size of a submission in bytes, compressed or not."""
        protocol = self.protocol
        # Without a sample axis, the observed frames may also be uploaded as a separate array.
        copies = 1 if protocol.family.has_sample_axis else 2
        scenes = self.scenes.values()
        bodies = copies * sum(len(s) * protocol.count_predicted_bodies(s.persons) for s in scenes)
        poses = bodies * (protocol.observed + protocol.future)
        return 64 * 2**20 + poses * len(protocol.skeleton.joints) * 3 * 8

    @cached_property
    def board_scenes(self) -> list[str]:
        """The names of all scored groups, with the overall one first."""
        return [OVERALL, *(name for name in self.groups if name != OVERALL)]

    @cached_property
    def disjoint_groups(self) -> dict[str, Group]:
        return {name: group for name, group in self.groups.items() if group.is_part}

    @cached_property
    def viewer_windows(self) -> dict[Scene, Indices]:
        """The windows that the viewer stores and the analysis reads, sampled from each group."""
        selected: dict[Scene, list[Indices]] = {}
        limit = -(-(self.protocol.viewer_window_count or 0) // len(self.disjoint_groups))
        for group in self.disjoint_groups.values():
            count = min(limit or len(group), len(group))
            indices = (2 * np.arange(count) + 1) * len(group) // (2 * count)
            selected.setdefault(group.scene, []).append(group.windows[indices])
        return {scene: np.sort(np.concatenate(parts)) for scene, parts in selected.items()}

    def get_viewer_rows(self, scene: Scene) -> Indices | slice:
        """Return the `viewer_windows` of `scene`, as a slice if that is all of them."""
        has_viewer_subset = bool(self.protocol.viewer_window_count)
        return self.viewer_windows[scene] if has_viewer_subset else self.partition_rows[scene]

    def get_viewer_motion(self, scene: Scene) -> tuple[Floats, Floats]:
        """Return the observed frames and true futures of the `viewer_windows` of `scene`."""
        rows = self.get_viewer_rows(scene)
        return np.asarray(scene.observed[rows]), np.asarray(scene.future[rows])

    def compute_viewer_means(self, values: Mapping[Scene, Mapping[str, Floats]]) -> Values:
        """Average `values`, which have one item per viewer window, over each group."""
        means: Values = {}
        for name, group in self.groups.items():
            if (
                group.scene in values
                and (mask := np.isin(self.viewer_windows[group.scene], group.windows)).any()
            ):
                means[name] = {
                    key: float(known.mean())
                    for key, v in values[group.scene].items()
                    if len(known := v[mask & ~np.isnan(v)])
                }
        return means if OVERALL in self.groups else add_overall_mean(means, len(self.groups))

    @property
    def sample_path(self) -> Path:
        """The file of constant-velocity predictions with which to test an upload, unless packed."""
        return self.directory / SAMPLE_FILE

    def check_trainable(self) -> None:
        if not (self.window_counts["train"] and self.window_counts["validation"]):
            raise MotionboardError(
                f"{self.name} has no training or no validation windows. Import data in which "
                "a scene has at least two recordings outside the test split."
            )

    def get_download_path(self, split: Split = "test", *, futures: bool = False) -> Path:
        """Return the stored file of `split`, which `read_split_file` reads in either format."""
        return self.directory / get_download_name(split, futures=futures)

    @cached_property
    def clusters(self) -> dict[str, Clusters]:
        """The recordings behind the scores of each group, and behind the overall score."""
        strata = [tuple(group.recording_sizes.values()) for group in self.groups.values()]
        by_group = zip(self.groups, strata, accumulate(map(len, strata), initial=0), strict=False)
        return {OVERALL: Clusters(tuple(strata))} | {
            name: Clusters((sizes,), first) for name, sizes, first in by_group
        }

    def compute_recording_means(self, window_errors: Mapping[str, Floats]) -> Floats:
        """Return the mean errors with shape (window columns, recordings), NaN where unscored."""
        protocol = self.protocol
        recordings = sum(len(group.recording_sizes) for group in self.groups.values())
        means = np.full((len(protocol.window_columns), recordings), np.nan)
        for (name, group), metric in product(self.groups.items(), protocol.metrics):
            if (errors := window_errors.get(f"{group.scene.name}.{metric.name}")) is not None:
                index = (
                    protocol.get_window_column_slice(Column(metric)),
                    self.clusters[name].recordings,
                )
                means[index] = group.compute_recording_means(errors)
        return means

    def explain_missing_interval(self, scene: str, column: Column) -> str | None:
        if not column.metric.per_window:
            return f"{column.metric.title} is not a mean over windows, so it has no interval."
        if self.clusters[scene].has_enough_recordings:
            return None
        names = [scene] if scene in self.groups else self.groups
        insufficient = [name for name in names if not self.clusters[name].has_enough_recordings]
        return (
            f"Too few {self.split} recordings for an interval: it takes {MIN_RECORDINGS} in a "
            f"scene ({format_list(map(format_scene_title, insufficient))})."
        )

    @cached_property
    def true_plausibility(self) -> Values:
        return self.compute_viewer_means(
            {
                scene: compute_plausibility(self.protocol, *self.get_viewer_motion(scene))
                for scene in self.viewer_windows
            }
        )

    def get_ground_truth_value(self, scene: str, column: Column) -> float | None:
        """Return the score of the true motion, or None where it is zero by definition."""
        values = self.true_motion if column.metric.is_rankable else self.true_plausibility
        return column.get_value(values.get(scene, {}))

    def has_ground_truth_values(self, scene: str, columns: Sequence[Column]) -> bool:
        return any(self.get_ground_truth_value(scene, column) is not None for column in columns)


def get_download_name(split: Split, *, futures: bool = False) -> str:
    return "test-futures.npz" if split == "test" and futures else f"{split}.npz"


def format_scene_title(name: str) -> str:
    return _SCENE_TITLES.get(name) or name[:1].upper() + name[1:].replace("_", " ")


def get_default_home() -> Path:
    return Path(os.environ.get("MOTIONBOARD_HOME") or "~/.motionboard").expanduser().absolute()


def get_benchmark_directory(home: Path, name: str) -> Path:
    return home / "benchmarks" / name


def list_benchmark_names(home: Path) -> list[str]:
    """Return the names of the benchmarks in `home`, including damaged ones."""
    names = (path.name for path in home.glob("benchmarks/*/"))
    return sorted(name for name in names if NAME_PATTERN.fullmatch(name))


def open_benchmark(home: Path, name: str) -> Benchmark:
    """Raise `NotFound` if there is no such benchmark, and `DamagedBenchmark` if it is unreadable.

    The same object is returned until a file changes, so caches that are keyed by it or by its
    scenes do not outlive a repair. `integrity.py` verifies the files' content.
    """
    directory = _find_directory(home, name)
    with report_read_errors(directory):
        manifest, windows = (directory / MANIFEST_FILE).stat(), stat_files(directory / "windows")
        return _read_benchmark(directory, manifest.st_mtime_ns, manifest.st_size, windows)


def open_manifest(home: Path, name: str) -> Benchmark:
    """Like `open_benchmark`, but read only the manifest and none of the test windows."""
    directory = _find_directory(home, name)
    with report_read_errors(directory), _report_parse_errors(directory, MANIFEST_FILE):
        return read_manifest(directory)


def _find_directory(home: Path, name: str) -> Path:
    directory = get_benchmark_directory(home, name)
    if not NAME_PATTERN.fullmatch(name) or not directory.is_dir():
        available = (
            format_list(list_benchmark_names(home), max_items=20)
            or "none yet; see `motionboard import`"
        )
        raise NotFound(f"There is no benchmark named {name!r}. Benchmarks here: {available}.")
    return directory


@contextmanager
def report_read_errors(directory: Path) -> Iterator[None]:
    """Raise an `OSError` on the files of the benchmark in `directory` as `DamagedBenchmark`."""
    try:
        yield
    except OSError as error:
        path = os.path.relpath(error.filename, directory) if error.filename else "a file"
        problem = f"{path} cannot be read ({error.strerror})"
        raise DamagedBenchmark(directory.name, problem) from error


def stat_files(directory: Path) -> frozenset[tuple[str, int, int, int]]:
    """Return each file's name, inode, size and modification time; nothing for no `directory`."""
    with suppress(FileNotFoundError), os.scandir(directory) as entries:
        stats = ((entry.name, entry.stat()) for entry in entries)
        return frozenset((name, s.st_ino, s.st_size, s.st_mtime_ns) for name, s in stats)
    return frozenset()


@cache
def _read_benchmark(directory: Path, *_cache_key: object) -> Benchmark:
    with _report_parse_errors(directory, MANIFEST_FILE):
        benchmark = read_manifest(directory)
    for scene in benchmark.scenes.values():
        with _report_parse_errors(directory, f"windows/{scene.file.name}"):
            # Mapping the file checks its header and its size.
            np.load(scene.file, mmap_mode="r")
    return benchmark


@contextmanager
def _report_parse_errors(directory: Path, path: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, LookupError, Refusal, TokenError, TypeError, ValueError) as error:
        raise DamagedBenchmark(directory.name, f"{path} cannot be parsed") from error


def read_manifest(directory: Path) -> Benchmark:
    manifest = json.loads((directory / MANIFEST_FILE).read_bytes())
    if manifest["format_version"] > PACKED_FORMAT_VERSION:
        raise MotionboardError(f"{directory.name} was imported by a newer Motionboard. Upgrade.")
    if manifest["format_version"] not in (FORMAT_VERSION, PACKED_FORMAT_VERSION):
        raise ValueError("unknown format_version")
    protocol = get_protocol(manifest["protocol"])
    scenes = {
        item["name"]: Scene(
            **item, file=directory / "windows" / f"{item['name']}.npy", protocol=protocol
        )
        for item in manifest["scenes"]
    }

    def build_partition(keys: dict[str, Any], private: Benchmark | None) -> Benchmark:
        groups = {
            name: Group(scenes[item["scene"]], np.array(item["windows"]), item["is_part"])
            for name, item in keys.get("groups", {}).items()
        }
        return Benchmark(
            directory=directory,
            protocol=protocol,
            data_hash=manifest["data_hash"],
            origin=manifest["origin"],
            sealed=manifest["sealed"],
            scenes=scenes,
            groups=groups or {name: Group(s, np.arange(len(s))) for name, s in scenes.items()},
            window_counts=manifest["window_counts"],
            true_motion=keys["true_motion"],
            private=private,
            is_private=keys is not manifest,
            split=manifest.get("split", "test"),
        )

    return build_partition(
        manifest, build_partition(manifest["private"], None) if "private" in manifest else None
    )


def add_overall_mean(by_scene: Values, scene_count: int) -> Values:
    """Add the mean over scenes, for each column that all `scene_count` scenes have."""
    if len(by_scene) < scene_count:
        return by_scene
    rows = list(by_scene.values())
    shared = [key for key in rows[0] if all(key in row for row in rows)]
    return by_scene | {OVERALL: {key: sum(row[key] for row in rows) / len(rows) for key in shared}}
