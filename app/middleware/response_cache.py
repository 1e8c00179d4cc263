"""Caches leaderboard responses, skipping routing and rendering until the board changes.

Routing and validation dominate the cost of these requests, and a board is read far more often
than it changes. The revision is still read from the database after each request arrives, so no
process serves a stale board. A page is cached once for each role, and the credentials of each
request are still verified.
"""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy.exc import SQLAlchemyError
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from motionboard.app.dependencies import BEARER_SCHEME, LOGIN_COOKIE, identify_viewer
from motionboard.app.leaderboard_query import BoardPage
from motionboard.app.templating import Role, get_role
from motionboard.evaluator.benchmark import open_benchmark
from motionboard.evaluator.errors import MotionboardError
from motionboard.store.boards.phases import get_phase
from motionboard.store.boards.service import get_revisions
from motionboard.store.site import Site

_MAX_BYTES = 64 * 2**20
_OVERHEAD_BYTES = 4096
_LOGGED_IN_ROLES = Role(is_admin=False), Role(is_admin=True)

_CacheKey = tuple[str, bytes, Role | None]


@dataclass(frozen=True)
class _CachedResponse:
    page: BoardPage
    messages: list[Message]
    size: int


class ResponseCache:
    def __init__(self, app: ASGIApp, site: Site) -> None:
        self._app = app
        self._site = site
        self._responses: OrderedDict[_CacheKey, _CachedResponse] = OrderedDict()
        self._size = 0
        self._read_lock = asyncio.Lock()
        self._reads_begun = self._reads_ended = 0
        self._revisions: dict[int, int] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "GET":
            await self._app(scope, receive, send)
            return
        cached = await self._find_response(scope)
        if cached and await self._is_current(cached.page):
            for message in cached.messages:
                await send(message)
            return

        state = scope.setdefault("state", {})
        messages: list[Message] = []

        async def send_and_record(message: Message) -> None:
            if "board_page" in state:
                messages.append(message)
            await send(message)

        await self._app(scope, receive, send_and_record)
        if messages and messages[0]["status"] == 200:
            key = _build_key(scope, get_role(state.get("viewer")) if _is_page(scope) else None)
            size = _OVERHEAD_BYTES + len(key[1]) + sum(len(m.get("body", "")) for m in messages)
            self._store_response(key, _CachedResponse(state["board_page"], messages, size))

    async def _find_response(self, scope: Scope) -> _CachedResponse | None:
        if not (_is_page(scope) and _has_credentials(scope)):
            return self._responses.get(_build_key(scope, None))
        if any(_build_key(scope, role) in self._responses for role in _LOGGED_IN_ROLES):
            # After an error, the route authenticates again and reports it.
            with suppress(MotionboardError, SQLAlchemyError):
                request = Request(scope)
                viewer = await identify_viewer(request, await BEARER_SCHEME(request))
                return self._responses.get(_build_key(scope, get_role(viewer)))
        return None

    def _store_response(self, key: _CacheKey, cached: _CachedResponse) -> None:
        if outdated := self._responses.pop(key, None):
            self._size -= outdated.size
        self._responses[key] = cached
        self._size += cached.size
        while self._size > _MAX_BYTES:
            self._size -= self._responses.popitem(last=False)[1].size

    async def _is_current(self, page: BoardPage) -> bool:
        with suppress(MotionboardError):
            benchmark = open_benchmark(self._site.home, page.board.name)
            is_same_benchmark = page.benchmark in (benchmark, benchmark.private)
            if is_same_benchmark and get_phase(page.board) == page.phase:
                return (await self._read_revisions()).get(page.board_id) == page.revision
        return False

    async def _read_revisions(self) -> dict[int, int]:
        """Return revisions read after this call began. Concurrent callers share one query."""
        reads_before_call = self._reads_begun
        async with self._read_lock:
            if self._reads_ended <= reads_before_call:
                self._reads_begun += 1
                try:
                    self._revisions = await asyncio.to_thread(get_revisions, self._site)
                except SQLAlchemyError:
                    # Treat it as a cache miss, so that the route reports the database error.
                    self._revisions = {}
                self._reads_ended = self._reads_begun
            return self._revisions


def _build_key(scope: Scope, role: Role | None) -> _CacheKey:
    return scope["path"], scope["query_string"], role


def _is_page(scope: Scope) -> bool:
    """Return whether the response may depend on the user's role. REST leaderboards never do."""
    return not scope["path"].startswith("/api/")


def _has_credentials(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    return "authorization" in headers or LOGIN_COOKIE in "".join(headers.getlist("cookie"))
