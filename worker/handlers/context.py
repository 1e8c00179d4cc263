"""The state that a handler shares with the executor during one attempt at a job."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from motionboard.evaluator.benchmark import Benchmark
from motionboard.store.boards.service import load_verified_benchmark
from motionboard.store.jobs.leases import Lease
from motionboard.store.jobs.queue import Subject
from motionboard.store.site import Site
from motionboard.store.storage.base import StorageUnavailable
from motionboard.store.tables import Board
from motionboard.worker.processes.spawn import Interrupted

_OUTAGE_RETRY_DELAY_S = 2

type Handler = Callable[[JobContext[Any]], FollowUp | None]


class FollowUp(NamedTuple):
    """A job that a handler has leased, which the executor runs next with `handler`."""

    lease: Lease
    handler: Handler


@dataclass
class JobContext[S: Subject = Subject]:
    site: Site
    lease: Lease[S]
    device: str
    stop: threading.Event = field(default_factory=threading.Event)
    fraction_done: float | None = None
    has_resume_state: bool = False
    last_progress_at: float = field(default_factory=time.monotonic)

    def report_progress(self, done: int, total: int) -> None:
        self.report_liveness()
        self.fraction_done = done / total

    def report_liveness(self) -> None:
        """Reset the stall timeout, or raise `Interrupted` if the job must stop."""
        if self.stop.is_set():
            raise Interrupted
        self.last_progress_at = time.monotonic()

    def retry_on_storage_outage[T](self, operation: Callable[[], T]) -> T:
        """Call `operation` until it stops raising `StorageUnavailable`."""
        while True:
            try:
                return operation()
            except StorageUnavailable:
                self.stop.wait(_OUTAGE_RETRY_DELAY_S)
                self.report_liveness()

    def load_benchmark(self, board: Board) -> Benchmark:
        return self.retry_on_storage_outage(
            lambda: load_verified_benchmark(self.site, board, self.report_liveness)
        )
