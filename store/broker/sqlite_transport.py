"""The embedded broker: a Celery transport over one SQLite file.

Kombu's own SQL transport takes the write lock and runs two ORM queries to find a queue empty, which
is too slow to repeat every few milliseconds, and it never deletes messages.
"""

import json
import sqlite3
from functools import cached_property
from queue import Empty
from typing import Any

from kombu.transport import virtual


class Channel(virtual.Channel):
    path: str
    from_transport_options = (*virtual.Channel.from_transport_options, "path")

    @cached_property
    def _database(self) -> sqlite3.Connection:
        database = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "CREATE TABLE IF NOT EXISTS messages (id INTEGER PRIMARY KEY, queue TEXT, body TEXT)"
        )
        return database

    def _put(self, queue: str, message: dict[str, Any], **_options: Any) -> None:
        self._database.execute(
            "INSERT INTO messages (queue, body) VALUES (?, ?)", (queue, json.dumps(message))
        )

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        oldest = "SELECT id, body FROM messages WHERE queue = ? ORDER BY id LIMIT 1"
        for message_id, body in self._database.execute(oldest, (queue,)).fetchall():
            deletion = "DELETE FROM messages WHERE id = ? AND body = ?"
            if self._database.execute(deletion, (message_id, body)).rowcount:
                return json.loads(body)
        raise Empty

    def _purge(self, queue: str) -> int:
        return self._database.execute("DELETE FROM messages WHERE queue = ?", (queue,)).rowcount


class Transport(virtual.Transport):
    Channel = Channel
    driver_type = "sql"
    driver_name = "sqlite3"
    polling_interval = 0.005
    connection_errors = (sqlite3.OperationalError,)
