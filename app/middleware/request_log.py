"""Records metrics for every request, and logs those that modify state or fail.

Requests are identified by route template, because a path or query may contain a secret.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from functools import cache
from http import HTTPMethod

from fastapi.routing import iter_route_contexts
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from motionboard.app.metrics import REQUEST_DURATION
from motionboard.app.middleware.csrf import SAFE_METHODS

_METHODS = frozenset(map(str, HTTPMethod))

_log = logging.getLogger("motionboard.requests")
_get_series = cache(REQUEST_DURATION.labels)


class RequestLog:
    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._templates = {
            id(route.original_route): route.path_format for route in iter_route_contexts(routes)
        }
        # A cached response skips routing, so remember the template of each cached path.
        self._cached_route_templates: dict[str, str] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start_time, status = time.perf_counter(), 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_record_status)
        except asyncio.CancelledError:
            # The server is shutting down, and responds with 503.
            status = 503
            raise
        finally:
            self._record_request(scope, status, time.perf_counter() - start_time)

    def _record_request(self, scope: Scope, status: int, seconds: float) -> None:
        method = scope["method"] if scope["method"] in _METHODS else "OTHER"
        route = self._get_route_template(scope, status)
        _get_series(method, route, status).observe(seconds)
        if status < 400 and method in SAFE_METHODS:
            return
        viewer = scope.get("state", {}).get("viewer")
        fields = {
            "event": "request",
            "method": method,
            "route": route,
            "status": status,
            "seconds": round(seconds, 4),
            "user": viewer and viewer.id,
            "client": scope["client"][0] if scope.get("client") else None,
        }
        _log.info("%s %s %d", method, route, status, extra=fields)

    def _get_route_template(self, scope: Scope, status: int) -> str:
        path = scope["path"]
        if template := self._templates.get(id(scope.get("route"))):
            if status == 200 and "board_page" in scope.get("state", ()):
                self._cached_route_templates[path] = template
            return template
        if path.startswith("/static/"):
            return "/static/{path}"
        return self._cached_route_templates.get(path, "none")
