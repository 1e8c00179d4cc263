"""Runs Alembic migrations in a transaction that locks the schema."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from sqlalchemy import Connection, Engine

from motionboard.evaluator.errors import MotionboardError
from motionboard.store.database import disable_response_timeout

_ADVISORY_LOCK_ID = 0x6D6F7469


def list_revisions() -> list[str]:
    """Return the revisions of all migrations, newest first."""
    return [script.revision for script in ScriptDirectory(Path(__file__).parent).walk_revisions()]


def build_alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


@contextmanager
def lock_schema(engine: Engine) -> Iterator[Connection]:
    """Yield a connection whose transaction holds an exclusive lock for schema changes."""
    with engine.connect() as connection:
        if engine.name == "sqlite":
            # SQLite alters a table by replacing it, which foreign keys would forbid. The connection
            # is detached from the pool, so that nothing else runs without foreign key checks.
            connection.detach()
            connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            disable_response_timeout(connection)
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK_ID})")
        yield connection


def apply_migrations(connection: Connection, revision: str) -> None:
    try:
        command.upgrade(build_alembic_config(connection), revision)
    except CommandError as error:
        raise MotionboardError(
            f"The database was written by a newer Motionboard ({error}). Upgrade this one."
        ) from None
