"""Compare a large upload's rate with a bare streamed write, and measure its added memory."""

import os
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.measure import measure_seconds, print_result
from benchmarks.speed.uploads import start_bare_uploader
from benchmarks.stack import Installation
from motionboard import Client
from motionboard.evaluator.benchmark import Benchmark

_ROUNDS = 3


def measure_large_upload(benchmark: Benchmark, site: Installation, token: str, file: Path) -> None:
    """Upload `file` and cancel it, to free the disk. `site` must have no worker to take a core."""
    received_path = site.home.with_name("bare.npy")
    upload_times, bare_times, synced_times = [], [], []
    # A board's first request scores its parameter-free baselines, which must not be timed.
    with Client(site.url, token) as client:
        client.leaderboard(benchmark.name)
    with (
        start_bare_uploader(site, received_path) as bare_upload,
        Client(site.url, token, progress=False) as client,
        _track_memory_growth_mb(psutil.Process(), _find_server_process(site)) as growth,
    ):
        for _ in range(_ROUNDS):
            os.sync()
            bare_times.append(measure_seconds(lambda: bare_upload(file)))
            synced_times.append(bare_times[-1] + measure_seconds(os.sync))
            received_path.unlink()
            os.sync()
            start_time = time.perf_counter()
            submission = client.submit(benchmark.name, file, method="Large", wait=False)
            upload_times.append(time.perf_counter() - start_time)
            client.call("POST", f"/submissions/{submission['id']}/cancel")
    size_mb = file.stat().st_size / 1e6
    rate, bare_rate, synced_rate = (
        size_mb / statistics.median(s) for s in (upload_times, bare_times, synced_times)
    )
    summary = f"{rate:.0f} MB/s; bare write {bare_rate:.0f}; {rate / bare_rate:.0%}"
    print_result(f"Upload of {size_mb:,.0f} MB", summary, target_met=rate >= 0.7 * bare_rate)
    print_result(
        "  against the bare write with a sync",
        f"{synced_rate:.0f} MB/s; {rate / synced_rate:.0%}",
    )
    summary = "client {:.0f} MB; server {:.0f} MB".format(*growth)
    print_result("  added memory", summary, target_met=max(growth) < 100)


def _find_server_process(site: Installation) -> psutil.Process:
    listening = (c for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN)
    return psutil.Process(next(c.pid for c in listening if c.laddr and c.laddr.port == site.port))


@contextmanager
def _track_memory_growth_mb(*processes: psutil.Process) -> Iterator[list[float]]:
    """Yield a list that is updated with each process's peak memory growth."""
    before = [process.memory_info().rss for process in processes]
    growth, stop_event = [0.0] * len(processes), threading.Event()

    def sample_memory() -> None:
        while not stop_event.wait(0.05):
            for index, process in enumerate(processes):
                growth[index] = max(
                    growth[index], (process.memory_info().rss - before[index]) / 1e6
                )

    threading.Thread(target=sample_memory, daemon=True).start()
    try:
        yield growth
    finally:
        stop_event.set()
