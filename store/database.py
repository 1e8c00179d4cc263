"""Creates and configures the SQLAlchemy engine, for SQLite or Postgres."""

import sqlite3
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, make_url, text

from motionboard.store.errors import InvalidInput
from motionboard.store.settings import Settings

DATABASE_OUTAGE_ERRORS = exc.OperationalError, exc.InterfaceError, exc.TimeoutError
DATABASE_MARKER_FILE = "database-is-elsewhere"
RESPONSE_TIMEOUT_S: float = 20

# One for each of the web server's threads, so that none waits for a connection.
_MAX_CONNECTIONS = 40
_POSTGRES_OPTIONS: dict[str, Any] = {
    "connect_timeout": 5,
    # A prepared statement belongs to one server session, which PgBouncer may swap at each commit.
    "prepare_threshold": None,
    # These detect a dead peer during statements that have no response timeout.
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "keepalives_count": 3,
}
_POSTGRES_IDENTITY = text(
    "SELECT system_identifier || '/' || oid FROM pg_control_system(), pg_database "
    "WHERE datname = current_database()"
)


def open_engine(settings: Settings) -> Engine:
    url = _get_database_url(settings)
    is_sqlite = url.get_backend_name() == "sqlite"
    engine = create_engine(
        url,
        pool_size=10,
        max_overflow=_MAX_CONNECTIONS - 10,
        pool_pre_ping=not is_sqlite,
        hide_parameters=True,
        connect_args={"timeout": 30} if is_sqlite else {},
    )
    if is_sqlite:
        event.listen(engine, "connect", _configure_sqlite)
    else:
        event.listen(engine, "do_connect", _connect_postgres)
    return engine


def query_database_identity(engine: Engine) -> str:
    """Return an identifier that is independent of the URL and differs in a copy of the database."""
    if engine.name == "sqlite":
        return str(Path(engine.url.database or "").stat().st_ino)
    with engine.connect() as connection:
        return str(connection.scalar(_POSTGRES_IDENTITY))


def disable_response_timeout(connection: Connection) -> None:
    """Let statements on a Postgres `connection` take any time. It never returns to the pool."""
    driver_connection: Any = connection.connection.dbapi_connection
    driver_connection.response_timeout_s = None
    connection.detach()


def _get_database_url(settings: Settings) -> URL:
    if settings.database_url:
        return make_url(settings.database_url)
    sqlite_path, marker = settings.home / "motionboard.db", settings.home / DATABASE_MARKER_FILE
    if marker.exists() and not sqlite_path.exists():
        raise InvalidInput(
            f"{settings.home} is used with another database, but MOTIONBOARD_DATABASE_URL is not "
            f"set. Set it, or delete {marker} to start a new site on SQLite."
        )
    return URL.create("sqlite", database=str(sqlite_path))


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON"
    )


def _connect_postgres(
    _dialect: object, _record: object, arguments: list[Any], options: dict[str, Any]
) -> object:
    """Open a connection that closes itself when a response takes over `RESPONSE_TIMEOUT_S`.

    The server's statement_timeout cannot end a wait for a frozen server, and TCP keepalives cannot
    end one for a frozen proxy, whose kernel still acknowledges them. `options` come from the
    database URL and take precedence.
    """
    # Imported here, since a site on SQLite starts faster without psycopg.
    import psycopg
    from psycopg.abc import PQGen

    class TimeoutConnection(psycopg.Connection):
        response_timeout_s: float | None = RESPONSE_TIMEOUT_S

        def wait[T](self, gen: PQGen[T], interval: float = 0.1, timeout: float | None = None) -> T:
            try:
                return super().wait(gen, interval, timeout or self.response_timeout_s)
            except psycopg.errors._WaitTimeout:
                self.pgconn.finish()
                raise psycopg.OperationalError(
                    f"Postgres did not respond within {self.response_timeout_s} s"
                ) from None

    return TimeoutConnection.connect(*arguments, **(_POSTGRES_OPTIONS | options))
