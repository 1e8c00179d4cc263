"""One installation's settings, database, storage and broker."""

from contextlib import AbstractContextManager
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING

from sqlalchemy import text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session, sessionmaker

from motionboard.store.database import DATABASE_MARKER_FILE, open_engine, query_database_identity
from motionboard.store.errors import InvalidInput
from motionboard.store.settings import Settings
from motionboard.store.storage.base import Storage
from motionboard.store.storage.local import LocalStorage

if TYPE_CHECKING:
    from celery import Celery

_STORAGE_MARKER_FILE = "storage-is-elsewhere"


class Site:
    def __init__(self, settings: Settings, *, initialize: bool = True) -> None:
        """Connect lazily. If `initialize` is False, the home directory is not modified."""
        self.settings = settings
        self.home = settings.home
        self.storage = open_storage(settings)
        self.engine = open_engine(settings)
        if initialize:
            self.initialize_home()
        self._write_sessions = sessionmaker(
            self.engine, expire_on_commit=False, execution_options={"synchronize_session": False}
        )
        self._read_sessions = sessionmaker(
            self.engine.execution_options(isolation_level="AUTOCOMMIT")
        )

    def initialize_home(self) -> None:
        """Create the home, with marker files that stop a process which lacks one of the URLs."""
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.settings.database_url:
            (self.home / DATABASE_MARKER_FILE).touch()
        if self.settings.storage_url:
            (self.home / _STORAGE_MARKER_FILE).touch()

    def begin_transaction(self) -> AbstractContextManager[Session]:
        return self._write_sessions.begin()

    def open_read_session(self) -> Session:
        """Return a session with no transaction, which saves two round trips."""
        return self._read_sessions()

    def build_insert(self, table: type) -> postgresql.Insert | sqlite.Insert:
        """Return an INSERT into the mapped class `table`, with this database's ON CONFLICT."""
        return sqlite.insert(table) if self.engine.name == "sqlite" else postgresql.insert(table)

    def check_database(self) -> None:
        with self.open_read_session() as session:
            session.execute(text("SELECT 1"))

    @cached_property
    def database_identity(self) -> str:
        return query_database_identity(self.engine)

    @cached_property
    def celery(self) -> Celery:
        # Imported here, since commands that queue nothing start faster without Celery.
        from motionboard.store.broker.celery_app import create_celery

        return create_celery(self.settings)


def open_storage(settings: Settings, timeout: timedelta = timedelta(seconds=60)) -> Storage:
    """Return the configured backend. `timeout` applies to each request to a bucket."""
    disk, marker = LocalStorage(settings.home), settings.home / _STORAGE_MARKER_FILE
    if settings.storage_url is None:
        if marker.exists():
            raise InvalidInput(
                f"{settings.home} is used with a bucket, but MOTIONBOARD_STORAGE_URL is not set. "
                f"Set it, or delete {marker} to keep files on disk."
            )
        return disk
    if disk.list_directories("submissions/") or disk.list_directories("motion/"):
        raise InvalidInput(
            f"{settings.home} holds the files of a site on disk, which the bucket would hide. "
            "Unset MOTIONBOARD_STORAGE_URL, or move the site with `motionboard backup` and "
            "`motionboard restore` into a new home."
        )
    # Imported here, since a site on disk starts faster without obstore.
    from motionboard.store.storage.s3 import S3Storage

    return S3Storage(settings.storage_url, settings.home, timeout)
