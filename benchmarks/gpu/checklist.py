"""Records which checks failed, and bounds the time that all of them take."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.measure import print_result


class Checklist:
    def __init__(self, timeout_s: float) -> None:
        self.failures: list[str] = []
        self._timeout_s, self._started_at = timeout_s, time.monotonic()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_at

    def check_timeout(self) -> None:
        if self.elapsed_s >= self._timeout_s:
            raise TimeoutError(f"The timeout of {self._timeout_s:g} s has passed.")

    def get_remaining_s(self) -> float:
        """Return the seconds until the timeout, or raise `TimeoutError` if it has passed."""
        self.check_timeout()
        return self._timeout_s - self.elapsed_s

    def record_check(self, label: str, result: str, *, passed: bool) -> None:
        print_result(label, f"{result}  [{'passed' if passed else 'FAILED'}]")
        if not passed:
            self.failures.append(label)

    @contextmanager
    def record_errors(self, label: str) -> Iterator[None]:
        """Record an exception as a failed check, so that the later checks still run."""
        try:
            yield
        except Exception as error:
            self.record_check(label, f"{type(error).__name__}: {error}", passed=False)
