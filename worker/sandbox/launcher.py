"""Starts the sandbox's child processes, and keeps a spare one that has done its imports."""

import os
import select
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.inference_cost import Limits
from motionboard.worker.processes.spawn import start_child, stop_child
from motionboard.worker.sandbox.path_prefixes import remove_prefixes, split_partial_prefix

_READ_BYTES = 2**16
_DRAIN_TIMEOUT_S = 5

_spares_by_device: dict[str, ChildProcess] = {}
_replacement_lock = threading.Lock()


class OutputLog:
    """Drains the pipe `descriptor`, and keeps the last `max_bytes` in memory only."""

    def __init__(self, descriptor: int) -> None:
        self.max_bytes = Limits.log_kb * 1000
        self.on_output: Callable[[bytes], object] | None = None
        self.hidden_prefixes: list[bytes] = []
        self._tail = bytearray()
        self._reader = threading.Thread(target=self._read_pipe, args=(descriptor,), daemon=True)
        self._reader.start()

    def get_tail(self) -> str:
        return bytes(self._tail).decode(errors="replace")

    def wait_until_closed(self) -> None:
        self._reader.join(_DRAIN_TIMEOUT_S)

    def _read_pipe(self, descriptor: int) -> None:
        pending = b""
        with os.fdopen(descriptor, "rb", buffering=0) as pipe:
            while chunk := pipe.read(_READ_BYTES):
                output = remove_prefixes(pending + chunk, self.hidden_prefixes)
                output, pending = split_partial_prefix(output, self.hidden_prefixes)
                self._append_output(output)
        self._append_output(pending)

    def _append_output(self, output: bytes) -> None:
        self._tail += output
        del self._tail[: max(0, len(self._tail) - self.max_bytes)]
        if self.on_output:
            self.on_output(output)


class ChildProcess:
    """A process that runs `module`. It serves one model, and is killed on exit from the context."""

    def __init__(self, module: str, device: str) -> None:
        read_descriptor, write_descriptor = os.pipe()
        self.log = OutputLog(read_descriptor)
        with os.fdopen(write_descriptor, "wb") as stderr:
            self.process = start_child(module, stderr, device)
        assert self.process.stdin and self.process.stdout
        self.requests, self.responses = self.process.stdin, self.process.stdout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def kill(self) -> int:
        """Kill the process, wait for the end of its log, and return its exit status."""
        self.process.kill()
        status = self.process.wait()
        self.log.wait_until_closed()
        return status

    def close(self) -> None:
        with self.process:
            stop_child(self.process)
        self.log.wait_until_closed()


def prepare_spare(device: str) -> None:
    """Start a spare child for `device` unless one is waiting, and stop those of other devices.

    Linux kills a child that runs code when the thread that started it ends, so the calling thread
    must outlive the jobs.
    """
    with _replacement_lock:
        spare = _pop_live_spare(device)
        discard_spares()
        _spares_by_device[device] = spare or ChildProcess(f"{__package__}.spare_child", device)


def discard_spares() -> None:
    for device in list(_spares_by_device):
        if spare := _spares_by_device.pop(device, None):
            spare.close()


@contextmanager
def acquire_child(module: str, device: str) -> Iterator[ChildProcess]:
    """Yield the spare child, which serves torch weights and code, or else start `module`.

    The spare is replaced as soon as it has ended, so the next one's imports overlap with the rest
    of the job. They would distort the model's measured speed if they began earlier.
    """
    spare = _pop_live_spare(device)
    with spare or ChildProcess(module, device) as child:
        yield child
    if spare:
        # The job must not fail for this. The worker tries again later, and logs the error.
        with suppress(OSError, MotionboardError):
            prepare_spare(device)


def _pop_live_spare(device: str) -> ChildProcess | None:
    if not (spare := _spares_by_device.pop(device, None)):
        return None
    # A waiting child writes nothing, so an event on its pipe means that it has died.
    poller = select.poll()
    poller.register(spare.responses, select.POLLIN)
    if poller.poll(0):
        spare.close()
        return None
    return spare
