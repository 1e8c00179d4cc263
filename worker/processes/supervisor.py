"""Supervises the processes of `serve`: restarts them when they die, and stops them with it."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

# -P keeps the untrusted working directory off the import path.
_MOTIONBOARD_COMMAND = (sys.executable, "-P", "-m", "motionboard")
_RESTART_DELAY_S = 1
_SHUTDOWN_TIMEOUT_S = 25

_log = logging.getLogger(__name__)


@contextmanager
def supervise_processes(
    commands: Sequence[Sequence[str]], sockets: Sequence[int] = ()
) -> Iterator[None]:
    """Keep one process running for each of the `motionboard` `commands`, passing it `sockets`."""
    stopping, start_lock = threading.Event(), threading.Lock()

    def start(command: Sequence[str]) -> subprocess.Popen[bytes]:
        # In a new session, so that Ctrl-C reaches only the server, which stops it gracefully.
        return subprocess.Popen(
            [*_MOTIONBOARD_COMMAND, *command],
            stdin=subprocess.PIPE,
            pass_fds=sockets,
            start_new_session=True,
        )

    def supervise(index: int, command: Sequence[str]) -> None:
        while True:
            status = children[index].wait()
            time.sleep(_RESTART_DELAY_S)
            with start_lock:
                if stopping.is_set():
                    return
                _log.warning("`%s` ended with status %d; starting another", command[0], status)
                # If memory or file descriptors are exhausted, the next iteration retries.
                with suppress(OSError):
                    children[index] = start(command)

    children = [start(command) for command in commands]
    for index, command in enumerate(commands):
        threading.Thread(target=supervise, args=(index, command), daemon=True).start()
    try:
        yield
    finally:
        with start_lock:
            stopping.set()
        _stop_children(children)


def stop_with_parent() -> None:
    """Terminate this child when its stdin closes, which happens however the parent exits."""

    def wait_for_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_SHUTDOWN_TIMEOUT_S)
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def _stop_children(children: Sequence[subprocess.Popen[bytes]]) -> None:
    for child in children:
        child.terminate()
    deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_S
    for child in children:
        try:
            child.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            child.kill()
