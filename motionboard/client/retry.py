"""Retries after a dropped connection or a restart of the server."""

import math
import time
from collections.abc import Callable

from motionboard.evaluator.errors import MotionboardError

_RETRY_TIMEOUT_S = 120


class ServerUnavailable(MotionboardError):
    """The server did not respond, or responded with a 5xx status."""


class ServerUnreachable(ServerUnavailable):
    """The connection failed, so the request was not sent."""


class Conflict(MotionboardError):
    """The request conflicts with the server's state (HTTP 409)."""


class RetryPolicy:
    """Limits the time spent retrying. `subject` names the upload, submission or run in messages."""

    def __init__(
        self, subject: str, print_status: Callable[[str], None], deadline: float = math.inf
    ) -> None:
        self._subject, self._print_status, self._deadline = subject, print_status, deadline
        self._failing_since: float | None = None

    def wait_or_raise(self, error: MotionboardError, advice: str = "") -> None:
        """Sleep before the next attempt, or raise `error` with `advice` after the timeout."""
        if self._failing_since is None:
            self._failing_since = time.monotonic()
            self._print_status(f"{self._subject}: waiting for the server")
        if time.monotonic() > min(self._deadline, self._failing_since + _RETRY_TIMEOUT_S):
            advice = advice or f"{self._subject} is kept."
            raise type(error)(f"{error} {advice}") from None
        time.sleep(0.5)

    def call_with_retry[Response](
        self, request: Callable[[], Response], advice: str = ""
    ) -> Response:
        """Retry an idempotent `request`, unless its first attempt cannot connect."""
        while True:
            try:
                response = request()
            except ServerUnavailable as error:
                if isinstance(error, ServerUnreachable) and self._failing_since is None:
                    raise
                self.wait_or_raise(error, advice)
            else:
                self.reset()
                return response

    def reset(self) -> None:
        self._failing_since = None
