"""Deferred work on a submission. A worker deletes each row when it has done the work."""

from datetime import datetime

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from motionboard.store.tables.base import Base, get_utc_now


class PendingNotification(Base):
    """An unsent email that reports a submission's outcome to its owner."""

    __tablename__ = "notices"

    submission_id: Mapped[int] = mapped_column(ForeignKey("submissions.id"), primary_key=True)
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    due_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    """A worker leases the row by advancing this to the time of the next attempt."""


class PendingErasure(Base):
    """A repeated deletion of a submission's files, after its owner's account was deleted."""

    __tablename__ = "erasures"

    submission_id: Mapped[int] = mapped_column(ForeignKey("submissions.id"), primary_key=True)
    due_at: Mapped[datetime]
