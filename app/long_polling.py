"""Long polling. All requests that wait for one kind of row share one database query."""

import asyncio
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from motionboard.store.site import Site

type FindPending = Callable[[Site, Collection[int]], set[int]]
"""Returns those of the given ids whose work has not ended."""

_MIN_INTERVAL_S = 0.003
_MAX_INTERVAL_S = 0.5
# The query's cost grows with the number of ids, so this bounds its share of the CPU.
_INTERVAL_PER_WAITER_S = 0.0005

_is_shutting_down = False


async def wait_while_pending(
    request: Request, find_pending: FindPending, row_id: int, timeout_s: float
) -> None:
    """Return once `row_id` is not pending, `timeout_s` has passed or the client disconnects."""
    state = request.app.state
    query = partial(find_pending, state.site)
    if not timeout_s or not await run_in_threadpool(query, [row_id]):
        return
    if find_pending not in state.pollers:
        state.pollers[find_pending] = _Poller(query)
    ended = state.pollers[find_pending].add_waiter(row_id)
    disconnected = asyncio.create_task(_wait_for_disconnect(request))
    try:
        await asyncio.wait([ended, disconnected], timeout=timeout_s, return_when="FIRST_COMPLETED")
    finally:
        ended.cancel()
        disconnected.cancel()
    if not ended.cancelled():
        ended.result()


def release_all_waiters() -> None:
    """Answer every waiting request as if its timeout had expired."""
    global _is_shutting_down
    _is_shutting_down = True


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


class _Waiter(NamedTuple):
    row_id: int
    start_time: float
    ended: asyncio.Future[None]


class _Poller:
    def __init__(self, query: Callable[[Collection[int]], set[int]]) -> None:
        self._query = query
        self._waiters: list[_Waiter] = []
        self._waiter_added = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def add_waiter(self, row_id: int) -> asyncio.Future[None]:
        """Return a future that ends with the row's work. Cancelling it removes the waiter."""
        ended = asyncio.get_running_loop().create_future()
        self._waiters.append(_Waiter(row_id, time.monotonic(), ended))
        self._waiter_added.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._poll_until_empty())
        return ended

    async def _poll_until_empty(self) -> None:
        while self._waiters:
            min_interval = _MIN_INTERVAL_S + _INTERVAL_PER_WAITER_S * len(self._waiters)
            # Most jobs take milliseconds, so the interval grows with the newest waiter's age.
            interval = min((time.monotonic() - self._waiters[-1].start_time) / 40, _MAX_INTERVAL_S)
            await asyncio.sleep(min(min_interval, _MAX_INTERVAL_S))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._waiter_added.wait(), interval - min_interval)
            self._waiter_added.clear()
            await self._poll_once(self._waiters.copy())
            self._waiters = [waiter for waiter in self._waiters if not waiter.ended.done()]

    async def _poll_once(self, waiters: list[_Waiter]) -> None:
        try:
            pending_ids = await run_in_threadpool(self._query, {w.row_id for w in waiters})
        except Exception as error:
            for waiter in waiters:
                if not waiter.ended.done():
                    waiter.ended.set_exception(error)
            return
        for waiter in waiters:
            if not waiter.ended.done() and (_is_shutting_down or waiter.row_id not in pending_ids):
                waiter.ended.set_result(None)
