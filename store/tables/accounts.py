"""Accounts and their credentials."""

from datetime import datetime
from typing import Literal

from sqlalchemy import ForeignKey, String, UniqueConstraint, false
from sqlalchemy.orm import Mapped, mapped_column

from motionboard.store.tables.base import Base, get_utc_now

TokenKind = Literal["api", "login", "browser", "reset", "address"]


class User(Base):
    __tablename__ = "users"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    name_key: Mapped[str] = mapped_column(unique=True)
    password_hash: Mapped[str]
    """Empty for an account that has no password."""
    is_admin: Mapped[bool]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    email: Mapped[str | None]
    """The confirmed address. An unconfirmed one is stored as the name of an `address` token."""
    email_key: Mapped[str | None] = mapped_column(unique=True)
    wants_mail: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Whether to email submissions' outcomes. It is True only with a confirmed address."""
    suspended: Mapped[bool] = mapped_column(default=False, server_default=false())
    can_submit_code: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Whether an admin has allowed it to submit code. Admins do not need this permission."""
    deleted_at: Mapped[datetime | None]
    """A deleted account's row is anonymized and retained, since other rows refer to it."""
    former_name_digest: Mapped[str | None] = mapped_column(index=True)
    """SHA-256 of the `name_key` that a deleted account had."""
    successor_id: Mapped[int | None] = mapped_column(index=True)
    """The latest account to take a deleted account's name. It inherits the used quota."""


class Token(Base):
    __tablename__ = "tokens"

    id: Mapped[int] = mapped_column(primary_key=True)
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"), index=True)
    kind: Mapped[TokenKind] = mapped_column(String)
    name: Mapped[str]
    digest: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    expires_at: Mapped[datetime | None]
    parent_id: Mapped[int | None]
    """The API token that authenticated this token's creation. Revoking it revokes this one."""


class Invitation(Base):
    __tablename__ = "invitations"

    id: Mapped[int] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(unique=True)
    note: Mapped[str]
    uses: Mapped[int]
    used: Mapped[int] = mapped_column(default=0)
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    expires_at: Mapped[datetime]
    """Revoking the invitation sets this to the current time."""


class Identity(Base):
    """An account's identity at an OpenID provider."""

    __tablename__ = "identities"
    __table_args__ = (UniqueConstraint("user_id", "issuer"),)

    issuer: Mapped[str] = mapped_column(primary_key=True)
    subject: Mapped[str] = mapped_column(primary_key=True)
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"))


class PendingIdentity(Base):
    """An identity that a provider has authenticated, and that is not yet linked to an account."""

    __tablename__ = "arrivals"

    digest: Mapped[str] = mapped_column(primary_key=True)
    issuer: Mapped[str]
    subject: Mapped[str]
    name: Mapped[str]
    """The user name that the provider reports."""
    expires_at: Mapped[datetime]


class RateLimitCounter(Base):
    """The number of attempts at an action in the current period."""

    __tablename__ = "throttles"

    digest: Mapped[str] = mapped_column(primary_key=True)
    count: Mapped[int]
    ends_at: Mapped[datetime] = mapped_column(index=True)


class FormReceipt(Base):
    """A form that has been posted. A second post with the same digest is not run."""

    __tablename__ = "form_receipts"

    digest: Mapped[str] = mapped_column(primary_key=True)
    response: Mapped[str] = mapped_column(default="")
    """The encrypted response. It is empty while the request is running."""
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now, index=True)
