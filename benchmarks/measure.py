"""Timing and reporting."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import suppress

import psutil


def measure_seconds(operation: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    operation()
    return time.perf_counter() - start_time


def measure_medians_ms(*operations: Callable[[], object], repeats: int) -> list[float]:
    """Return each operation's median time after one warm-up. They alternate, to share any noise."""
    rounds = [[measure_seconds(operation) for operation in operations] for _ in range(repeats + 1)]
    return [1000 * statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def measure_cpu_seconds(pid: int) -> float:
    """Return the CPU time of process `pid` and its descendants, including those that have ended."""
    total_s, root = 0.0, psutil.Process(pid)
    for process in root, *root.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total_s += sum(process.cpu_times()[:4])
    return total_s


def wait_until_cpu_idle(pid: int, interval_s: float) -> None:
    """Block until `pid` and its descendants use under a tenth of a core for `interval_s`."""
    previous_s = -math.inf
    while (cpu_s := measure_cpu_seconds(pid)) - previous_s > interval_s / 10:
        previous_s = cpu_s
        time.sleep(interval_s)


def print_result(label: str, result: str, *, target_met: bool | None = None) -> None:
    suffix = {None: "", True: "  [target met]", False: "  [TARGET MISSED]"}[target_met]
    print(f"  {label:<46}{result}{suffix}", flush=True)
