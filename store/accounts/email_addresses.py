"""Confirms and removes e-mail addresses. An address is used only after it is confirmed."""

from datetime import timedelta

from sqlalchemy import select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from motionboard.evaluator.errors import MotionboardError, NotFound
from motionboard.store import mail
from motionboard.store.accounts import rate_limits, tokens
from motionboard.store.accounts.rate_limits import RateLimit
from motionboard.store.accounts.users import lock_account
from motionboard.store.errors import Conflict, InvalidInput
from motionboard.store.site import Site
from motionboard.store.tables import Token, User, get_utc_now
from motionboard.store.urls import is_mailbox

CONFIRMATIONS_PER_ACCOUNT = RateLimit(5, 60, "confirmation mails for your account")
CONFIRMATIONS_PER_ADDRESS = RateLimit(3, 60, "confirmation mails to this address")
CONFIRMATIONS_PER_NETWORK = RateLimit(500, 60, "confirmation mails from your network")

_LINK_LIFETIME = timedelta(hours=24)


def validate_address(site: Site, address: str) -> None:
    mail.require_mail(site)
    if not is_mailbox(address):
        raise InvalidInput(
            "Give one e-mail address, such as name@example.org, in ASCII letters.",
            field_name="email",
        )


def send_confirmation_link(site: Site, user: User, address: str, *, network: str) -> None:
    """Mail a confirmation link to `address`, without revealing whether another account has it."""
    validate_address(site, address)
    rate_limits.consume_attempt(
        site,
        (CONFIRMATIONS_PER_ACCOUNT, str(user.id)),
        (CONFIRMATIONS_PER_ADDRESS, address.lower()),
        (CONFIRMATIONS_PER_NETWORK, network),
    )
    with site.begin_transaction() as session:
        lock_account(session, user)
        tokens.revoke_tokens(session, user, "address")
        code = tokens.issue_token(session, user, "address", _LINK_LIFETIME, address)
    link = site.settings.build_url(f"/confirm?code={code}")
    text = (
        f"To use this address for the account {user.name}, open this link within a day:\n\n"
        f"{link}\n\nIf that is not your account, ignore this."
    )
    try:
        mail.send_mail(site, address, "Confirm your e-mail address", text)
    except MotionboardError:
        with site.begin_transaction() as session:
            tokens.redeem_token(session, code, "address")
        raise


def find_unconfirmed_address(site: Site, user: User) -> str | None:
    pending = Token.user_id == user.id, Token.kind == "address", Token.expires_at > get_utc_now()
    with site.open_read_session() as session:
        return session.scalar(select(Token.name).where(*pending))


def get_confirmation_user(site: Site, code: str) -> User:
    if user := tokens.find_token_user(site, code, "address"):
        return user
    raise _build_expired_link_error()


def confirm_address(site: Site, code: str) -> None:
    user = get_confirmation_user(site, code)
    try:
        with site.begin_transaction() as session:
            lock_account(session, user)
            if (address := tokens.redeem_token(session, code, "address")) is None:
                raise _build_expired_link_error()
            _update_address(session, user, email=address, email_key=address.lower())
    except IntegrityError:
        raise Conflict(
            "Another account has this address. Remove it there first; if you have forgotten that "
            "account, reset its password with the address."
        ) from None


def remove_address(site: Site, user: User) -> None:
    with site.begin_transaction() as session:
        clear_address(session, user)


def clear_address(session: Session, user: User) -> None:
    _update_address(session, user, email=None, email_key=None, wants_mail=False)


def set_wants_mail(site: Site, user: User, wants_mail: bool) -> None:
    statement = update(User).where(User.id == user.id, User.email.is_not(None))
    with site.begin_transaction() as session:
        updated_id = session.scalar(statement.values(wants_mail=wants_mail).returning(User.id))
        if wants_mail and not updated_id:
            raise Conflict("Confirm an e-mail address first.")


def _update_address(session: Session, user: User, **values: object) -> None:
    """Update the address columns, and revoke the links that were sent to the old address."""
    session.execute(update(User).where(User.id == user.id).values(values))
    tokens.revoke_tokens(session, user, "reset", "address")


def _build_expired_link_error() -> NotFound:
    return NotFound("This link has expired or has been used. Your account page can send another.")
