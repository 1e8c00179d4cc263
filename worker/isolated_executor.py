"""Runs a job's retries in a subprocess, so that a crash cannot kill the worker."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from motionboard.store import logging_config
from motionboard.store.jobs import leases
from motionboard.store.settings import Settings
from motionboard.store.site import Site
from motionboard.worker.executor import HEARTBEAT_INTERVAL_S, record_crash_with_retry, run_attempt
from motionboard.worker.processes.supervisor import stop_with_parent

# -P keeps the untrusted working directory off the import path.
_CHILD_COMMAND = (sys.executable, "-P", "-m", "motionboard.worker.isolated_executor")


class AttemptRequest(NamedTuple):
    settings: Settings
    lease: leases.Lease
    device: str


def run_in_subprocess(
    site: Site, lease: leases.Lease, stopping: threading.Event, device: str
) -> None:
    child = subprocess.Popen(_CHILD_COMMAND, stdin=subprocess.PIPE, bufsize=0, process_group=0)
    with child:
        assert child.stdin
        with suppress(BrokenPipeError):
            child.stdin.write(pickle.dumps(AttemptRequest(site.settings, lease, device)))
        while child.returncode is None:
            if stopping.is_set():
                child.terminate()
            # The child sends heartbeats only after its imports. It also logs their failures.
            with suppress(Exception):
                leases.renew_lease(site, lease)
            with suppress(subprocess.TimeoutExpired):
                child.wait(HEARTBEAT_INTERVAL_S)
    if stopping.is_set():
        leases.release_lease(site, lease)
    elif child.returncode:
        reason = f"The subprocess exited with status {child.returncode}."
        lease.log_event(record_crash_with_retry(site, lease, stopping), reason=reason)


def main() -> None:
    # When memory runs out, Linux then kills this process and not the worker.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    request: AttemptRequest = pickle.load(sys.stdin.buffer)
    logging_config.configure_logging(request.settings)
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    stop_with_parent()
    site = Site(request.settings)
    run_attempt(site, request.lease, stopping, request.device, on_stall=lambda: os._exit(1))


if __name__ == "__main__":
    main()
