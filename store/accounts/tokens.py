"""Manages API tokens, log-in sessions and one-time links. Only their hashes are stored."""

import hashlib
import secrets
from datetime import timedelta

from sqlalchemy import bindparam, delete, or_, select, update
from sqlalchemy.orm import Session

from motionboard.evaluator.errors import NotFound
from motionboard.store.errors import Conflict, Forbidden, InvalidInput, Unauthenticated
from motionboard.store.site import Site
from motionboard.store.tables import Token, TokenKind, User, get_utc_now

LOGIN_LIFETIME = timedelta(days=30)
BROWSER_LIFETIME = timedelta(days=365)
MAX_API_TOKENS = 100
FIRST_TOKEN_NAME = "First token"

_INVALID_TOKEN_MESSAGE = (
    "This API token is unknown or revoked, or its account is suspended. A password change revokes "
    "all tokens. Create one on your account page."
)

# Built once: every request with a token runs it.
_TOKEN_USER = (
    select(User)
    .join(Token)
    .where(Token.digest == bindparam("digest"), Token.kind == bindparam("kind"), ~User.suspended)
    .where(or_(Token.expires_at.is_(None), Token.expires_at > bindparam("now")))
)
_LOCK_USER = (
    update(User)
    .where(User.id == bindparam("user"), User.deleted_at.is_(None))
    .values(is_admin=User.is_admin)
    .returning(User.suspended, User.password_hash)
)


def create_api_token(site: Site, user: User, name: str, *, bearer: str | None = None) -> str:
    """Return the secret of a new API token.

    `bearer` is the API token that authenticated the request, if any. It becomes the parent of the
    new token, so that a leaked token leaves nothing behind when it is revoked.
    """
    name = name.strip()
    if not (0 < len(name) <= 60 and name.isprintable()):
        raise InvalidInput("A token's name is 1 to 60 printable characters.")
    with site.begin_transaction() as session:
        existing, parent = _lock_api_tokens(session, user, bearer)
        if len(existing) >= MAX_API_TOKENS:
            raise Conflict(f"An account can have {MAX_API_TOKENS} tokens. Revoke one first.")
        return issue_token(
            session, user, "api", None, name, parent_id=parent.id if parent else None
        )


def create_login_token(site: Site, user: User) -> str:
    with site.begin_transaction() as session:
        return issue_token(session, user, "login", LOGIN_LIFETIME)


def revoke_login_token(site: Site, secret: str) -> None:
    with site.begin_transaction() as session:
        redeem_token(session, secret, "login")


def rotate_browser_token(site: Site, user: User, previous_secret: str) -> str:
    """Return a new secret that marks a browser as known to `user`. It does not authenticate."""
    with site.begin_transaction() as session:
        secret = issue_token(session, user, "browser", BROWSER_LIFETIME)
        redeem_token(session, previous_secret, "browser")
    return secret


def find_token_user(site: Site, secret: str, kind: TokenKind) -> User | None:
    with site.open_read_session() as session:
        return session.scalar(
            _TOKEN_USER, {"digest": hash_secret(secret), "kind": kind, "now": get_utc_now()}
        )


def authenticate_api_token(site: Site, secret: str) -> User:
    if user := find_token_user(site, secret, "api"):
        return user
    raise Unauthenticated(_INVALID_TOKEN_MESSAGE)


def list_api_tokens(site: Site, user: User) -> list[Token]:
    with site.open_read_session() as session:
        return _load_api_tokens(session, user)


def revoke_api_token(site: Site, user: User, token_id: int, *, bearer: str | None = None) -> None:
    """Revoke the token `token_id` and its descendants.

    A descendant that is the request's `bearer` stays, so that a program can rotate its token.
    """
    with site.begin_transaction() as session:
        existing, caller = _lock_api_tokens(session, user, bearer)
        target = next((token for token in existing if token.id == token_id), None)
        if target is None:
            raise NotFound("You have no such token.")
        revoked_ids = {token_id}
        # A parent has a lower id than its children, so one pass finds every descendant.
        for token in existing:
            if token.parent_id in revoked_ids and token is caller:
                token.parent_id = target.parent_id
            elif token.parent_id in revoked_ids:
                revoked_ids.add(token.id)
        session.execute(delete(Token).where(Token.id.in_(revoked_ids)))


def _load_api_tokens(session: Session, user: User) -> list[Token]:
    query = select(Token).where(Token.user_id == user.id, Token.kind == "api").order_by(Token.id)
    return list(session.scalars(query))


def _lock_api_tokens(
    session: Session, user: User, bearer: str | None
) -> tuple[list[Token], Token | None]:
    """Lock the account, and return its API tokens and the one whose secret is `bearer`."""
    lock_user(session, user.id)
    existing = _load_api_tokens(session, user)
    caller = next(
        (token for token in existing if bearer and token.digest == hash_secret(bearer)), None
    )
    if bearer and caller is None:
        raise Unauthenticated(_INVALID_TOKEN_MESSAGE)
    return existing, caller


def issue_token(
    session: Session,
    user: User,
    kind: TokenKind,
    lifetime: timedelta | None,
    name: str = "",
    *,
    parent_id: int | None = None,
) -> str:
    suspended, password_hash = lock_user(session, user.id)
    if suspended:
        raise Forbidden(f"The account {user.name} is suspended. An admin can restore it.")
    # A request that was authenticated before a password change must not outlive that change.
    if kind in ("login", "api", "address") and password_hash != user.password_hash:
        raise Unauthenticated("The password has just been changed.")
    session.execute(delete(Token).where(Token.user_id == user.id, Token.expires_at < get_utc_now()))
    secret, expiry = f"mb_{generate_secret()}", get_utc_now() + lifetime if lifetime else None
    token = Token(
        user_id=user.id, kind=kind, name=name, digest=hash_secret(secret), expires_at=expiry
    )
    token.parent_id = parent_id
    session.add(token)
    return secret


def redeem_token(session: Session, secret: str, kind: TokenKind) -> str | None:
    """Delete the token and return its name. Return None if it was already deleted."""
    statement = delete(Token).where(Token.digest == hash_secret(secret), Token.kind == kind)
    return session.scalar(statement.returning(Token.name))


def revoke_tokens(session: Session, user: User, *kinds: TokenKind) -> None:
    session.execute(delete(Token).where(Token.user_id == user.id, Token.kind.in_(kinds)))


def lock_user(session: Session, user_id: int) -> tuple[bool, str]:
    """Lock the user's row, before its tokens. Return its `suspended` flag and password hash."""
    if (row := session.connection().execute(_LOCK_USER, {"user": user_id}).first()) is None:
        raise Conflict("This account has been deleted.")
    return row.suspended, row.password_hash


def generate_secret() -> str:
    return secrets.token_hex(24)


def hash_secret(secret: str) -> str:
    # The secret is 192 random bits, so a fast hash is enough.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
