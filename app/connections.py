"""Limits on the size of request headers, on stalled connections and on the number of connections.

uvicorn's httptools protocol has none of these: its only timeout is between two requests.
"""

import asyncio
import json
import logging
import resource
import time
from collections import Counter, OrderedDict
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 * 1024
MAX_PIPELINED_REQUESTS = 32
HEADER_TIMEOUT_S = 20
TRANSFER_TIMEOUT_S = 60
MIN_BODY_BYTES_PER_TIMEOUT = 16 * 1024

_MAX_OPEN_FILES = 10_240
_LOG_INTERVAL_S = 10

_log = logging.getLogger(__name__)


def raise_open_file_limit() -> int:
    """Raise the soft limit on open files, and return how many connections fit within it."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_unlimited = hard_limit == resource.RLIM_INFINITY
    file_count = _MAX_OPEN_FILES if is_unlimited else min(hard_limit, _MAX_OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, file_count), hard_limit))
    # The rest is for database connections and for the files that requests open.
    return file_count * 3 // 5


class ConnectionTracker:
    """The open connections of one process, each group in order of its last progress."""

    def __init__(self, max_connections: int) -> None:
        self._max_connections = max_connections
        self._idle = OrderedDict["LimitedProtocol", None]()
        self._active = OrderedDict["LimitedProtocol", None]()
        self._closed_counts = Counter[str]()
        self._next_log_time = 0.0

    def record_progress(self, connection: LimitedProtocol, *, is_idle: bool) -> None:
        """An idle connection is one that waits for the headers of a request."""
        self.remove(connection)
        if not connection.transport.is_closing():
            (self._idle if is_idle else self._active)[connection] = None

    def remove(self, connection: LimitedProtocol) -> None:
        self._idle.pop(connection, None)
        self._active.pop(connection, None)

    def evict_if_full(self) -> None:
        """Close the stalest connection, since refusing new ones would lock everyone out."""
        if len(self._idle) + len(self._active) >= self._max_connections:
            # A tenth stays reserved for new clients, so that they do not evict each other.
            group = self._idle if len(self._idle) > self._max_connections // 10 else self._active
            self.abort(next(iter(group)), f"limit of {self._max_connections} connections")

    def abort(self, connection: LimitedProtocol, reason: str) -> None:
        self.count_closed(reason)
        self.remove(connection)
        connection.transport.abort()

    def count_closed(self, reason: str) -> None:
        self._closed_counts[reason] += 1

    def close_expired(self, now: float) -> None:
        """Apply the timeouts at monotonic time `now`, and log what was closed, by reason."""
        for connection in list(self._idle | self._active):
            if reason := connection.check_timeouts(now):
                self.abort(connection, reason)
        if self._closed_counts and now >= self._next_log_time:
            counts = ", ".join(f"{why} ({count})" for why, count in self._closed_counts.items())
            _log.warning("Closed connections: %s", counts)
            self._closed_counts.clear()
            self._next_log_time = now + _LOG_INTERVAL_S


class LimitedProtocol(HttpToolsProtocol):
    def __init__(self, tracker: ConnectionTracker, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._tracker = tracker
        self._header_bytes = self._body_bytes = self._unsent_bytes = 0
        self._is_reading_body = self._is_rejected = False
        self._read_time = self._write_time = time.monotonic()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._tracker.evict_if_full()
        self._record_progress()

    def connection_lost(self, exc: Exception | None) -> None:
        self._tracker.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        """Parse in slices, since httptools buffers a header of any size before it reports it."""
        unparsed = memoryview(data)
        while unparsed and not (self._is_rejected or self.transport.is_closing()):
            if not (allowed_bytes := MAX_HEADER_BYTES - self._header_bytes):
                self._reject_headers()
                return
            chunk, unparsed = unparsed[:allowed_bytes], unparsed[allowed_bytes:]
            # Body data resets the count, so it also bounds the trailers of a chunked body.
            self._header_bytes += len(chunk)
            super().data_received(chunk)
            if len(self.pipeline) > MAX_PIPELINED_REQUESTS:
                self._tracker.abort(self, "too many pipelined requests")

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._header_bytes, self._is_reading_body = 0, True
        self._record_progress()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._header_bytes = 0
        self._body_bytes += len(body)
        if self._body_bytes >= MIN_BODY_BYTES_PER_TIMEOUT:
            self._record_progress()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._header_bytes, self._is_reading_body = 0, False
        self._record_progress()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._record_progress()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._write_time = time.monotonic()
        self._record_progress()

    def check_timeouts(self, now: float) -> str | None:
        """Return the timeout that has expired at monotonic time `now`, if any."""
        unsent_bytes = self.transport.get_write_buffer_size()
        if not unsent_bytes or unsent_bytes != self._unsent_bytes:
            self._unsent_bytes, self._write_time = unsent_bytes, now
        if unsent_bytes:
            return "response timeout" if now - self._write_time > TRANSFER_TIMEOUT_S else None
        if not self._is_reading_body:
            is_expired = self._is_idle() and now - self._read_time > HEADER_TIMEOUT_S
            return "header timeout" if is_expired else None
        if self.flow.read_paused or self.cycle.waiting_for_100_continue:
            # The client is waiting for the server.
            self._read_time = now
        return "body timeout" if now - self._read_time > TRANSFER_TIMEOUT_S else None

    def _is_idle(self) -> bool:
        return self.cycle is None or (self.cycle.response_complete and not self._is_reading_body)

    def _record_progress(self) -> None:
        self._read_time, self._body_bytes = time.monotonic(), 0
        self._tracker.record_progress(self, is_idle=self._is_idle())

    def _reject_headers(self) -> None:
        if not self._is_idle():
            self._tracker.abort(self, "headers too large")
            return
        detail = f"The request line and headers exceed the limit of {MAX_HEADER_BYTES:,} bytes."
        body = json.dumps({"detail": detail}).encode()
        self.transport.write(
            b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n"
            b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        # Closing with unread data would reset the connection before the client reads the response.
        self.transport.write_eof()
        self._is_rejected = True
        self._tracker.count_closed("headers too large")
