"""Runs one uvicorn process on a socket that is already listening."""

import asyncio
import gc
import signal
import socket
import time
from contextlib import suppress
from functools import partial
from types import FrameType

import uvicorn
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from motionboard.app import long_polling
from motionboard.app.connections import ConnectionTracker, LimitedProtocol, raise_open_file_limit

_SHUTDOWN_TIMEOUT_S = 20


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, tracker: ConnectionTracker) -> None:
        super().__init__(config)
        self._tracker = tracker

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second."""
        if counter % 10 == 0:
            self._tracker.close_expired(time.monotonic())
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's handler, do not raise the signal again, so that the exit status is 0."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True
        long_polling.release_all_waiters()


class _ShutdownResponder:
    """Responds to requests cancelled at shutdown with 503, which clients retry, instead of 500."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except asyncio.CancelledError:
            body = {"detail": "The server is restarting. Try again shortly."}
            # Raised if the response has already started.
            with suppress(RuntimeError):
                await JSONResponse(body, 503)(scope, receive, send)


def serve_app(app: ASGIApp, listener: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT, then finish the requests in progress."""
    tracker = ConnectionTracker(raise_open_file_limit())
    config = uvicorn.Config(
        _ShutdownResponder(app),
        http=partial(LimitedProtocol, tracker),  # type: ignore[arg-type]
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
    )
    # Otherwise each full collection scans the objects of every imported library during a request.
    gc.freeze()
    _Server(config, tracker).run(sockets=[listener])
