"""Periodic tasks and throttles."""

import queue
from types import SimpleNamespace

from motionboard.store import periodic
from motionboard.store.periodic import PeriodicTask, Throttle


def test_task_logs_each_new_failure_once_and_continues(caplog):
    outcomes = [OSError("a"), OSError("a"), OSError("b"), None, OSError("b"), KeyError("ignored")]

    def run():
        error = outcomes.pop(0)
        if not outcomes:
            task.stop()
        if error:
            raise error

    task = PeriodicTask("Test", run, 0, ignored_errors=(KeyError,))
    with task:
        task.thread.join(60)
    assert not outcomes
    assert caplog.messages == [f"Test failed and will be retried. OSError: {c}" for c in "abb"]


def test_task_without_interval_runs_once_per_wake():
    calls = queue.SimpleQueue()
    with PeriodicTask("Test", lambda: calls.put(None), None, delay_first=True) as task:
        for _ in range(2):
            task.wake()
            calls.get(timeout=60)
    task.thread.join(60)
    assert not task.thread.is_alive()
    assert calls.empty()


def test_throttle_allows_one_call_per_interval(monkeypatch):
    throttle, results = Throttle(10), []
    for now in 0, 9, 10, 19:
        monkeypatch.setattr(periodic, "time", SimpleNamespace(monotonic=lambda now=now: now))
        results.append(throttle.try_acquire())
    assert results == [True, False, True, False]
