"""All deletions from storage. Each is triggered by a row, never by the absence of one.

A process with an empty or different database therefore deletes nothing. Files get a lease row
before they are stored, and the submission's transaction deletes that row. Either that transaction
commits or the lease is revoked, never both, even if a process dies or stalls.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from sqlalchemy import ColumnElement, Connection, bindparam, delete, insert, select, union, update
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from motionboard.store.periodic import PeriodicTask, Throttle
from motionboard.store.site import Site
from motionboard.store.storage.base import StorageUnavailable
from motionboard.store.tables import Run, Submission, UnreferencedFile, get_utc_now

SUBMISSIONS_PREFIX, MOTION_PREFIX = "submissions/", "motion/"
BACKUP_PREFIX = "backup/"
"""A prefix with no files. While a key under it is leased, all deletions are deferred."""
FILE_LEASE_DURATION = timedelta(seconds=30)

_UNSUCCESSFUL_STATUSES = "failed", "cancelled"
RETAINS_FILES = Submission.status.not_in(_UNSUCCESSFUL_STATUSES) | Submission.server_fault
"""A submission that failed by a server error retains its files, so that it can be rescored."""

_FULL_SCAN_INTERVAL_S = 3600
_STORAGE_ERRORS = SQLAlchemyError, OSError, StorageUnavailable
# Built once, since building a statement takes longer than running it.
_INSERT_LEASE = insert(UnreferencedFile)
_RELEASE_LEASE = delete(UnreferencedFile).where(
    UnreferencedFile.key == bindparam("leased_key"), UnreferencedFile.lease_expires_at.is_not(None)
)
_log = logging.getLogger(__name__)


@contextmanager
def hold_file_lease(site: Site, key: str) -> Iterator[None]:
    """Keep renewing a lease on `key`.

    If it expires unreleased, the files under `key` are deleted.
    """
    with site.engine.begin() as connection:
        lease_end = get_utc_now() + FILE_LEASE_DURATION
        row = {"key": key, "held_until": lease_end, "database": site.database_identity}
        connection.execute(_INSERT_LEASE, row)

    def renew() -> None:
        is_held = UnreferencedFile.key == key, UnreferencedFile.lease_expires_at.is_not(None)
        renewal = update(UnreferencedFile).where(*is_held)
        with suppress(SQLAlchemyError), site.begin_transaction() as session:
            session.execute(renewal.values(lease_expires_at=get_utc_now() + FILE_LEASE_DURATION))

    interval_s = FILE_LEASE_DURATION.total_seconds() / 6
    with PeriodicTask("File lease renewal", renew, interval_s, delay_first=True):
        yield


def release_file_lease(connection: Connection, key: str) -> bool:
    """Delete the lease on `key`, so that its files stay. Return False if it was revoked."""
    return connection.execute(_RELEASE_LEASE, {"leased_key": key}).rowcount == 1


def revoke_file_leases(site: Site, key_prefix: str) -> None:
    """Revoke the leases under `key_prefix`, after any transaction that is releasing one ends."""
    _revoke_leases(site, UnreferencedFile.key.startswith(key_prefix))


def mark_for_deletion(site: Site, session: Session, *keys: str) -> None:
    """Schedule the deletion of `keys`. Call this in the transaction that removes their last use."""
    marked = {"held_until": None, "database": site.database_identity}
    upsert = site.build_insert(UnreferencedFile).on_conflict_do_update(
        index_elements=["key"], set_=marked
    )
    if keys:
        session.connection().execute(upsert, [marked | {"key": key} for key in keys])


def delete_or_defer(site: Site, key: str) -> None:
    """Delete `key` after the commit that removed its last use, or else mark it for deletion."""
    with suppress(*_STORAGE_ERRORS):
        if not is_backing_up(site):
            site.storage.delete(key)
            return
    try:
        with site.begin_transaction() as session:
            mark_for_deletion(site, session, key)
    except SQLAlchemyError as error:
        _log.warning("%s was not deleted: %s", key, error)


def collect_garbage(site: Site) -> None:
    if not site.storage.is_in_use():
        return
    with site.open_read_session() as session:
        is_expired = UnreferencedFile.lease_expires_at < get_utc_now()
        if session.scalar(select(UnreferencedFile.key).where(is_expired).limit(1)):
            _revoke_leases(site, is_expired)
    delete_marked_files(site)


def delete_marked_files(site: Site, key_prefix: str = "") -> None:
    is_marked = (
        UnreferencedFile.lease_expires_at.is_(None),
        UnreferencedFile.key.startswith(key_prefix),
    )
    with site.open_read_session() as session:
        rows = session.scalars(select(UnreferencedFile).where(*is_marked).limit(100)).all()
    if not rows or is_backing_up(site):
        return
    for row in rows:
        if row.database == site.database_identity:
            site.storage.delete(row.key)
    with site.begin_transaction() as session:
        session.execute(
            delete(UnreferencedFile).where(UnreferencedFile.key.in_([row.key for row in rows]))
        )


def _revoke_leases(site: Site, condition: ColumnElement[bool]) -> None:
    with site.begin_transaction() as session:
        session.execute(update(UnreferencedFile).where(condition).values(lease_expires_at=None))


def is_backing_up(site: Site) -> bool:
    """Return whether a backup is running.

    Call this after finding that a file is unused, so that no later backup can need the file.
    """
    is_backup_lease = (
        UnreferencedFile.key.startswith(BACKUP_PREFIX),
        UnreferencedFile.lease_expires_at.is_not(None),
    )
    with site.open_read_session() as session:
        return (
            session.scalar(select(UnreferencedFile.key).where(*is_backup_lease).limit(1))
            is not None
        )


class FinishedJobCleaner:
    """Deletes the files left by a process that died right after it recorded a job's outcome."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._cleaned_keys: set[str] = set()
        self._full_scans = Throttle(_FULL_SCAN_INTERVAL_S)

    def delete_files(self) -> None:
        site = self._site
        if not site.storage.is_in_use():
            return
        if self._full_scans.try_acquire():
            self._cleaned_keys.clear()
        # The files of a reproduction belong to its submission.
        reference_keys = select(Run.storage_key).where(Run.source_hash.is_(None))
        unsuccessful = union(
            select(Submission.storage_key).where(~RETAINS_FILES),
            reference_keys.where(Run.status.in_(_UNSUCCESSFUL_STATUSES)),
        )
        trained = reference_keys.where(Run.status == "done")
        with site.open_read_session() as session:
            unsuccessful_keys = set(session.scalars(unsuccessful)) - self._cleaned_keys
            trained_keys = set(session.scalars(trained)) - self._cleaned_keys
        if not (unsuccessful_keys or trained_keys) or is_backing_up(site):
            return
        for key in unsuccessful_keys & set(site.storage.list_directories(SUBMISSIONS_PREFIX)):
            site.storage.delete(f"{SUBMISSIONS_PREFIX}{key}/")
        for key in trained_keys:
            for file_key, _ in list(site.storage.list_files(f"{SUBMISSIONS_PREFIX}{key}/")):
                if file_key.endswith((".resume", ".part")):
                    site.storage.delete(file_key)
        self._cleaned_keys |= unsuccessful_keys | trained_keys
