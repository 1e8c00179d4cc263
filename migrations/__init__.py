"""Alembic owns the schema, on SQLite and on Postgres."""

from sqlalchemy import Connection, Engine, inspect, text

from motionboard.evaluator.errors import MotionboardError

LATEST_REVISION = "e6a03b9d5f18"
"""The newest migration's revision. A command loads Alembic only if the database differs."""


def get_schema_revision(connection: Connection) -> str | None:
    """Return the database's Alembic revision, or None if it has no schema."""
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    return revision


def require_known_schema(engine: Engine) -> None:
    """Raise `MotionboardError` if the database is empty or was written by a newer release."""
    from motionboard.migrations.steps import apply_migrations

    with engine.connect() as connection:
        if (revision := get_schema_revision(connection)) is None:
            raise MotionboardError(
                f"The database {engine.url} is empty. Check MOTIONBOARD_DATABASE_URL, or restore "
                "a backup."
            )
        # This changes nothing, and fails for an unknown revision.
        apply_migrations(connection, revision)


def upgrade_schema(engine: Engine, revision: str = LATEST_REVISION) -> None:
    with engine.connect() as connection:
        if get_schema_revision(connection) == revision:
            return
    from motionboard.migrations.steps import apply_migrations, lock_schema

    with lock_schema(engine) as connection:
        apply_migrations(connection, revision)
        connection.commit()
