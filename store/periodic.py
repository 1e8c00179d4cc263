"""Scheduling of work that repeats at an interval."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Self

_log = logging.getLogger(__name__)


class PeriodicTask:
    """Calls `function` in its own thread until stopped, so that no task can delay another.

    The thread waits `interval_s` between calls, or until `wake` if `interval_s` is None. With
    `delay_first`, it also waits before the first call. An exception is logged when it first occurs
    or changes, unless it is one of `ignored_errors`.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[], object],
        interval_s: float | None,
        *,
        delay_first: bool = False,
        ignored_errors: tuple[type[Exception], ...] = (),
    ) -> None:
        self._function, self._interval_s = function, interval_s
        self._delay_first, self._ignored_errors = delay_first, ignored_errors
        self._woken, self._is_stopped = threading.Event(), False
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)

    def __enter__(self) -> Self:
        self.thread.start()
        return self

    def __exit__(self, *_exception: object) -> None:
        self.stop()

    def wake(self) -> None:
        """End the current wait, or skip the next one if `function` is running."""
        self._woken.set()

    def stop(self) -> None:
        """Prevent further calls, without waiting for a call that is in progress."""
        self._is_stopped = True
        self.wake()

    def _run(self) -> None:
        last_failure = None
        if self._delay_first:
            self._wait()
        while not self._is_stopped:
            failure = None
            try:
                self._function()
            except self._ignored_errors:
                pass
            except Exception as error:
                failure = f"{type(error).__name__}: {getattr(error, 'orig', error)}"
                if failure != last_failure:
                    _log.warning("%s failed and will be retried. %s", self.thread.name, failure)
            last_failure = failure
            self._wait()

    def _wait(self) -> None:
        self._woken.wait(self._interval_s)
        self._woken.clear()


class Throttle:
    """Limits an on-demand operation to once in `interval_s`."""

    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._acquired_at = -math.inf

    def try_acquire(self) -> bool:
        """Return True on the first call, and then at most once in each interval."""
        if time.monotonic() - self._acquired_at < self._interval_s:
            return False
        self._acquired_at = time.monotonic()
        return True
