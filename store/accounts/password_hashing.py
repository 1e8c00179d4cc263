"""Hashes and verifies passwords with Argon2."""

import secrets
import threading
from functools import cache

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError

from motionboard.store.errors import InvalidInput
from motionboard.store.tables import User

PASSWORD_LENGTHS = range(8, 257)

_hasher = PasswordHasher()
# Each hash takes 64 MB, so at most two are computed concurrently.
_hash_semaphore = threading.Semaphore(2)


def validate_password_length(password: str) -> None:
    if len(password) not in PASSWORD_LENGTHS:
        raise InvalidInput(
            f"A password has {PASSWORD_LENGTHS[0]} to {PASSWORD_LENGTHS[-1]} characters.",
            field_name="password",
        )


def hash_password(password: str) -> str:
    validate_password_length(password)
    with _hash_semaphore:
        return _hasher.hash(password.encode(errors="surrogatepass"))


def verify_password(user: User | None, password: str) -> bool:
    """Return whether `password` is correct. A missing user or hash takes the same time."""
    stored_hash = (user and user.password_hash) or _get_dummy_hash()
    try:
        with _hash_semaphore:
            return _hasher.verify(stored_hash, password.encode(errors="surrogatepass"))
    except VerificationError:
        return False


@cache
def _get_dummy_hash() -> str:
    return hash_password(secrets.token_hex())
