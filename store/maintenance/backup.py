"""Writes one snapshot of the database, and the files that it refers to, while the site runs."""

import hashlib
import secrets
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

from sqlalchemy import Connection, select

from motionboard.evaluator.benchmark import MANIFEST_FILE, list_benchmark_names, open_benchmark
from motionboard.evaluator.errors import DamagedBenchmark, format_list
from motionboard.evaluator.formats.writing import delete_with_temporaries, write_atomically
from motionboard.evaluator.integrity import verify_all_files
from motionboard.evaluator.protocol import ProgressCallback
from motionboard.store.errors import Conflict
from motionboard.store.files import benchmark_sync, garbage_collection
from motionboard.store.files.garbage_collection import MOTION_PREFIX
from motionboard.store.maintenance.backup_format import (
    Manifest,
    create_member,
    read_manifest,
    reflect_tables,
    write_manifest,
    write_tables,
)
from motionboard.store.maintenance.benchmark_deletion import IS_BEING_DELETED
from motionboard.store.maintenance.file_inventory import Inventory, build_inventory
from motionboard.store.site import Site
from motionboard.store.storage.base import MAX_CONCURRENT_FILES, SMALL_FILE_BYTES, ChecksumMismatch
from motionboard.store.storage.local import LocalStorage, fsync_path
from motionboard.store.tables import AuditEvent, Board, Run, Submission, User

_APPEND_ONLY_TABLES = {table.__tablename__ for table in (AuditEvent, Board, Run, Submission, User)}


class Backup(NamedTuple):
    path: Path
    manifest: Manifest
    problems: list[str]
    """One sentence for each missing or damaged item. Everything else is still saved."""


def write_backup(site: Site, path: Path, progress: ProgressCallback = lambda *_: None) -> Backup:
    """Write a backup to `path`, or to `PATH.incomplete` if the site has lost anything."""
    # The final name depends on whether the backup turns out to be complete.
    delete_with_temporaries(temporary_path := path.with_name(f".{path.name}.new"))
    manifest, problems = write_atomically(
        temporary_path, partial(_write_archive, site, path, progress), mode=0o600
    )
    target = temporary_path.replace(path.with_name(f"{path.name}.incomplete") if problems else path)
    fsync_path(path.parent)
    return Backup(target, manifest, problems)


def _write_archive(
    site: Site, previous_path: Path, progress: ProgressCallback, stream: BinaryIO
) -> tuple[Manifest, list[str]]:
    with zipfile.ZipFile(stream, "w") as archive, _suspend_deletions(site):
        with _open_snapshot(site) as connection:
            manifest, inventory = write_tables(archive, connection), build_inventory(connection)
            omitted_names, deletion_times = _read_deletions(connection)
        problems = _add_benchmarks(site, archive, omitted_names)
        if lost := _add_files(site, archive, inventory, progress):
            problems.append(f"Missing or damaged files ({len(lost):,}): {format_list(lost)}.")
        if not manifest.rows["submissions"] and site.storage.list_directories(MOTION_PREFIX):
            problems.append("The database has no submissions, yet the storage holds their files.")
        problems += _compare_with_previous(
            previous_path, archive, manifest, inventory, deletion_times
        )
        write_manifest(archive, manifest)
    return manifest, problems


def _read_deletions(connection: Connection) -> tuple[set[str], dict[str, datetime | None]]:
    """Return the names of the boards that are being deleted, and each deleted board's time."""
    # A backup does not migrate, and the schema of an earlier release has no deleted boards.
    if "deleted_at" not in reflect_tables(connection)[Board.__tablename__].c:
        return set(), {}
    deleted = select(Board.name, Board.deleted_at).where(Board.deleted_at.is_not(None))
    return (
        set(connection.scalars(select(Board.name).where(IS_BEING_DELETED))),
        dict(connection.execute(deleted.order_by(Board.deleted_at)).all()),
    )


def _add_benchmarks(site: Site, archive: zipfile.ZipFile, omitted_names: set[str]) -> list[str]:
    """Add the benchmarks to `archive`, and return a message for each that is damaged."""
    problems = []
    published = benchmark_sync.list_published(site.storage)
    for name in sorted({*published, *list_benchmark_names(site.home)} - omitted_names):
        try:
            _fetch_benchmark(site, name, is_published=name in published)
        except DamagedBenchmark as error:
            problems.append(str(error))
        for file in benchmark_sync.list_benchmark_files(site.home, name):
            with create_member(archive, key := f"benchmarks/{name}/{file}") as stream:
                stream.writelines(LocalStorage(site.home).read_blocks(key))
    return problems


def _fetch_benchmark(site: Site, name: str, *, is_published: bool) -> None:
    """Bring a verified copy of `name` into the home, or raise `DamagedBenchmark`."""
    if is_published:
        benchmark_sync.sync_benchmark(site, name)
    try:
        verify_all_files(open_benchmark(site.home, name))
    except DamagedBenchmark:
        benchmark_sync.repair_benchmark(site, name)
        verify_all_files(open_benchmark(site.home, name))


def _compare_with_previous(
    path: Path,
    archive: zipfile.ZipFile,
    manifest: Manifest,
    inventory: Inventory,
    deletion_times: dict[str, datetime | None],
) -> list[str]:
    """Return a message if the backup at `path` has data that `archive` should have and lacks."""
    try:
        with zipfile.ZipFile(path) as previous:
            previous_manifest = read_manifest(previous)
            previous_sizes = {info.filename: info.file_size for info in previous.infolist()}
    except FileNotFoundError, KeyError, ValueError, zipfile.BadZipFile:
        return []
    lost = {
        f"{count - manifest.rows.get(table, 0):,} rows of {table}"
        for table, count in previous_manifest.rows.items()
        if table in _APPEND_ONLY_TABLES and count > manifest.rows.get(table, 0)
    }
    sizes = {info.filename: info.file_size for info in archive.infolist()}
    for key, size in previous_sizes.items():
        directory = key.rpartition("/")[0] + "/"
        if key.startswith("benchmarks/") and key.endswith(f"/{MANIFEST_FILE}") and key not in sizes:
            deleted_at = deletion_times.get(key.split("/")[1])
            if not (deleted_at and deleted_at > previous_manifest.made_at):
                lost.add(directory)
        elif directory in inventory.required and sizes.get(key, -1) < size:
            lost.add(key)
    if not lost:
        return []
    return [
        f"{path.name} has data that the site no longer has: {format_list(sorted(lost))}. If that "
        f"is intended, move {path.name} away and run the command again."
    ]


def _add_files(
    site: Site, archive: zipfile.ZipFile, inventory: Inventory, progress: ProgressCallback
) -> list[str]:
    sizes, missing_keys = inventory.scan_storage(site.storage)
    lost = set(missing_keys)
    for done_count, (key, blocks) in enumerate(_prefetch_files(site, sizes), 1):
        try:
            sha256 = _add_file(archive, key, blocks())
            if inventory.digests.get(key, sha256) != sha256:
                lost.add(key)
        except FileNotFoundError, ChecksumMismatch:
            lost |= {key} - inventory.optional
        progress(done_count, len(sizes))
    return sorted(lost)


def _add_file(archive: zipfile.ZipFile, key: str, blocks: Iterator[bytes]) -> str:
    """Add a file and return its SHA-256. A missing file leaves no empty member."""
    digest, first_block = hashlib.sha256(), next(blocks, b"")
    with create_member(archive, key) as stream:
        for block in chain([first_block], blocks):
            digest.update(block)
            stream.write(block)
    return digest.hexdigest()


def _prefetch_files(
    site: Site, sizes: dict[str, int]
) -> Iterator[tuple[str, Callable[[], Iterator[bytes]]]]:
    """Yield each key and a function that returns its blocks. Small files are read concurrently."""

    def read(key: str) -> Iterator[bytes]:
        blocks = site.storage.read_blocks(key)
        return iter(list(blocks)) if sizes[key] <= SMALL_FILE_BYTES else blocks

    keys = sorted(sizes)
    with ThreadPoolExecutor(MAX_CONCURRENT_FILES) as pool:
        for start in range(0, len(keys), MAX_CONCURRENT_FILES):
            batch = keys[start : start + MAX_CONCURRENT_FILES]
            yield from [(key, pool.submit(read, key).result) for key in batch]


@contextmanager
def _suspend_deletions(site: Site) -> Iterator[None]:
    key = f"{garbage_collection.BACKUP_PREFIX}{secrets.token_hex(8)}/"
    with garbage_collection.hold_file_lease(site, key):
        try:
            yield
        finally:
            with site.engine.begin() as connection:
                was_held = garbage_collection.release_file_lease(connection, key)
    if not was_held:
        raise Conflict("The backup stalled, and files may have been deleted. Run it again.")


@contextmanager
def _open_snapshot(site: Site) -> Iterator[Connection]:
    with site.engine.connect() as connection:
        if site.engine.name == "sqlite":
            connection.exec_driver_sql("BEGIN")
        else:
            connection.execution_options(isolation_level="REPEATABLE READ")
        yield connection
