"""Manages the invitation links that allow sign-up when the sign-up mode is `invited`."""

from datetime import timedelta

from pydantic import BaseModel, ConfigDict, Field, field_validator
from sqlalchemy import ColumnElement, select, update
from sqlalchemy.orm import Session

from motionboard.evaluator.errors import NotFound
from motionboard.store import audit
from motionboard.store.accounts.tokens import generate_secret, hash_secret
from motionboard.store.errors import Forbidden
from motionboard.store.site import Site
from motionboard.store.tables import MAX_ID, Invitation, User, get_utc_now


class Terms(BaseModel):
    model_config = ConfigDict(extra="forbid")

    uses: int = Field(default=1, ge=1, le=10_000, description="How many accounts it can make")
    days: int = Field(default=7, ge=1, le=365, description="Until it expires")
    note: str = Field(default="", max_length=100, description="For admins: whom it is for")

    @field_validator("note")
    @classmethod
    def _validate_note(cls, note: str) -> str:
        if not (note := " ".join(note.split())).isprintable():
            raise ValueError("must not contain control characters")
        return note


def create_invitation(site: Site, options: Terms, *, actor: User | None) -> tuple[Invitation, str]:
    """Return a new invitation and its sign-up path. Only the hash of its code is stored."""
    code, expiry = generate_secret(), get_utc_now() + timedelta(days=options.days)
    invitation = Invitation(
        digest=hash_secret(code), note=options.note, uses=options.uses, expires_at=expiry
    )
    detail = f"for {options.uses} until {expiry:%Y-%m-%d %H:%M} UTC. {options.note}".strip()
    with site.begin_transaction() as session:
        session.add(invitation)
        session.flush()
        audit.record_event(session, actor, "make invitation", f"invitation {invitation.id}", detail)
    return invitation, f"/signup?invitation={code}"


def list_invitations(site: Site) -> list[Invitation]:
    """Return the unexpired invitations, newest first."""
    is_unexpired = Invitation.expires_at > get_utc_now()
    query = select(Invitation).where(is_unexpired).order_by(Invitation.id.desc())
    with site.open_read_session() as session:
        return list(session.scalars(query))


def revoke_invitation(site: Site, invitation_id: int, *, actor: User | None) -> None:
    unexpired = Invitation.id == invitation_id, Invitation.expires_at > get_utc_now()
    # A day in the past, so that it has also expired for a process whose clock is behind.
    expire = (
        update(Invitation).where(*unexpired).values(expires_at=get_utc_now() - timedelta(days=1))
    )
    with site.begin_transaction() as session:
        if not (0 < invitation_id <= MAX_ID and session.scalar(expire.returning(Invitation.id))):
            raise NotFound(f"There is no invitation {invitation_id}, or it has expired.")
        audit.record_event(session, actor, "revoke invitation", f"invitation {invitation_id}")


def validate_invitation(site: Site, code: str) -> None:
    with site.open_read_session() as session:
        if not session.scalar(select(Invitation.id).where(_build_usable_condition(code))):
            raise _build_unusable_error()


def consume_invitation(session: Session, code: str) -> None:
    """Count one use of the invitation, in the transaction that creates the account."""
    increment = (
        update(Invitation).where(_build_usable_condition(code)).values(used=Invitation.used + 1)
    )
    if not session.scalar(increment.returning(Invitation.id)):
        raise _build_unusable_error()


def _build_usable_condition(code: str) -> ColumnElement[bool]:
    usable = (Invitation.used < Invitation.uses) & (Invitation.expires_at > get_utc_now())
    return (Invitation.digest == hash_secret(code)) & usable


def _build_unusable_error() -> Forbidden:
    return Forbidden("This invitation has expired, or is used up or revoked. Ask for another.")
