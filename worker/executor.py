"""Runs one attempt at a leased job, sends its heartbeats and records its failure."""

import errno
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from motionboard.evaluator.errors import DamagedBenchmark, MotionboardError, NotFound, Refusal
from motionboard.models.device_faults import DeviceFault
from motionboard.store.database import DATABASE_OUTAGE_ERRORS
from motionboard.store.jobs import leases
from motionboard.store.jobs.queue import MAX_ATTEMPTS
from motionboard.store.site import Site
from motionboard.store.tables import SCORE_QUEUE, JobKind
from motionboard.worker.device_selection import is_gpu_outage
from motionboard.worker.handlers.analysis import handle_analysis
from motionboard.worker.handlers.context import Handler, JobContext
from motionboard.worker.handlers.dataset_import import handle_import
from motionboard.worker.handlers.scoring import handle_scoring
from motionboard.worker.handlers.training import handle_training
from motionboard.worker.processes.spawn import Interrupted

HANDLERS: dict[JobKind, Handler] = {
    "scoring": handle_scoring,
    "analysis": handle_analysis,
    "training": handle_training,
    "import": handle_import,
}

_STORAGE_OUTAGE_ERRNOS = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ESTALE, errno.ENOTCONN),
    *(errno.ETIMEDOUT, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
)
HEARTBEAT_INTERVAL_S = 1
_POLL_INTERVAL_S = 0.25
# A scoring job that hangs, for example on a dead mount, stops its heartbeats after this time.
_STALL_TIMEOUT_S = 600
_MIN_RETRY_DELAY_S = 3
# Long enough that a backlog on a damaged benchmark leaves time for the jobs behind it.
_DAMAGE_RETRY_DELAY = timedelta(seconds=60)
_SAVED_RUN_RETRY_DELAY = timedelta(minutes=10)

_log = logging.getLogger(__name__)


def run_attempt(
    site: Site,
    lease: leases.Lease,
    stopping: threading.Event | None = None,
    device: str = "auto",
    on_stall: Callable[[], object] = lambda: None,
) -> str:
    """Run the job of `lease` and any follow-up job. Return the last event that was logged."""
    stopping = stopping or threading.Event()

    def run_handler(lease: leases.Lease, handler: Handler) -> str:
        context, started_at = JobContext(site, lease, device), time.monotonic()
        follow_up, event, reason = None, "done", ""
        with _send_heartbeats(context, stopping, on_stall):
            try:
                follow_up = handler(context)
            except Exception as error:
                elapsed_s = time.monotonic() - started_at
                event, reason = _record_failure(context, error, elapsed_s, stopping)
        lease.log_event(event, **({"reason": reason} if reason else {}))
        return run_handler(*follow_up) if follow_up else event

    lease.log_event("claimed")
    return run_handler(lease, HANDLERS[lease.kind])


def record_crash_with_retry(site: Site, lease: leases.Lease, stopping: threading.Event) -> str:
    """Count a failed attempt, and return the event to log."""
    status = _retry_on_outage(partial(leases.record_crash, site, lease), stopping)
    return "dropped" if status is None else "failed" if status == "failed" else "crashed"


def _record_failure(
    context: JobContext, error: Exception, elapsed_s: float, stopping: threading.Event
) -> tuple[str, str]:
    """Release, fail or retry the job according to `error`. Return the log event and its reason."""
    site, lease = context.site, context.lease

    def release(retry_delay: timedelta | None = None) -> bool:
        return _retry_on_outage(partial(leases.release_lease, site, lease, retry_delay), stopping)

    if isinstance(error, leases.LeaseLost):
        return "dropped", ""
    if isinstance(error, Interrupted):
        return "given_back" if release() else "dropped", ""
    if isinstance(error, DamagedBenchmark):
        release(_DAMAGE_RETRY_DELAY)
        return "blocked", str(error)
    outage = find_outage(error) or _find_storage_outage(site, error)
    if outage := outage or _find_gpu_outage(context, error):
        # The delay grows with the attempt's duration, so that retries do not occupy the worker.
        release(timedelta(seconds=max(_MIN_RETRY_DELAY_S, min(2 * elapsed_s, 600))))
        return "postponed", outage
    if (
        isinstance(error, DeviceFault)
        and context.has_resume_state
        and lease.attempt >= MAX_ATTEMPTS
    ):
        # Failing the run would delete its state, from which another GPU or the CPU can resume.
        release(_SAVED_RUN_RETRY_DELAY)
        return "postponed", str(error)
    # NotFound is retried, since a missing benchmark may be in the middle of being replaced.
    if isinstance(error, MotionboardError) and not isinstance(error, NotFound | DeviceFault):
        _retry_on_outage(partial(leases.record_failure, site, lease, error), stopping)
        return "refused" if isinstance(error, Refusal) else "failed", str(error)
    event = record_crash_with_retry(site, lease, stopping)
    if event != "dropped":
        _log.error("%s %d failed", type(lease.subject).__name__, lease.subject.id, exc_info=error)
    return event, f"{type(error).__name__}: {error}"


def find_outage(error: BaseException | None) -> str | None:
    """Describe the database or storage outage behind `error`, or return None.

    Causes are searched too, since file readers report a failing disk as a damaged file.
    """
    if error is None:
        return None
    if isinstance(error, DATABASE_OUTAGE_ERRORS):
        return f"The database failed: {getattr(error, 'orig', error)}"
    if isinstance(error, OSError):
        if error.errno in _STORAGE_OUTAGE_ERRNOS:
            return f"Storage failed: {error}"
    # A child's error arrives only as text. A MotionboardError may quote user input, so skip it.
    elif not isinstance(error, MotionboardError) and os.strerror(errno.ENOSPC) in str(error):
        return f"Storage failed: {error}"
    return find_outage(error.__cause__ or error.__context__)


def _find_gpu_outage(context: JobContext, error: Exception) -> str | None:
    if not isinstance(error, DeviceFault):
        return None
    needs_onnx = context.lease.kind != "training" and context.device != "auto"
    return str(error) if is_gpu_outage(error, context.device, needs_onnx=needs_onnx) else None


def _find_storage_outage(site: Site, error: Exception) -> str | None:
    is_unreachable = isinstance(error, OSError | NotFound) and not site.storage.is_in_use()
    return "The site's files cannot be reached." if is_unreachable else None


def _retry_on_outage[T](operation: Callable[[], T], stopping: threading.Event) -> T:
    """Retry `operation` during an outage, since an expired lease would count as an attempt."""
    while True:
        try:
            return operation()
        except Exception as error:
            if not find_outage(error) or stopping.wait(0.5):
                raise


@contextmanager
def _send_heartbeats(
    context: JobContext, stopping: threading.Event, on_stall: Callable[[], object]
) -> Iterator[None]:
    """Renew the lease, and set `context.stop` if it is lost or the worker is stopping."""
    finished = threading.Event()
    stall_timeout_s = _STALL_TIMEOUT_S if context.lease.queue == SCORE_QUEUE else math.inf

    def run() -> None:
        sent_at, is_failing = time.monotonic(), False
        while not finished.wait(_POLL_INTERVAL_S):
            if (now := time.monotonic()) - context.last_progress_at > stall_timeout_s:
                on_stall()
                return
            if stopping.is_set():
                context.stop.set()
            if now - sent_at < HEARTBEAT_INTERVAL_S:
                continue
            sent_at = now
            try:
                if not leases.renew_lease(context.site, context.lease, context.fraction_done):
                    context.stop.set()
                is_failing = False
            except Exception as error:
                if not is_failing:
                    _log.warning("A heartbeat was not recorded: %s", error)
                is_failing = True

    threading.Thread(target=run, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
