"""Restores a backup into an empty site at the backup's schema revision, and then migrates it."""

import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from sqlalchemy import Connection, MetaData, Table, func, literal, select, update
from sqlalchemy.exc import OperationalError, StatementError
from sqlalchemy.schema import AddConstraint, DropConstraint

from motionboard.evaluator.benchmark import MANIFEST_FILE
from motionboard.evaluator.errors import DamagedBenchmark
from motionboard.evaluator.formats.npy import format_size
from motionboard.evaluator.protocol import ProgressCallback
from motionboard.migrations import LATEST_REVISION
from motionboard.migrations.steps import apply_migrations, list_revisions, lock_schema
from motionboard.store.errors import Conflict, InsufficientStorage, InvalidInput
from motionboard.store.files import benchmark_sync
from motionboard.store.maintenance import backup_format
from motionboard.store.settings import Settings
from motionboard.store.site import Site
from motionboard.store.storage.base import (
    BLOCK_BYTES,
    MAX_CONCURRENT_FILES,
    SMALL_FILE_BYTES,
    StorageUnavailable,
)
from motionboard.store.storage.local import LocalStorage, find_existing_ancestor
from motionboard.store.storage.temporary_directories import create_temporary_directory
from motionboard.store.tables import Base, DatasetImport, Job, Run, Submission

_STORAGE_PREFIXES = "submissions/", "motion/", "benchmarks/"
_ROW_ERRORS = LookupError, OverflowError, RecursionError, TypeError, ValueError
_EMPTY_SITE_HINT = "Restore into a new home, with an empty database and an empty bucket or prefix."


def restore_backup(
    settings: Settings, path: Path, progress: ProgressCallback = lambda *_: None
) -> backup_format.Manifest:
    """Restore the backup at `path`. The database commits last, so a failure leaves it empty."""
    with backup_format.open_backup(path) as (archive, manifest):
        if manifest.revision not in list_revisions():
            raise backup_format.build_newer_release_error(manifest.release)
        site = Site(settings, initialize=False)
        # The marker lets a killed restore be repeated over the files that it left.
        marker_path = site.home / "restoring"
        label = f"{manifest.made_at} {site.engine.url} {site.storage}"
        if not (marker_path.exists() and marker_path.read_text("utf-8") == label):
            _require_empty_storage(site, archive)
        site.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with lock_schema(site.engine) as connection:
                _clear_schema(connection)
                _load_database(connection, archive, manifest)
                marker_path.write_text(label, "utf-8")
                try:
                    _restore_files(site, archive, progress)
                except BaseException:
                    with suppress(OSError, StorageUnavailable):
                        _remove_files(site)
                        marker_path.unlink()
                    raise
                site.initialize_home()
                connection.commit()
            marker_path.unlink()
        finally:
            site.engine.dispose()
    return manifest


def _require_empty_storage(site: Site, archive: zipfile.ZipFile) -> None:
    for storage in site.storage, LocalStorage(site.home):
        for prefix in _STORAGE_PREFIXES:
            if any(not key.endswith(".lock") for key, _ in storage.list_files(prefix)):
                raise Conflict(f"{storage} already has files in {prefix}. {_EMPTY_SITE_HINT}")
    local_keys = (key for key in backup_format.list_stored_keys(archive) if _is_in_home(site, key))
    size = sum(archive.getinfo(key).file_size for key in local_keys)
    if size > shutil.disk_usage(find_existing_ancestor(site.home)).free:
        raise InsufficientStorage(f"The disk of {site.home} has no room for {format_size(size)}.")


def _is_in_home(site: Site, key: str) -> bool:
    """Return whether `key` is extracted into the home. Benchmarks are published from there."""
    return key.startswith("benchmarks/") or not site.storage.is_remote


def _clear_schema(connection: Connection) -> None:
    """Drop the tables, or raise `Conflict` if one has rows. Any command may have created them."""
    tables = backup_format.reflect_tables(connection)
    for name in sorted(tables.keys() - backup_format.TRANSIENT_TABLES):
        if connection.scalar(select(literal(1)).select_from(tables[name]).limit(1)):
            raise Conflict(f"The database already has rows in {name}. {_EMPTY_SITE_HINT}")
    known_tables = [
        tables[name]
        for name in tables.keys() & {*Base.metadata.tables, *backup_format.TRANSIENT_TABLES}
    ]
    MetaData().drop_all(connection, known_tables)


def _load_database(
    connection: Connection, archive: zipfile.ZipFile, manifest: backup_format.Manifest
) -> None:
    apply_migrations(connection, manifest.revision)
    tables = backup_format.reflect_tables(connection)
    try:
        loaded = [tables[name] for name in manifest.columns]
        with _defer_foreign_keys(connection, loaded):
            for table in loaded:
                connection.execute(table.delete())
                backup_format.load_table(archive, connection, table, manifest.columns[table.name])
                _reset_id_sequence(connection, table)
    except OperationalError:
        raise
    except (StatementError, *_ROW_ERRORS) as error:
        cause = str(getattr(error, "orig", error)).splitlines()[0]
        raise InvalidInput(f"The backup's rows do not fit its tables: {cause}") from None
    apply_migrations(connection, LATEST_REVISION)
    for column in Submission.storage_key, Run.storage_key, Run.model:
        for name in connection.scalars(select(column)).all():
            if not re.fullmatch(r"(\w[\w.-]*)?", name):
                raise InvalidInput(
                    f"This backup names {name!r}, which is outside a site's directories."
                )
    # A backup does not hold the uploaded files of imports.
    connection.execute(update(DatasetImport).values(storage_key=None))
    _requeue_running_jobs(connection)


@contextmanager
def _defer_foreign_keys(connection: Connection, tables: list[Table]) -> Iterator[None]:
    """Check the foreign keys of `tables` only on exit."""
    if connection.dialect.name == "sqlite":
        yield
        if violation := connection.exec_driver_sql("PRAGMA foreign_key_check").first():
            raise ValueError(f"a row of {violation[0]} refers to none in {violation[2]}")
        return
    references = [key for table in tables for key in table.foreign_key_constraints]
    for reference in references:
        connection.execute(DropConstraint(reference))
    yield
    for reference in references:
        connection.execute(AddConstraint(reference))


def _reset_id_sequence(connection: Connection, table: Table) -> None:
    if connection.dialect.name == "postgresql" and (ids := table.autoincrement_column) is not None:
        sequence = func.pg_get_serial_sequence(table.name, ids.name)
        connection.execute(select(func.setval(sequence, func.max(ids))))


def _requeue_running_jobs(connection: Connection) -> None:
    """Requeue the jobs that were running during the backup, without counting an attempt."""
    leased = update(Job).where(Job.lease_token.is_not(None))
    cleared_lease = dict.fromkeys(("lease_token", "heartbeat_at", "fraction_done", "worker"))
    connection.execute(leased.values(attempts=Job.attempts - 1, **cleared_lease))
    for table in Submission, Run, DatasetImport:
        connection.execute(update(table).where(table.status == "running").values(status="queued"))


def _restore_files(site: Site, archive: zipfile.ZipFile, progress: ProgressCallback) -> None:
    # A benchmark cannot be opened until its manifest is there.
    keys = sorted(
        backup_format.list_stored_keys(archive), key=lambda key: key.endswith(MANIFEST_FILE)
    )
    local_keys = [key for key in keys if _is_in_home(site, key)]
    remote_keys = [key for key in keys if not _is_in_home(site, key)]

    def extract_file(key: str, path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with archive.open(key) as source, path.open("wb") as target:
            shutil.copyfileobj(source, target, BLOCK_BYTES)
        return path

    for done_count, key in enumerate(local_keys, 1):
        extract_file(key, site.home / key)
        progress(done_count, len(keys))
    site.storage.ensure_root()
    # One sync is much faster than an fsync of each file.
    os.sync()
    for name in benchmark_sync.list_unpublished(site):
        # An incomplete backup may hold a damaged benchmark, which stays in the home for repair.
        with suppress(DamagedBenchmark):
            benchmark_sync.publish_benchmark(site, name)
    with (
        create_temporary_directory(site.home) as directory,
        ThreadPoolExecutor(MAX_CONCURRENT_FILES) as pool,
    ):
        small_keys = [
            key for key in remote_keys if archive.getinfo(key).file_size <= SMALL_FILE_BYTES
        ]
        batches = [
            small_keys[n : n + MAX_CONCURRENT_FILES]
            for n in range(0, len(small_keys), MAX_CONCURRENT_FILES)
        ]
        done_count = len(local_keys)
        for batch in batches + [[key] for key in set(remote_keys) - set(small_keys)]:
            paths = [extract_file(key, directory / str(n)) for n, key in enumerate(batch)]
            done_count += len(list(pool.map(site.storage.put, batch, paths)))
            progress(done_count, len(keys))


def _remove_files(site: Site) -> None:
    for storage in LocalStorage(site.home), site.storage:
        for prefix in _STORAGE_PREFIXES:
            for name in storage.list_directories(prefix):
                storage.delete(f"{prefix}{name}/")
