"""The checks of `motionboard doctor`. They change nothing, and all run even if one fails."""

import os
import secrets
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Literal, NamedTuple

from redis import Redis
from sqlalchemy import Engine, func, select
from sqlalchemy.orm import Session

from motionboard.cli.redaction import redact_secrets
from motionboard.evaluator.benchmark import list_benchmark_names, open_benchmark
from motionboard.evaluator.errors import MotionboardError, format_list
from motionboard.evaluator.integrity import verify_all_files
from motionboard.migrations import LATEST_REVISION, get_schema_revision
from motionboard.migrations.steps import list_revisions
from motionboard.models.device_faults import DeviceFault
from motionboard.store.database import open_engine
from motionboard.store.files import benchmark_sync
from motionboard.store.files.garbage_collection import SUBMISSIONS_PREFIX
from motionboard.store.jobs.health import describe_device_error, list_workers
from motionboard.store.maintenance.backup_format import reflect_tables
from motionboard.store.maintenance.file_inventory import build_inventory
from motionboard.store.settings import Settings, load_settings
from motionboard.store.site import open_storage
from motionboard.store.storage.base import Storage, StorageUnavailable
from motionboard.store.storage.local import find_existing_ancestor
from motionboard.store.tables import (
    INFER_QUEUE,
    SCORE_QUEUE,
    TRAIN_QUEUE,
    Base,
    Board,
    Job,
    get_utc_now,
)
from motionboard.worker.processes.gpus import list_gpu_devices
from motionboard.worker.processes.spawn import require_models_extra
from motionboard.worker.sandbox.probe import find_confinement_error, probe_gpu, probe_onnx_runtime

_STORAGE_TIMEOUT = timedelta(seconds=5)
_MAX_CLOCK_SKEW = timedelta(seconds=3)
_MIN_FREE_BYTES, _LOW_DISK_BYTES = 100e6, 2e9


Verdict = Literal["ok", "note", "FAIL"]


class Finding(NamedTuple):
    verdict: Verdict
    text: str


_UNCHECKED = Finding("note", "Not checked, because of the result above.")


def run_checks(device: str, *, needs_gpu: bool) -> Iterator[tuple[str, Finding]]:
    """Yield each subject with its finding. With `device` auto, every visible GPU is checked."""
    try:
        checker = _SiteChecker(load_settings())
    except MotionboardError as error:
        yield "settings", Finding("FAIL", str(error))
        yield "sandbox", _run_check(partial(_check_sandbox, None), "")
    else:
        yield from checker.run_checks()
    if device == "cpu" and not needs_gpu:
        return
    is_explicit = device.startswith("cuda")
    gpu_devices = [device] if is_explicit else list_gpu_devices() or ["cuda"]
    for gpu_device in gpu_devices:
        check = partial(_check_gpu, gpu_device, needs_gpu or is_explicit)
        subject = f"gpu {gpu_device}" if len(gpu_devices) > 1 else "gpu"
        yield subject, _run_check(check, "Check the NVIDIA driver.")


class _SiteChecker:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._home = settings, settings.home
        # Each of these is set once its own check passes.
        self._engine: Engine | None = None
        self._storage: Storage | None = None

    def run_checks(self) -> Iterator[tuple[str, Finding]]:
        storage_fix = (
            "Check MOTIONBOARD_STORAGE_URL, the AWS_ variables, and that the bucket exists."
            if self._settings.storage_url
            else f"Check that this user may write to {self._home}, and that its disk has space."
        )
        checks: dict[str, tuple[Callable[[], Finding], str]] = {
            "database": (
                self._check_database,
                "Check MOTIONBOARD_DATABASE_URL, and that it is running.",
            ),
            "clock": (self._check_clock, "Check the database."),
            "broker": (
                self._check_broker,
                "Check MOTIONBOARD_BROKER_URL, and that Redis is running.",
            ),
            "storage": (self._check_storage, storage_fix),
            "disk": (self._check_disk, "Check MOTIONBOARD_HOME."),
            "files": (self._check_files, storage_fix),
            "benchmarks": (
                self._check_benchmarks,
                "Delete its directory, and import the same data again.",
            ),
        }
        for queue in SCORE_QUEUE, INFER_QUEUE, TRAIN_QUEUE:
            checks[f"{queue} queue"] = partial(self._check_workers, queue), "Check the database."
        checks["sandbox"] = (
            partial(_check_sandbox, self._home),
            "Install `motionboard[models]` again.",
        )
        for subject, (check, fix) in checks.items():
            yield subject, _run_check(check, fix)
        if self._engine:
            self._engine.dispose()

    def _check_database(self) -> Finding:
        engine = open_engine(self._settings)
        url = engine.url
        if engine.name == "sqlite" and not Path(url.database or "").exists():
            return self._report_uninitialized(f"There is no {url.database}")
        location = redact_secrets("/".join(filter(None, (url.host, url.database))))
        with engine.connect() as connection:
            revision = get_schema_revision(connection)
            tables = reflect_tables(connection)
        if revision is None:
            return self._report_uninitialized(f"{location} is empty")
        if revision not in list_revisions():
            return Finding("FAIL", "It was written by a newer Motionboard. Upgrade this one.")
        if revision != LATEST_REVISION:
            return Finding("FAIL", "Its schema is outdated. Restart the site, which migrates it.")
        actual_columns = {str(column) for table in tables.values() for column in table.c}
        expected_columns = {
            str(column) for table in Base.metadata.tables.values() for column in table.c
        }
        if missing_columns := sorted(expected_columns - actual_columns):
            return Finding(
                "FAIL", f"Its schema lacks {format_list(missing_columns)}. Restore a backup."
            )
        self._engine = engine
        return Finding("ok", f"{engine.name} at {location}, with the current schema")

    def _report_uninitialized(self, state: str) -> Finding:
        with suppress(MotionboardError):
            if open_storage(self._settings, _STORAGE_TIMEOUT).list_directories(SUBMISSIONS_PREFIX):
                fix = "Check MOTIONBOARD_DATABASE_URL, or restore a backup."
                return Finding("FAIL", f"{state}, yet the storage holds submissions. {fix}")
        return Finding("note", f"{state}. If this is a new site, `motionboard serve` sets it up.")

    def _check_clock(self) -> Finding:
        """Compare the clocks, since each process computes heartbeats and deadlines locally."""
        if not self._engine:
            return _UNCHECKED
        if self._engine.name == "sqlite":
            return Finding("ok", "the embedded database is on this machine")
        with self._engine.connect() as connection:
            before = get_utc_now()
            database_time = connection.execute(select(func.now())).scalar_one()
        if (skew := max(before - database_time, database_time - get_utc_now())) < _MAX_CLOCK_SKEW:
            return Finding("ok", "synchronized with the database's clock")
        return Finding(
            "FAIL",
            f"It is {skew.total_seconds():,.0f} s from the database's clock, so the leases of "
            "running jobs may expire. Synchronize every machine's clock with NTP.",
        )

    def _check_broker(self) -> Finding:
        if url := self._settings.broker_url:
            with Redis.from_url(url, socket_connect_timeout=3, socket_timeout=3) as redis:
                redis.ping()
            return Finding("ok", "Redis responds")
        if not (file := self._home / "broker.db").exists():
            return Finding("ok", "embedded, and not yet used")
        try:
            with closing(sqlite3.connect(file)) as broker:
                broker.execute("SELECT count(*) FROM sqlite_master")
        except sqlite3.Error as error:
            return Finding("FAIL", f"{error}. Stop the site and delete {file}; no job is lost.")
        return Finding("ok", "embedded")

    def _check_storage(self) -> Finding:
        storage = open_storage(self._settings, _STORAGE_TIMEOUT)
        root = storage.get_local_path("")
        if root and not root.exists():
            is_new = os.access(find_existing_ancestor(self._home), os.W_OK) and not self._engine
            text = f"There is no directory {self._home}. Check MOTIONBOARD_HOME."
            return Finding("note" if is_new else "FAIL", text)
        content = secrets.token_bytes(64)
        prefix = SUBMISSIONS_PREFIX if storage.is_in_use() else ""
        key_prefix = f"{prefix}doctor-{secrets.token_hex(8)}/"
        with TemporaryDirectory(dir=root) as directory:
            (temporary_path := Path(directory, "probe")).write_bytes(content)
            storage.put(f"{key_prefix}probe", temporary_path)
        try:
            stored_content = b"".join(storage.read_blocks(f"{key_prefix}probe"))
        finally:
            storage.delete(key_prefix)
        if stored_content != content or any(storage.list_files(key_prefix)):
            raise OSError("A test file was corrupted, or could not be deleted")
        self._storage = storage
        return Finding("ok", f"wrote, read and deleted a file in {storage}")

    def _check_disk(self) -> Finding:
        existing = find_existing_ancestor(self._home)
        free_bytes = shutil.disk_usage(existing).free
        text = f"{free_bytes / 1e9:,.1f} GB free in {existing}"
        if free_bytes >= _LOW_DISK_BYTES:
            return Finding("ok", text)
        fix = "Free some space, or set MOTIONBOARD_LARGE_FILE_DAYS."
        return Finding("FAIL" if free_bytes < _MIN_FREE_BYTES else "note", f"Only {text}. {fix}")

    def _check_files(self) -> Finding:
        if not (self._engine and self._storage):
            return _UNCHECKED
        with self._engine.connect() as connection:
            existing_files, missing_keys = build_inventory(connection).scan_storage(self._storage)
            # The site may have deleted some meanwhile.
            required_keys = build_inventory(connection).required if missing_keys else {}
        if missing_keys := [key for key in missing_keys if key in required_keys]:
            return Finding(
                "FAIL",
                f"{len(missing_keys):,} missing or of the wrong size: "
                f"{format_list(missing_keys, 3)}. Check that "
                f"{self._storage} is this database's storage, or restore them from a backup.",
            )
        return Finding("ok", f"all {len(existing_files):,} files in the database exist")

    def _check_benchmarks(self) -> Finding:
        names = list_benchmark_names(self._home)
        errors = _collect_errors(names, lambda n: verify_all_files(open_benchmark(self._home, n)))
        if self._settings.storage_url:
            if not self._storage:
                return Finding("FAIL", " ".join(errors)) if errors else _UNCHECKED
            published = benchmark_sync.list_published(self._storage)
            if unpublished := sorted({*names} - {*published}):
                errors.append(f"Not in the bucket: {format_list(unpublished)}. Import it again.")
            errors += _collect_errors(
                published, partial(benchmark_sync.verify_published, self._storage)
            )
            names = published
        if errors:
            return Finding("FAIL", " ".join(errors))
        if not names:
            return Finding("note", "There is none yet. Add one with `motionboard import`.")
        if missing_names := sorted(self._list_board_names() - {*names}):
            fix = "Its entries are hidden until the same data is imported again."
            return Finding(
                "note", f"{format_list(names)}; but {format_list(missing_names)} is missing. {fix}"
            )
        return Finding("ok", format_list(names, 20))

    def _list_board_names(self) -> set[str]:
        if not self._engine:
            return set()
        with self._engine.connect() as connection:
            return set(connection.scalars(select(Board.name)))

    def _check_workers(self, queue: str) -> Finding:
        if not self._engine:
            return _UNCHECKED
        with Session(self._engine) as session:
            workers = list_workers(session)
            has_jobs = session.scalar(select(Job.id).where(Job.queue == queue).limit(1))
        if names := [worker.name for worker in workers if worker.serves_queue(queue)]:
            return Finding("ok", f"served by {format_list(names)}")
        if device_error := describe_device_error(workers, queue):
            return Finding("FAIL", device_error)
        return Finding(
            "FAIL" if has_jobs else "note",
            f"No worker is running{', and jobs are waiting' if has_jobs else ''}. Start one with "
            f"`motionboard worker --queue {queue}`.",
        )


def _collect_errors(names: list[str], verify: Callable[[str], None]) -> list[str]:
    """Return the message of each benchmark in `names` for which `verify` raises an error."""
    errors = []
    for name in names:
        try:
            verify(name)
        except StorageUnavailable:
            raise
        except MotionboardError as error:
            errors.append(str(error))
    return errors


def _check_sandbox(home: Path | None) -> Finding:
    try:
        require_models_extra()
    except MotionboardError:
        return Finding(
            "note", "No checkpoint can run here. Install `motionboard[models]`, on Python 3.14."
        )
    with NamedTemporaryFile(dir=home if home and os.access(home, os.W_OK) else None) as secret:
        reason = find_confinement_error(Path(secret.name))
    if reason:
        return Finding(
            "FAIL",
            f"Only admins' checkpoints can run: {reason}. It needs Linux 5.13 with Landlock, "
            "libseccomp, and a home outside the library directories.",
        )
    return Finding("ok", "a confined child could open neither a socket nor a file of the site")


def _check_gpu(device: str, is_required: bool) -> Finding:
    cpu_workloads = "models"
    try:
        gpu_name = probe_gpu(device).name
        cpu_workloads = "ONNX graphs"
        probe_onnx_runtime(device)
    except DeviceFault as error:
        return Finding(
            "FAIL" if is_required else "note",
            f"{error} Workers run {cpu_workloads} on the CPU, or take no job if they have "
            "--device cuda.",
        )
    return Finding("ok", f"torch and ONNX Runtime computed on {gpu_name} in the sandbox")


def _run_check(check: Callable[[], Finding], fix: str) -> Finding:
    try:
        return check()
    except StorageUnavailable as error:
        return Finding("FAIL", f"The bucket failed: {error.cause}. {fix}")
    except MotionboardError as error:
        return Finding("FAIL", str(error))
    except Exception as error:
        cause = str(getattr(error, "orig", error)).strip().partition("\n")[0].rstrip(".")
        return Finding("FAIL", f"{redact_secrets(cause) or type(error).__name__}. {fix}")
