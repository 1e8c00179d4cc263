"""Imports of datasets that admins start from the pages or over REST."""

from datetime import datetime
from typing import Any, Literal

from sqlalchemy import JSON, ForeignKey, String
from sqlalchemy.orm import Mapped, mapped_column, relationship

from motionboard.store.tables.accounts import User
from motionboard.store.tables.base import Base, get_utc_now
from motionboard.store.tables.submissions import FileRecord

ImportStatus = Literal["queued", "running", "draft", "done", "failed", "cancelled"]


class DatasetImport(Base):
    """A dataset's files and the options with which they become a benchmark.

    A draft has been previewed and waits for an admin. It and a failed import can be started again.
    """

    __tablename__ = "imports"

    id: Mapped[int] = mapped_column(primary_key=True)
    started_by_id: Mapped[int] = mapped_column(ForeignKey("users.id"))
    request_key: Mapped[str | None] = mapped_column(unique=True)
    """A hash that is the same when the request that created the row is repeated."""
    options: Mapped[dict[str, Any]] = mapped_column(JSON)
    directory: Mapped[str | None]
    """The source, relative to the host's datasets directory, if it is not uploaded `files`."""
    files: Mapped[list[FileRecord]] = mapped_column(JSON)
    storage_key: Mapped[str | None]
    """The prefix of the uploaded files, or None once they are deleted."""
    status: Mapped[ImportStatus] = mapped_column(String, default="queued")
    error: Mapped[str | None]
    notes: Mapped[list[str]] = mapped_column(JSON, default=list)
    preview: Mapped[dict[str, Any] | None] = mapped_column(JSON, deferred=True)
    """The names of the recordings, and the motion of one of them."""
    data_hash: Mapped[str | None]
    """Set just before the benchmark appears. The job can then no longer be cancelled."""
    started_at: Mapped[datetime] = mapped_column(default=get_utc_now)

    started_by: Mapped[User] = relationship(lazy="joined", innerjoin=True)
