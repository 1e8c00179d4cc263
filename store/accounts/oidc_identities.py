"""Links accounts to OpenID Connect identities, which are matched by issuer and subject only."""

from datetime import timedelta

from sqlalchemy import delete, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from motionboard.evaluator.errors import NotFound
from motionboard.store.accounts import passwords, signup
from motionboard.store.accounts.tokens import generate_secret, hash_secret, lock_user
from motionboard.store.errors import Conflict, Unauthenticated
from motionboard.store.site import Site
from motionboard.store.tables import Identity, PendingIdentity, User, get_utc_now

PENDING_IDENTITY_LIFETIME = timedelta(minutes=30)


def find_identity_user(site: Site, issuer: str, subject: str) -> User | None:
    query = (
        select(User).join(Identity).where(Identity.issuer == issuer, Identity.subject == subject)
    )
    with site.open_read_session() as session:
        return session.scalar(query)


def is_linked(site: Site, user: User) -> bool:
    conditions = Identity.user_id == user.id, Identity.issuer == site.settings.oidc_issuer
    with site.open_read_session() as session:
        return session.scalar(select(Identity.user_id).where(*conditions)) is not None


def create_pending_identity(site: Site, issuer: str, subject: str, name: str) -> str:
    """Return a secret with which the browser can create or link an account for the identity."""
    secret, expiry = generate_secret(), get_utc_now() + PENDING_IDENTITY_LIFETIME
    same_identity = (PendingIdentity.issuer == issuer) & (PendingIdentity.subject == subject)
    with site.begin_transaction() as session:
        is_expired = PendingIdentity.expires_at < get_utc_now()
        session.execute(delete(PendingIdentity).where(same_identity | is_expired))
        session.add(
            PendingIdentity(
                digest=hash_secret(secret),
                issuer=issuer,
                subject=subject,
                name=name,
                expires_at=expiry,
            )
        )
    return secret


def get_pending_identity(site: Site, secret: str) -> PendingIdentity:
    with site.open_read_session() as session:
        pending = session.get(PendingIdentity, hash_secret(secret))
    if pending is None or pending.expires_at < get_utc_now():
        raise _build_expired_login_error()
    return pending


def sign_up_with_identity(
    site: Site, pending: PendingIdentity, name: str, *, invitation: str, network: str
) -> User:
    with signup.create_account(site, name, None, invitation, network) as (session, user):
        _attach_identity(session, pending, user)
        return user


def link_identity(site: Site, pending: PendingIdentity, user: User, password: str) -> None:
    passwords.verify_current_password(site, user, password)
    with site.begin_transaction() as session:
        # A request that was authenticated before a password reset must not add a link after it.
        if lock_user(session, user.id)[1] != user.password_hash:
            raise Unauthenticated("The password has just been changed.")
        _attach_identity(session, pending, user)


def unlink_identity(site: Site, user: User, password: str) -> None:
    if not user.password_hash:
        raise Conflict("Set a password first, or you could not log in again.")
    passwords.verify_current_password(site, user, password)
    with site.begin_transaction() as session:
        session.execute(delete(Identity).where(Identity.user_id == user.id))


def _attach_identity(session: Session, pending: PendingIdentity, user: User) -> None:
    statement = delete(PendingIdentity).where(PendingIdentity.digest == pending.digest)
    if session.scalar(statement.returning(PendingIdentity.digest)) is None:
        raise _build_expired_login_error()
    session.add(Identity(issuer=pending.issuer, subject=pending.subject, user_id=user.id))
    try:
        session.flush()
    except IntegrityError:
        raise Conflict("This account, or this identity, is linked to another already.") from None


def _build_expired_login_error() -> NotFound:
    return NotFound("This log-in has expired. Start it again from the log-in page.")
