"""Verifies passwords under rate limits, and changes or resets them."""

import logging
from datetime import timedelta

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from motionboard.evaluator.errors import MotionboardError, NotFound
from motionboard.store import audit, mail
from motionboard.store.accounts import email_addresses, rate_limits, tokens, users
from motionboard.store.accounts.password_hashing import hash_password, verify_password
from motionboard.store.accounts.rate_limits import RateLimit
from motionboard.store.errors import InvalidInput, Unauthenticated
from motionboard.store.site import Site
from motionboard.store.tables import Identity, User

FAILURES_PER_CLIENT = RateLimit(10, 15, "wrong passwords for this account from here")
FAILURES_PER_ACCOUNT = RateLimit(30, 15, "wrong passwords for this account")
FAILURES_PER_NETWORK = RateLimit(300, 15, "wrong passwords from your network")
FAILURES_WHILE_LOGGED_IN = RateLimit(10, 15, "wrong passwords")
RESETS_PER_ACCOUNT = RateLimit(3, 60, "requests to reset this password")
RESETS_PER_NETWORK = RateLimit(100, 60, "requests to reset a password from your network")

# Longer than the rate limit's period, so a user who reaches the limit still has a valid link.
_MAILED_LINK_LIFETIME = timedelta(hours=2)
_ADMIN_LINK_LIFETIME = timedelta(hours=24)
# The token name of a reset link that was sent to the account's own address.
_MAILED_LINK_NAME = "mailed"

_log = logging.getLogger(__name__)


def authenticate_user(site: Site, name: str, password: str, *, network: str, browser: str) -> User:
    """Return the user with this `name` and `password`, under the limits on failed attempts.

    A `browser` token of that account has its own counter, so an attacker cannot lock the user out.
    """
    key, browser_user = name.lower(), tokens.find_token_user(site, browser, "browser")
    counters = [
        (FAILURES_PER_CLIENT, f"{network} {key}"),
        (FAILURES_PER_ACCOUNT, key),
        (FAILURES_PER_NETWORK, network),
    ]
    if browser_user and browser_user.name_key == key:
        counters = [(FAILURES_PER_CLIENT, browser)]
    with rate_limits.count_failure(site, *counters):
        return users.verify_credentials(site, name, password)


def verify_current_password(site: Site, user: User, password: str) -> None:
    """Require the password before a sensitive change. An account without a password passes."""
    if user.password_hash:
        with rate_limits.count_failure(site, (FAILURES_WHILE_LOGGED_IN, str(user.id))):
            if not verify_password(user, password):
                raise Unauthenticated("The password is wrong.", field_name="current")


def change_password(site: Site, user: User, current_password: str, password: str) -> None:
    verify_current_password(site, user, current_password)
    password_hash = hash_password(password)
    with site.begin_transaction() as session:
        _replace_password(session, user, password_hash)


def set_password(site: Site, user: User, password: str, *, actor: User | None) -> None:
    password_hash = hash_password(password)
    with site.begin_transaction() as session:
        _replace_password(session, user, password_hash)
        _revoke_alternative_access(session, user, keep_address=False)
        audit.record_event(session, actor, "set password", user.name)


def create_reset_link(site: Site, user: User, *, actor: User | None) -> str:
    """Return the path of a new reset link, and revoke the earlier ones."""
    with site.begin_transaction() as session:
        users.lock_account(session, user)
        tokens.revoke_tokens(session, user, "reset")
        audit.record_event(session, actor, "make reset link", user.name)
        return _create_reset_path(session, user, _ADMIN_LINK_LIFETIME)


def record_reset_request(site: Site, identifier: str, *, network: str) -> None:
    """Rate-limit a reset request. No account is read, so timing does not reveal if one exists."""
    mail.require_mail(site)
    if not (identifier and identifier.isprintable()):
        raise InvalidInput("Give your user name or your e-mail address.")
    rate_limits.consume_attempt(
        site, (RESETS_PER_ACCOUNT, identifier.lower()), (RESETS_PER_NETWORK, network)
    )


def send_reset_link(site: Site, identifier: str) -> None:
    """Mail a reset link for a user name or address. Call this after the response is sent."""
    matches = (User.name_key == identifier.lower()) | (User.email_key == identifier.lower())
    try:
        with site.begin_transaction() as session:
            if not (user := session.scalar(select(User).where(matches))):
                return
            users.lock_account(session, user)
            # The address may have changed before the lock was taken.
            session.refresh(user)
            if not user.email or user.suspended:
                return
            path = _create_reset_path(session, user, _MAILED_LINK_LIFETIME, _MAILED_LINK_NAME)
            link = site.settings.build_url(path)
        text = (
            f"To choose a new password for {user.name}, open this link within two hours:\n\n"
            f"{link}\n\nIf you did not ask for this, ignore it. Your password stays as it is."
        )
        mail.send_mail(site, user.email, "Reset your password", text)
    except MotionboardError as error:
        _log.warning("A reset link was not sent: %s", error)


def get_reset_user(site: Site, code: str) -> User:
    if user := tokens.find_token_user(site, code, "reset"):
        return user
    raise _build_expired_link_error()


def reset_password(site: Site, code: str, password: str) -> User:
    user, password_hash = get_reset_user(site, code), hash_password(password)
    with site.begin_transaction() as session:
        users.lock_account(session, user)
        if (link_name := tokens.redeem_token(session, code, "reset")) is None:
            raise _build_expired_link_error()
        _replace_password(session, user, password_hash)
        _revoke_alternative_access(session, user, keep_address=link_name == _MAILED_LINK_NAME)
    return user


def _replace_password(session: Session, user: User, password_hash: str) -> None:
    """Store `password_hash`, and revoke every session, link and API token of the account."""
    users.lock_account(session, user)
    session.execute(update(User).where(User.id == user.id).values(password_hash=password_hash))
    tokens.revoke_tokens(session, user, "api", "login", "browser", "reset", "address")
    user.password_hash = password_hash


def _revoke_alternative_access(session: Session, user: User, *, keep_address: bool) -> None:
    """Remove the single sign-on link and e-mail address, which an intruder may have added.

    `keep_address` is for a reset whose link was received at that address.
    """
    session.execute(delete(Identity).where(Identity.user_id == user.id))
    if not keep_address:
        email_addresses.clear_address(session, user)


def _create_reset_path(session: Session, user: User, lifetime: timedelta, name: str = "") -> str:
    return f"/reset?code={tokens.issue_token(session, user, 'reset', lifetime, name)}"


def _build_expired_link_error() -> NotFound:
    return NotFound("This link has expired or has been used. Ask for another.")
