"""Lets visitors create an account when the site's sign-up mode allows it."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel
from sqlalchemy import select
from sqlalchemy.orm import Session

from motionboard.store import audit
from motionboard.store.accounts import invitations, rate_limits, users
from motionboard.store.accounts.password_hashing import hash_password, validate_password_length
from motionboard.store.accounts.rate_limits import RateLimit
from motionboard.store.boards.service import increment_revision
from motionboard.store.errors import Forbidden
from motionboard.store.settings import SignupMode
from motionboard.store.site import Site
from motionboard.store.tables import Board, SiteSetting, User

SIGN_UPS_PER_NETWORK = RateLimit(500, 60, "sign-ups from your network")


_SETTING_NAME = "signup"
_STORED_MODE = select(SiteSetting.value).where(SiteSetting.name == _SETTING_NAME)


class SignupSetting(BaseModel):
    mode: SignupMode


def get_signup_mode(site: Site) -> SignupMode:
    """Return the mode that an admin has set, or else `MOTIONBOARD_SIGNUP`."""
    with site.open_read_session() as session:
        mode = session.scalar(_STORED_MODE) or site.settings.signup
    return SignupSetting.model_validate({"mode": mode}).mode


def set_signup_mode(site: Site, mode: SignupMode, *, actor: User) -> None:
    previous_mode = get_signup_mode(site)
    statement = site.build_insert(SiteSetting).values(name=_SETTING_NAME, value=mode)
    board_ids = select(Board.id).order_by(Board.id)
    with site.begin_transaction() as session:
        session.execute(
            statement.on_conflict_do_update(index_elements=["name"], set_={"value": mode})
        )
        # Cached leaderboard pages contain the sign-up link.
        for board_id in session.scalars(board_ids).all():
            increment_revision(session, board_id)
        if mode != previous_mode:
            audit.record_event(
                session, actor, "change", "sign-up mode", f"{previous_mode} → {mode}"
            )


def require_signup_allowed(site: Site, invitation: str) -> SignupMode:
    """Return the sign-up mode, or raise `Forbidden` if it does not admit this visitor."""
    if (mode := get_signup_mode(site)) == "closed":
        raise Forbidden(f"Sign-up is closed. For an account, ask {site.settings.contact_text}.")
    if mode == "invited":
        if not invitation:
            raise Forbidden(
                "Sign-up is by invitation. Open the link that you were sent, or ask "
                f"{site.settings.contact_text}."
            )
        invitations.validate_invitation(site, invitation)
    return mode


def sign_up(site: Site, name: str, password: str, *, invitation: str, network: str) -> User:
    with create_account(site, name, password, invitation, network) as (_, user):
        return user


@contextmanager
def create_account(
    site: Site, name: str, password: str | None, invitation: str, network: str
) -> Iterator[tuple[Session, User]]:
    """Yield the new user inside the transaction that inserts it and consumes `invitation`."""
    mode = require_signup_allowed(site, invitation)
    users.validate_user_name(site, name)
    if password is not None:
        validate_password_length(password)
    rate_limits.consume_attempt(site, (SIGN_UPS_PER_NETWORK, network))
    password_hash = "" if password is None else hash_password(password)
    with site.begin_transaction() as session:
        if mode == "invited":
            invitations.consume_invitation(session, invitation)
        yield session, users.insert_user(session, name, password_hash)
