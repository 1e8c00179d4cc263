"""Stored files that no submission refers to."""

from datetime import datetime

from sqlalchemy.orm import Mapped, mapped_column

from motionboard.store.tables.base import Base


class UnreferencedFile(Base):
    """A prefix leased until its submission commits, or a key that is marked for deletion."""

    __tablename__ = "loose_files"

    key: Mapped[str] = mapped_column(primary_key=True)
    lease_expires_at: Mapped[datetime | None] = mapped_column("held_until")
    """The writer keeps renewing this. None marks the key for deletion."""
    database: Mapped[str]
    """The identity of the database that the row was written in. A copy of it deletes nothing."""
