"""The audit log."""

from datetime import datetime

from sqlalchemy.orm import Mapped, mapped_column

from motionboard.store.tables.base import Base, get_utc_now


class AuditEvent(Base):
    """An admin's action, stored as text so that it outlives the rows that it names."""

    __tablename__ = "audit_events"

    id: Mapped[int] = mapped_column(primary_key=True)
    admin: Mapped[str | None]
    """None for a command on the server."""
    action: Mapped[str]
    subject: Mapped[str]
    detail: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
