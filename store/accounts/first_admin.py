"""Creates a site's first admin, through a one-time link that `serve` prints."""

from sqlalchemy import ColumnElement, delete, select

from motionboard.store import audit
from motionboard.store.accounts import users
from motionboard.store.accounts.password_hashing import hash_password
from motionboard.store.accounts.tokens import generate_secret, hash_secret
from motionboard.store.errors import Forbidden
from motionboard.store.site import Site
from motionboard.store.tables import SiteSetting, User

_SETTING_NAME = "setup_code_digest"
_ADMIN_EXISTS = select(User.id).where(User.is_admin).exists()


def issue_setup_path(site: Site) -> str | None:
    """Return the path of a new setup link, which replaces any other, or None if an admin exists."""
    code = generate_secret()
    digest = hash_secret(code)
    statement = site.build_insert(SiteSetting).values(name=_SETTING_NAME, value=digest)
    with site.begin_transaction() as session:
        if session.scalar(select(_ADMIN_EXISTS)):
            return None
        session.execute(
            statement.on_conflict_do_update(index_elements=["name"], set_={"value": digest})
        )
    return f"/setup?code={code}"


def validate_setup_code(site: Site, code: str) -> None:
    with site.open_read_session() as session:
        if not session.scalar(select(SiteSetting.name).where(_build_usable_condition(code))):
            raise _build_unusable_error()


def create_first_admin(site: Site, name: str, password: str, *, code: str) -> User:
    """Create an admin in any sign-up mode, and consume `code` in the same transaction."""
    validate_setup_code(site, code)
    users.validate_user_name(site, name)
    password_hash = hash_password(password)
    consume = delete(SiteSetting).where(_build_usable_condition(code)).returning(SiteSetting.name)
    with site.begin_transaction() as session:
        if not session.scalar(consume):
            raise _build_unusable_error()
        user = users.insert_user(session, name, password_hash, admin=True)
        audit.record_event(session, user, "add user", name, "as the first admin")
    return user


def _build_usable_condition(code: str) -> ColumnElement[bool]:
    matches = (SiteSetting.name == _SETTING_NAME) & (SiteSetting.value == hash_secret(code))
    return matches & ~_ADMIN_EXISTS


def _build_unusable_error() -> Forbidden:
    return Forbidden(
        "This setup link is not valid. If the site has an admin, log in. Otherwise, open the link "
        "that the server printed at its latest start."
    )
