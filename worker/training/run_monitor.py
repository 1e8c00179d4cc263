"""Stores the output and the training time of submitted code, and enforces the training budget."""

import codecs
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from motionboard.evaluator.errors import Refusal
from motionboard.store.database import DATABASE_OUTAGE_ERRORS
from motionboard.store.jobs import leases
from motionboard.store.periodic import PeriodicTask
from motionboard.store.site import Site
from motionboard.store.tables import Run
from motionboard.store.training import logs, reproductions
from motionboard.worker.sandbox.code_process import CodeProcess

_REPORT_INTERVAL_S = 1
# Faster output is stored less often, so that code cannot saturate the database.
_MAX_LOG_BYTES_PER_S = 20_000
# Terminal escape sequences, and control characters other than tab, newline and carriage return.
_UNPRINTABLE = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]|[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


class RunMonitor:
    """Buffers at most `max_log_bytes` of output, and stores it periodically and on exit."""

    def __init__(self, site: Site, lease: leases.Lease[Run], max_log_bytes: int) -> None:
        self._site, self._lease, self._max_log_bytes = site, lease, max_log_bytes
        self._buffer, self._skipped_bytes, self._buffer_lock = bytearray(), 0, threading.Lock()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unstored: tuple[str, int] | None = None
        self._next_store_at = 0.0
        self._log_task = PeriodicTask(
            "Training log",
            self._store_output_if_due,
            _REPORT_INTERVAL_S,
            ignored_errors=(leases.LeaseLost,),
        )

    def __enter__(self) -> Self:
        self._log_task.thread.start()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._log_task.stop()
        self._log_task.thread.join()
        with suppress(leases.LeaseLost, *DATABASE_OUTAGE_ERRORS):
            while self._unstored or self._buffer:
                self._store_output()

    def append_output(self, data: bytes) -> None:
        with self._buffer_lock:
            self._buffer += data
            excess_bytes = max(0, len(self._buffer) - self._max_log_bytes)
            del self._buffer[:excess_bytes]
            self._skipped_bytes += excess_bytes

    def append_message(self, message: str) -> None:
        seed = reproductions.get_current_seed(self._lease.subject)
        self.append_output(f"[seed {seed}] {message}\n".encode())

    def find_budget_error(self) -> Refusal | None:
        run = self._lease.subject
        budget = reproductions.get_run_budget(self._site, run)
        if budget and not budget.left_minutes:
            return Refusal(budget.describe_exhaustion(run.board))
        return None

    @contextmanager
    def measure_training(self, process: CodeProcess) -> Iterator[None]:
        """Charge the time inside the context, and kill `process` when the budget is used up."""
        started_at = time.monotonic()

        def record_time() -> None:
            seconds = time.monotonic() - started_at
            reproductions.record_training_time(self._site, self._lease, process.device, seconds)

        def enforce_budget() -> None:
            record_time()
            # The participant's runs on other workers use the same budget.
            if error := self.find_budget_error():
                process.watchdog.set_timeout(0, error, wall_clock=True)

        self.append_message(f"Training on {process.device}.")
        task = PeriodicTask(
            "Training time", enforce_budget, _REPORT_INTERVAL_S, ignored_errors=(leases.LeaseLost,)
        )
        try:
            with task:
                yield
        finally:
            task.thread.join()
            with suppress(leases.LeaseLost, *DATABASE_OUTAGE_ERRORS):
                record_time()

    def _store_output_if_due(self) -> None:
        if (self._unstored or self._buffer) and time.monotonic() >= self._next_store_at:
            self._store_output()

    def _store_output(self) -> None:
        """Store the buffer, or else the text that the previous call failed to store."""
        if not self._unstored:
            with self._buffer_lock:
                data, skipped_bytes = self._buffer, self._skipped_bytes
                self._buffer, self._skipped_bytes = bytearray(), 0
            self._unstored = _UNPRINTABLE.sub("", self._decoder.decode(data)), skipped_bytes
        text, skipped_bytes = self._unstored
        logs.append_log(
            self._site,
            self._lease,
            text,
            skipped_bytes=skipped_bytes,
            max_bytes=self._max_log_bytes,
        )
        self._unstored = None
        self._next_store_at = time.monotonic() + len(text) / _MAX_LOG_BYTES_PER_S
