"""Enforces a child process's limits on time, memory, threads and disk from the parent."""

import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import Popen

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.code_package import MAX_FILE_COUNT
from motionboard.evaluator.inference_cost import Limits
from motionboard.models.device_faults import DeviceFault
from motionboard.worker.processes.spawn import Interrupted

_STARTUP_TIMEOUT_S = 300.0
_POLL_INTERVAL_S = 0.05
# Time spent waiting for a core is not charged, until wall time is this multiple of the limit.
_MAX_WALL_TIME_FACTOR = 10
# Host memory for CUDA's own libraries, which does not count against the model's limit.
_CUDA_LIBRARIES_MB = 3000
# Libraries start several pools of threads, most of which are idle.
_MAX_THREADS_PER_CORE, _MAX_EXTRA_THREADS = 8, 64
_DISK_POLL_INTERVAL_S = 0.2
# The files and directories of the package, and as many that its code writes.
_MAX_ENTRY_COUNT = 3 * MAX_FILE_COUNT


class LimitRefusal(Refusal):
    """The child exceeded a limit. It cannot choose any text of the message."""


class Watchdog:
    """`directories` are those in which a child that runs code can write."""

    def __init__(
        self,
        child: Popen[bytes],
        limits: Limits,
        stop: threading.Event | None,
        directories: Sequence[Path] = (),
    ) -> None:
        self.kill_reason: Exception | None = None
        self.uses_gpu = False
        self._timeout_error: Exception | None = None
        self._child, self._limits, self._stop = child, limits, stop
        self._used_s, self._allowed_s = 0.0, _STARTUP_TIMEOUT_S
        self._deadline = math.inf
        self._phase = "during loading and warm-up"
        self._directories = directories
        self._max_disk_bytes = sum(_iter_file_sizes(directories)) + limits.disk_mb * 10**6
        self._next_disk_poll_at = 0.0 if directories else math.inf
        threading.Thread(target=self._enforce_limits, daemon=True).start()

    def allow_loading(self) -> None:
        self._allowed_s = self._used_s + self._limits.loading_seconds

    def allow_batch(self, window_count: int) -> None:
        """Like `allow_windows`, but time that earlier batches did not use is not carried over."""
        self._phase = "on the windows"
        self._allowed_s = self._used_s + window_count * self._limits.seconds_per_window

    def set_timeout(self, seconds: float, error: Exception, *, wall_clock: bool = False) -> None:
        """Replace the time limit. With `wall_clock`, time spent waiting for a core is charged."""
        self._timeout_error = error
        self._allowed_s = math.inf if wall_clock else self._used_s + seconds
        self._deadline = time.monotonic() + seconds if wall_clock else math.inf

    def disable_timeout(self) -> None:
        self._allowed_s = math.inf

    def attribute_timeouts_to_gpu(self) -> None:
        """Built-in weights cannot loop, so only a busy or hung GPU makes them exceed the limit."""
        self._timeout_error = DeviceFault("The GPU did not finish within the model's time limit.")

    def allow_windows(self, count: int) -> None:
        self._phase = "on the windows"
        self._allowed_s += count * self._limits.seconds_per_window

    def build_memory_error(self) -> Refusal:
        return LimitRefusal.from_mismatch(
            "The model ran out of memory",
            expected=f"at most {self._limits.memory_mb:,} MB",
            fix="Look for a tensor that is far larger than it should be",
        )

    def _build_timeout_error(self) -> Refusal:
        return LimitRefusal.from_mismatch(
            f"The model ran past its time limit {self._phase}",
            expected=f"at most {self._limits.loading_seconds:g} s to load, and then "
            f"{self._limits.seconds_per_window:g} s a window",
            fix="Look for an endless loop or a large fixed batch, or ask the host for more time"
            + (
                ""
                if self._directories
                else ". Built-in weights that an admin submits have no time limit"
            ),
        )

    def _enforce_limits(self) -> None:
        # A worker without the models extra still imports this module.
        import psutil

        started_at = time.monotonic()
        max_threads = _MAX_THREADS_PER_CORE * self._limits.thread_count + _MAX_EXTRA_THREADS
        with suppress(psutil.Error):
            process = psutil.Process(self._child.pid)
            # A process whose main thread has exited shows no memory, although its others may run.
            while self._child.returncode is None and process.status() != psutil.STATUS_ZOMBIE:
                wall_s, cpu_s = time.monotonic() - started_at, sum(process.cpu_times()[:2])
                self._used_s = max(min(wall_s, cpu_s), wall_s / _MAX_WALL_TIME_FACTOR)
                overhead_mb = _CUDA_LIBRARIES_MB if self.uses_gpu else 0
                memory_limit_mb = self._limits.memory_mb + overhead_mb
                if self._stop and self._stop.is_set():
                    self.kill_reason = Interrupted()
                elif process.memory_info().rss > memory_limit_mb * 10**6:
                    self.kill_reason = self.build_memory_error()
                elif self._used_s > self._allowed_s or time.monotonic() > self._deadline:
                    self.kill_reason = self._timeout_error or self._build_timeout_error()
                elif self._directories and process.num_threads() > max_threads:
                    self.kill_reason = LimitRefusal.from_mismatch(
                        "The code started too many threads",
                        expected=f"at most {max_threads}",
                        fix=f"Use a pool of {self._limits.thread_count}",
                    )
                elif self._exceeds_disk_limit():
                    self.kill_reason = LimitRefusal.from_mismatch(
                        "The code exceeded its limit on disk space",
                        expected=f"at most {self._limits.disk_mb:,} MB in {MAX_FILE_COUNT:,} "
                        "files, in readable directories",
                        fix="Overwrite a checkpoint instead of keeping one for each epoch",
                    )
                if self.kill_reason:
                    break
                time.sleep(_POLL_INTERVAL_S)
        self._child.kill()

    def _exceeds_disk_limit(self) -> bool:
        if time.monotonic() < self._next_disk_poll_at:
            return False
        try:
            total_bytes = sum(_iter_file_sizes(self._directories))
        except OSError:
            return True
        self._next_disk_poll_at = time.monotonic() + _DISK_POLL_INTERVAL_S
        return total_bytes + _measure_deleted_files(self._child.pid) > self._max_disk_bytes


def _iter_file_sizes(directories: Sequence[Path]) -> Iterator[int]:
    """Yield the size of each entry below `directories`. Raise `OSError` if that fails."""
    pending, entry_count = list(map(str, directories)), 0
    while pending:
        # The child may delete or replace any entry meanwhile.
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if (entry_count := entry_count + 1) > _MAX_ENTRY_COUNT:
                    raise OSError(f"There are more than {_MAX_ENTRY_COUNT} entries.")
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                with suppress(FileNotFoundError):
                    yield entry.stat(follow_symlinks=False).st_size


def _measure_deleted_files(pid: int) -> int:
    """Return the bytes in the deleted files that the process `pid` holds open."""
    sizes_by_inode = {}
    for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
        with suppress(OSError):
            if not (status := descriptor.stat()).st_nlink:
                sizes_by_inode[status.st_ino] = status.st_size
    return sum(sizes_by_inode.values())
