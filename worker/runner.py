"""Leases jobs one after another and passes each to an executor."""

import threading
import time

from motionboard.evaluator.errors import MotionboardError
from motionboard.store.jobs import leases
from motionboard.store.jobs import queue as job_queue
from motionboard.store.site import Site
from motionboard.worker.executor import run_attempt
from motionboard.worker.isolated_executor import run_in_subprocess

_held_leases: dict[str, leases.Lease] = {}


def drain_queue(
    site: Site,
    queue: str,
    stopping: threading.Event | None = None,
    device: str = "auto",
    *,
    short_only: bool = False,
) -> None:
    """Run the jobs in `queue`, oldest first, until none is due."""
    if not site.storage.is_in_use():
        return
    stopping = stopping or threading.Event()
    while not stopping.is_set():
        if (lease := leases.acquire_next_lease(site, queue, short_only=short_only)) is None:
            return
        _held_leases[lease.token] = lease
        try:
            # The first attempt may have killed a worker. Training always runs in a child.
            # An import would hold the interpreter's lock, and its memory, against scoring.
            if lease.kind == "import" or (lease.attempt > 1 and lease.kind != "training"):
                run_in_subprocess(site, lease, stopping, device)
            elif run_attempt(site, lease, stopping, device) == "postponed":
                return
        finally:
            del _held_leases[lease.token]


def release_held_leases(site: Site) -> None:
    """Release the leases of jobs that did not stop before the worker's shutdown timeout."""
    for lease in list(_held_leases.values()):
        if leases.release_lease(site, lease):
            lease.log_event("given_back")


def run_job_inline(site: Site, subject: job_queue.Subject, device: str = "auto") -> None:
    """Run the job of `subject` in this process, or wait for the worker that holds its lease."""
    while job_queue.is_pending(site, subject):
        if lease := leases.acquire_lease(site, subject):
            if run_attempt(site, lease, device=device) == "blocked":
                raise MotionboardError(
                    f"The benchmark is damaged; see `motionboard doctor`. {type(subject).__name__} "
                    f"{subject.id} stays queued, and a worker runs it after the repair."
                )
        else:
            time.sleep(0.05)
            leases.recover_expired_leases(site)
