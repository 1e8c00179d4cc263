"""Manages user accounts: names, roles and suspension."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import ColumnElement, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from motionboard.evaluator.errors import NotFound
from motionboard.store import audit
from motionboard.store.accounts import tokens
from motionboard.store.accounts.password_hashing import hash_password, verify_password
from motionboard.store.errors import Conflict, Forbidden, InvalidInput, Unauthenticated
from motionboard.store.jobs import queue as job_queue
from motionboard.store.site import Site
from motionboard.store.tables import PENDING, Submission, User

_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}")
_RESERVED_NAME_PATTERN = re.compile(r"(anonymous|motionboard|deleted(account|user)?)[0-9]*")
_ACTIVE_ADMIN = User.is_admin & ~User.suspended


def add_user(
    site: Site, name: str, password: str | None, *, admin: bool = False, actor: User | None = None
) -> User:
    """Create a user on behalf of an admin, regardless of the sign-up mode.

    If `password` is None, the user needs a reset link to choose one.
    """
    validate_user_name(site, name)
    password_hash = "" if password is None else hash_password(password)
    with site.begin_transaction() as session:
        audit.record_event(session, actor, "add user", name, "as an admin" if admin else "")
        return insert_user(session, name, password_hash, admin=admin)


def validate_user_name(site: Site, name: str) -> None:
    if not _NAME_PATTERN.fullmatch(name):
        raise InvalidInput(
            "A user name is 1 to 40 letters (a-z), digits, dots, dashes or underscores, "
            "and starts with a letter or digit.",
            field_name="username",
        )
    if _RESERVED_NAME_PATTERN.fullmatch(re.sub("[_.-]", "", name.lower())):
        raise InvalidInput(
            f"The name {name} is reserved, since it would mislead on a board.",
            field_name="username",
        )
    if find_user(site, name):
        raise _build_name_conflict(name)


def insert_user(session: Session, name: str, password_hash: str, *, admin: bool = False) -> User:
    user = User(name=name, name_key=name.lower(), password_hash=password_hash, is_admin=admin)
    session.add(user)
    try:
        session.flush()
    except IntegrityError:
        raise _build_name_conflict(name) from None
    predecessors = User.former_name_digest == tokens.hash_secret(user.name_key)
    session.execute(update(User).where(predecessors).values(successor_id=user.id))
    return user


def find_user(site: Site, name: str) -> User | None:
    if not _NAME_PATTERN.fullmatch(name):
        return None
    with site.open_read_session() as session:
        return session.scalar(select(User).where(User.name_key == name.lower()))


def lock_account(session: Session, user: User) -> None:
    """Lock the account until the transaction ends, which serializes checks of its limits."""
    tokens.lock_user(session, user.id)


def lock_accounts(session: Session, condition: ColumnElement[bool]) -> None:
    """Lock the accounts that match `condition`, in id order, until the transaction ends."""
    ids = select(User.id).where(condition).order_by(User.id).with_for_update(key_share=True)
    # SQLite ignores FOR UPDATE, and locks the database at the first write.
    session.execute(update(User).where(User.id.in_(ids)).values(is_admin=User.is_admin))


def get_user(site: Site, name: str) -> User:
    if user := find_user(site, name):
        return user
    raise NotFound(f"There is no user named {name!r}.")


def get_first_admin(site: Site) -> User:
    with site.open_read_session() as session:
        if admin := session.scalar(select(User).where(_ACTIVE_ADMIN).order_by(User.id).limit(1)):
            return admin
    raise NotFound("There is no admin yet. Add one with `motionboard user add NAME --admin`.")


def list_users(site: Site, *, containing: str = "", offset: int = 0, limit: int) -> list[User]:
    """Return the users whose name or address contains `containing`, newest first."""
    substring = "".join(filter(str.isprintable, containing.strip().lower()))
    in_name, in_address = (
        column.contains(substring, autoescape=True) for column in (User.name_key, User.email_key)
    )
    query = select(User).where(in_name | in_address, User.deleted_at.is_(None))
    with site.open_read_session() as session:
        return list(session.scalars(query.order_by(User.id.desc()).offset(offset).limit(limit)))


def verify_credentials(site: Site, name: str, password: str) -> User:
    """Check credentials with no rate limit. Requests must use `passwords.authenticate_user`."""
    user = find_user(site, name)
    if not verify_password(user, password) or user is None:
        raise Unauthenticated("The user name or password is wrong.")
    return user


def set_admin(site: Site, user: User, admin: bool, *, actor: User | None) -> None:
    if actor and user.id == actor.id:
        raise Forbidden("Another admin must change your role, so that the site always has one.")
    with guard_last_admin(site, user) as session:
        session.execute(update(User).where(User.id == user.id).values(is_admin=admin))
        audit.record_event(session, actor, "make admin" if admin else "remove admin", user.name)
    _cancel_forbidden_code(site, user)


def set_code_permission(site: Site, user: User, allowed: bool, *, actor: User | None) -> None:
    """Set whether `user` may submit code. Revoking cancels its unfinished code submissions."""
    with site.begin_transaction() as session:
        session.execute(update(User).where(User.id == user.id).values(can_submit_code=allowed))
        audit.record_event(session, actor, "allow code" if allowed else "revoke code", user.name)
    _cancel_forbidden_code(site, user)


def set_suspended(site: Site, user: User, suspended: bool, *, actor: User | None) -> None:
    """Suspend or restore `user`. Suspension revokes sessions and links, and disables API tokens."""
    if actor and user.id == actor.id:
        raise Forbidden("You cannot suspend or restore your own account.")
    with guard_last_admin(site, user) as session:
        session.execute(update(User).where(User.id == user.id).values(suspended=suspended))
        if suspended:
            tokens.revoke_tokens(session, user, "login", "reset", "address")
        audit.record_event(
            session, actor, "suspend user" if suspended else "restore user", user.name
        )


@contextmanager
def guard_last_admin(site: Site, user: User) -> Iterator[Session]:
    """Yield a transaction that locks `user`, and roll it back if it removes the last admin."""
    admins = select(User.id).where(_ACTIVE_ADMIN).limit(1)
    with site.begin_transaction() as session:
        lock_accounts(session, User.is_admin | (User.id == user.id))
        lock_account(session, user)
        had_admin = session.scalar(admins)
        yield session
        if had_admin and not session.scalar(admins):
            raise Conflict(f"{user.name} is the last admin. Make another account an admin first.")


def _cancel_forbidden_code(site: Site, user: User) -> None:
    """Cancel the queued and running code submissions of `user`, unless it may submit code."""
    query = select(Submission).where(
        Submission.owner_id == user.id,
        Submission.is_code,
        Submission.status.in_(PENDING),
        Submission.owner.has(~User.is_admin & ~User.can_submit_code),
    )
    with site.open_read_session() as session:
        submissions = session.scalars(query).all()
    for submission in submissions:
        job_queue.cancel_job(site, submission)


def _build_name_conflict(name: str) -> Conflict:
    return Conflict(f"The name {name} is taken.", field_name="username")
