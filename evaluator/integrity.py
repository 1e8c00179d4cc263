"""Verifies a benchmark's files against the hashes that were computed when it was imported."""

import hashlib
import json
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from motionboard.evaluator.benchmark import (
    MANIFEST_FILE,
    SAMPLE_FILE,
    SPLITS,
    Benchmark,
    get_download_name,
    report_read_errors,
    stat_files,
)
from motionboard.evaluator.errors import DamagedBenchmark, format_list

CHECKSUMS = "checksums.json"
"""Maps the relative path of every other file of a benchmark to its SHA-256."""

# A failing disk changes a file's content without changing its timestamps.
_REVERIFY_INTERVAL_S = 600
_BLOCK_BYTES = 2**20
_FORMAT_ERRORS = zipfile.BadZipFile, EOFError, LookupError, RuntimeError, ValueError


def compute_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def write_checksums(directory: Path) -> None:
    """Record the SHA-256 of every file of the benchmark that is being imported in `directory`."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    with ThreadPoolExecutor() as pool:
        digests = zip(paths, pool.map(compute_sha256, paths), strict=True)
        checksums = {path.relative_to(directory).as_posix(): digest for path, digest in digests}
    (directory / CHECKSUMS).write_text(json.dumps(checksums, indent=1), encoding="utf-8")


def is_ground_truth(path: str) -> bool:
    """Return whether scores depend on the file at this path, relative to its benchmark."""
    return path == MANIFEST_FILE or path.startswith("windows/")


def list_ground_truth_files(benchmark: Benchmark) -> list[str]:
    """Return the relative paths of the files that scoring reads, with the manifest first."""
    paths = [scene.file for scene in benchmark.scenes.values()]
    paths += benchmark.protocol.family.load_scorer().list_reference_files(benchmark)
    return [MANIFEST_FILE, *(path.relative_to(benchmark.directory).as_posix() for path in paths)]


def verify_ground_truth(benchmark: Benchmark) -> None:
    """Raise `DamagedBenchmark` unless every file that a score depends on matches its hash.

    The result is reused until a file's metadata changes or `_REVERIFY_INTERVAL_S` has passed.
    """
    directory = benchmark.directory
    interval = int(time.monotonic() // _REVERIFY_INTERVAL_S)
    with report_read_errors(directory):
        version = stat_files(directory), stat_files(directory / "windows")
        problem = _find_damage_cached(benchmark, version, interval)
    if problem:
        raise DamagedBenchmark(directory.name, problem)


def verify_all_files(benchmark: Benchmark) -> None:
    """Raise `DamagedBenchmark` unless the ground truth and the downloads match their hashes."""
    with report_read_errors(benchmark.directory):
        problem = _find_damage(benchmark, include_downloads=True)
    if problem:
        raise DamagedBenchmark(benchmark.directory.name, problem)


@lru_cache(maxsize=256)
def _find_damage_cached(benchmark: Benchmark, *_cache_key: object) -> str | None:
    return _find_damage(benchmark, include_downloads=False)


def _find_damage(benchmark: Benchmark, *, include_downloads: bool) -> str | None:
    directory = benchmark.directory
    try:
        checksums = dict(json.loads((directory / CHECKSUMS).read_bytes()))
    except FileNotFoundError:
        return _find_damage_without_checksums(benchmark, include_downloads=include_downloads)
    except TypeError, ValueError:
        return f"{CHECKSUMS} cannot be parsed"
    paths = [path for path in checksums if include_downloads or is_ground_truth(path)]
    if missing := [path for path in paths if not (directory / path).is_file()]:
        return f"it lacks {format_list(missing)}"
    if changed := [path for path in paths if compute_sha256(directory / path) != checksums[path]]:
        return f"the SHA-256 of {format_list(changed)} has changed since the import"
    return None


def _find_damage_without_checksums(benchmark: Benchmark, *, include_downloads: bool) -> str | None:
    """Verify a benchmark of an earlier release by its data hash and its archives' CRC-32."""
    directory = benchmark.directory
    scorer = benchmark.protocol.family.load_scorer()
    required = {*scorer.list_reference_files(benchmark), *directory.glob("windows/*.npz")}
    required |= {benchmark.get_download_path("train"), benchmark.get_download_path("validation")}
    if include_downloads:
        futures_name = get_download_name("test", futures=True)
        names = SAMPLE_FILE, futures_name, *map(get_download_name, SPLITS)
        required |= {*(directory / name for name in names), *directory.glob("*.npz")}
    for path in sorted(required):
        name = path.relative_to(directory).as_posix()
        if not path.is_file():
            return f"it lacks {name}"
        if (include_downloads or is_ground_truth(name)) and not is_valid_archive(path):
            return f"{name} fails its CRC-32 check"
    try:
        if _compute_data_hash(benchmark) == benchmark.data_hash:
            return None
    except (FileNotFoundError, *_FORMAT_ERRORS):
        pass
    return "windows/, train.npz and validation.npz no longer match its data hash"


def is_valid_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except _FORMAT_ERRORS:
        return False


def _compute_data_hash(benchmark: Benchmark) -> str:
    """Hash the stored arrays in the order in which `write_benchmark` hashed them."""
    digest, protocol = hashlib.sha256(), benchmark.protocol
    for has_futures in False, True:
        for scene in benchmark.scenes.values():
            windows = np.load(scene.file, mmap_mode="r")
            observed, future = np.split(np.asarray(windows), [protocol.observed], axis=-3)
            arrays = {"": observed} | ({".future": future} if has_futures else {})
            for suffix, array in (arrays | {".ids": np.array(scene.ids)}).items():
                digest.update(f"{scene.name}{suffix} {array.shape}".encode())
                for index in range(len(array)):
                    digest.update(array[index : index + 1].tobytes())
    for split in SPLITS[1:]:
        with zipfile.ZipFile(benchmark.get_download_path(split)) as archive:
            for name in archive.namelist():
                with archive.open(name) as stream:
                    npy.read_magic(stream)
                    shape, _, _ = npy.read_array_header_1_0(stream)
                    digest.update(f"{name.removesuffix('.npy')} {shape}".encode())
                    while block := stream.read(_BLOCK_BYTES):
                        digest.update(block)
    if protocol.definition:
        definition = json.dumps(
            json.loads(protocol.definition) | {"sketch": []}, ensure_ascii=False
        )
        digest.update(f"{definition} {_list_window_groups(benchmark)}".encode())
    if private := benchmark.private:
        is_private = {scene: np.zeros(len(scene), bool) for scene in private.scenes.values()}
        for scene, mask in is_private.items():
            mask[private.partition_rows[scene]] = True
        flags = [mask.tolist() for mask in is_private.values()]
        digest.update(f"private {flags}".encode())
    return digest.hexdigest()


def _list_window_groups(benchmark: Benchmark) -> list[str]:
    """Return the name of the group of each test window, in the order of the inputs."""
    names = {scene: [""] * len(scene) for scene in benchmark.scenes.values()}
    for partition in benchmark.partitions:
        for name, group in partition.disjoint_groups.items():
            for index in group.windows:
                names[group.scene][index] = name
    return [name for scene_names in names.values() for name in scene_names]
