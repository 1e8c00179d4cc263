"""Publishes benchmarks to a bucket, and synchronizes each home's copies of them.

`benchmarks/NAME/index.json` is written last and lists the files, which are stored under a prefix
named by the index's hash. A copy is renamed once it is complete. Both updates are thus atomic.
"""

import fcntl
import hashlib
import logging
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError, field_validator

from motionboard.evaluator.benchmark import (
    NAME_PATTERN,
    get_benchmark_directory,
    list_benchmark_names,
    open_benchmark,
)
from motionboard.evaluator.errors import DamagedBenchmark, MotionboardError, NotFound
from motionboard.evaluator.formats.writing import write_atomically
from motionboard.evaluator.integrity import (
    compute_sha256,
    is_ground_truth,
    verify_all_files,
    verify_ground_truth,
)
from motionboard.store.errors import Conflict
from motionboard.store.periodic import PeriodicTask, Throttle
from motionboard.store.site import Site
from motionboard.store.storage.base import (
    ChecksumMismatch,
    LivenessCallback,
    Storage,
    StorageUnavailable,
    is_safe_relative_path,
)
from motionboard.store.storage.local import LocalStorage
from motionboard.store.storage.temporary_directories import create_temporary_directory

REFRESH_INTERVAL_S = 5
_REPAIR_INTERVAL_S = 60
_VERSION_FILE = ".copy-of"

_repair_throttles = defaultdict[Path, Throttle](lambda: Throttle(_REPAIR_INTERVAL_S))
_log = logging.getLogger(__name__)


class _Index(BaseModel):
    data_hash: str
    files: dict[str, str]
    """The SHA-256 of each file, by its path relative to the benchmark's directory."""

    @field_validator("files")
    @classmethod
    def _validate_paths(cls, files: dict[str, str]) -> dict[str, str]:
        if not all(map(is_safe_relative_path, files)):
            raise ValueError("a path is outside the benchmark's directory")
        return files

    @property
    def version(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:32]


def list_benchmark_files(home: Path, name: str) -> list[str]:
    """Return the relative paths of a benchmark's files, excluding hidden files."""
    keys = (key for key, _ in LocalStorage(get_benchmark_directory(home, name)).list_files(""))
    return sorted(key for key in keys if not key.rpartition("/")[2].startswith("."))


def publish_benchmark(site: Site, name: str) -> None:
    """Upload a benchmark that was imported into this home to the bucket, if the site has one."""
    if not site.storage.is_remote:
        return
    directory = get_benchmark_directory(site.home, name)
    with _lock_benchmark(site, name):
        verify_all_files(benchmark := open_benchmark(site.home, name))
        digests = {
            path: compute_sha256(directory / path) for path in list_benchmark_files(site.home, name)
        }
        data_hash = benchmark.data_hash
        local_index = _Index(data_hash=data_hash, files=digests)
        if (index := _read_index(site.storage, name)) is None:
            for path, sha256 in digests.items():
                key = f"benchmarks/{name}/{local_index.version}/{path}"
                site.storage.put(key, directory / path, sha256)
            index = local_index
            with create_temporary_directory(site.home) as temporary_directory:
                (temporary_directory / "index").write_text(index.model_dump_json(), "utf-8")
                site.storage.put(_build_index_key(name), temporary_directory / "index")
        if index.data_hash != data_hash:
            raise Conflict(
                f"The bucket has a different benchmark named {name}, and its scores depend on its "
                f"data staying as it is. Delete {directory}, and choose another --name."
            )
        _write_version_file(site, directory, index.version)


def sync_benchmark(site: Site, name: str, report_liveness: LivenessCallback = lambda: None) -> None:
    """Update this home's copy from the bucket. An unpublished local benchmark is unchanged."""
    if not (site.storage.is_remote and NAME_PATTERN.fullmatch(name)):
        return
    if _is_current(site, name, _read_index(site.storage, name)):
        return
    with _lock_benchmark(site, name):
        if not _is_current(site, name, index := _read_index(site.storage, name)):
            _replace_copy(site, name, index, report_liveness)


def repair_benchmark(
    site: Site, name: str, report_liveness: LivenessCallback = lambda: None
) -> None:
    """Fetch this home's damaged copy from the bucket again, once in `_REPAIR_INTERVAL_S`."""
    directory = get_benchmark_directory(site.home, name)
    is_copy = site.storage.is_remote and (directory / _VERSION_FILE).exists()
    if is_copy and _repair_throttles[directory].try_acquire():
        with _lock_benchmark(site, name):
            if index := _read_index(site.storage, name):
                _log.warning("The copy of the benchmark %s is damaged; fetching it again.", name)
                _replace_copy(site, name, index, report_liveness)


def remove_benchmark(site: Site, name: str) -> None:
    """Delete `name` from the bucket and from this home. Other homes then drop their copies."""
    with _lock_benchmark(site, name):
        if site.storage.is_remote:
            site.storage.delete(_build_index_key(name))
            site.storage.delete(f"benchmarks/{name}/")
        _replace_copy(site, name, None, lambda: None)


def _replace_copy(
    site: Site, name: str, index: _Index | None, report_liveness: LivenessCallback
) -> None:
    """Replace this home's copy with the files in `index`, or remove it if `index` is None."""
    directory = get_benchmark_directory(site.home, name)
    with create_temporary_directory(site.home) as temporary_directory:
        new_copy, download = temporary_directory / "new", temporary_directory / "file"
        if index:
            for path, sha256 in index.files.items():
                key = f"benchmarks/{name}/{index.version}/{path}"
                with _translate_corruption_errors(name, path):
                    site.storage.fetch(key, download, sha256, report_liveness)
                LocalStorage(new_copy).put(path, download)
            _write_version_file(site, new_copy, index.version)
        with suppress(FileNotFoundError):
            directory.rename(temporary_directory / "old")
        if index:
            new_copy.rename(directory)


def sync_all_benchmarks(site: Site) -> None:
    """Download new benchmarks, repair damaged copies, and remove those deleted from the bucket."""
    if site.storage.is_remote:
        published_names = site.storage.list_directories("benchmarks/")
        for name in sorted({*published_names, *list_benchmark_names(site.home)}):
            # A damaged benchmark must not prevent the others from synchronizing.
            try:
                sync_benchmark(site, name)
                try:
                    verify_ground_truth(open_benchmark(site.home, name))
                except DamagedBenchmark:
                    repair_benchmark(site, name)
            except NotFound:
                continue
            except StorageUnavailable:
                raise
            except (MotionboardError, OSError) as error:
                _log.warning("The benchmark %s was not fetched: %s", name, error)


def build_sync_task(site: Site) -> PeriodicTask:
    return PeriodicTask(
        "Benchmark synchronization",
        lambda: sync_all_benchmarks(site),
        REFRESH_INTERVAL_S,
        ignored_errors=(StorageUnavailable,),
    )


def list_published(bucket: Storage) -> list[str]:
    """Return the names of the benchmarks that have an index in `bucket`."""
    names = filter(NAME_PATTERN.fullmatch, bucket.list_directories("benchmarks/"))
    return [
        name
        for name in names
        if _build_index_key(name) in dict(bucket.list_files(f"benchmarks/{name}/"))
    ]


def verify_published(bucket: Storage, name: str) -> None:
    """Raise `DamagedBenchmark` if `bucket` lacks a file of `name` or its ground truth changed."""
    if index := _read_index(bucket, name):
        sizes = dict(bucket.list_files(prefix := f"benchmarks/{name}/{index.version}/"))
        for path, sha256 in index.files.items():
            with _translate_corruption_errors(name, path):
                if prefix + path not in sizes:
                    raise FileNotFoundError(path)
                if is_ground_truth(path):
                    deque(bucket.read_blocks(prefix + path, sha256), maxlen=0)


def list_unpublished(site: Site) -> list[str]:
    """Return the benchmarks in this home that are not known to be in the bucket."""
    names = list_benchmark_names(site.home)
    return [
        name
        for name in names
        if not (get_benchmark_directory(site.home, name) / _VERSION_FILE).exists()
    ]


def _build_index_key(name: str) -> str:
    return f"benchmarks/{name}/index.json"


def _read_index(bucket: Storage, name: str) -> _Index | None:
    with _translate_corruption_errors(name, "index.json"), suppress(FileNotFoundError):
        return _Index.model_validate_json(b"".join(bucket.read_blocks(_build_index_key(name))))
    return None


@contextmanager
def _translate_corruption_errors(name: str, path: str) -> Iterator[None]:
    try:
        yield
    except (ChecksumMismatch, FileNotFoundError, ValidationError) as error:
        raise DamagedBenchmark(name, f"{path} is missing or changed in the bucket") from error


def _is_current(site: Site, name: str, index: _Index | None) -> bool:
    directory = get_benchmark_directory(site.home, name)
    try:
        source, version = (directory / _VERSION_FILE).read_text("utf-8").split()
    except FileNotFoundError:
        return index is None or directory.exists()
    return version == index.version if index else source != str(site.storage)


def _write_version_file(site: Site, directory: Path, version: str) -> None:
    write_atomically(
        directory / _VERSION_FILE, lambda stream: stream.write(f"{site.storage} {version}".encode())
    )


@contextmanager
def _lock_benchmark(site: Site, name: str) -> Iterator[None]:
    (site.home / "benchmarks").mkdir(exist_ok=True)
    with (site.home / "benchmarks" / f".{name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
