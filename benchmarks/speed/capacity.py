"""Measure queue throughput with one and two workers, and a leaderboard's rate during uploads."""

import itertools
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime

import psutil

from benchmarks.measure import print_result
from benchmarks.speed.load_test import run_load_test
from benchmarks.stack import Installation, kill_process_group
from motionboard import Client
from motionboard.evaluator.benchmark import Benchmark

_SUBMISSION_COUNT = 100
_LOAD_DURATION_S = 8


def measure_throughput(benchmark: Benchmark, site: Installation, token: str) -> None:
    """Time submissions until their scores and analyses are stored. `site` must have no worker."""
    with Client(site.url, token, progress=False) as client:

        def submit(number: int) -> int:
            queued = client.submit(
                benchmark.name, benchmark.sample_path, method=f"M{number}", wait=False
            )
            return int(queued["id"])

        for worker_count in 1, 2:
            workers = [site.start_worker() for _ in range(worker_count)]
            for number in range(10):
                submit(number)
            site.wait_until_idle()
            time.sleep(3)
            for worker in workers:
                worker.send_signal(signal.SIGSTOP)
            with _measure_times() as upload_times, ThreadPoolExecutor(4) as pool:
                queued = list(pool.map(submit, range(_SUBMISSION_COUNT)))
            with _measure_times() as worker_times:
                start_time = datetime.now(UTC)
                for worker in workers:
                    worker.send_signal(signal.SIGCONT)
                site.wait_until_idle()
            memory = max(psutil.Process(worker.pid).memory_info().rss for worker in workers)
            last = max(client.submission(id)["provenance"]["created_at"] for id in queued)
            scoring_s = (datetime.fromisoformat(last) - start_time).total_seconds()
            print_result("Uploads accepted, four at a time", _format_throughput(*upload_times))
            print_result(
                f"Workers: {worker_count}. Scores", f"{_SUBMISSION_COUNT / scoring_s:.1f} a second"
            )
            print_result(
                "  with their analyses",
                f"{_format_throughput(*worker_times)}; {memory / 1e6:.0f} MB a worker",
            )
            for worker in workers:
                kill_process_group(worker)
    stored_bytes = sum(
        path.stat().st_size for path in site.home.glob("[sm]*/*/*") if path.is_file()
    )
    print_result(
        "Stored files per submission", f"{stored_bytes / (2 * _SUBMISSION_COUNT + 20) / 1e6:.1f} MB"
    )


def measure_busy_board(benchmark: Benchmark, site: Installation, token: str) -> None:
    paths = {
        "API": (f"/api/v1/benchmarks/{benchmark.name}/leaderboard", ""),
        "page": (f"/benchmarks/{benchmark.name}", ""),
        "page, logged in": (f"/benchmarks/{benchmark.name}", token),
    }
    run_load_test(site.port, paths["page"][0], seconds=1)
    with _upload_continuously(benchmark, site, token) as scores:
        health_rate = run_load_test(site.port, "/healthz", seconds=_LOAD_DURATION_S).rate
        for name, (path, request_token) in paths.items():
            before = len(scores)
            rate, p99_ms = run_load_test(site.port, path, request_token, _LOAD_DURATION_S)
            summary = (
                f"{rate:,.0f} a second, 99% within {p99_ms:.0f} ms; {rate / health_rate:.2f} of "
                f"/healthz; {(len(scores) - before) / _LOAD_DURATION_S:.1f} new scores a second"
            )
            print_result(f"Leaderboard {name}", summary, target_met=rate >= health_rate / 4)


@contextmanager
def _upload_continuously(
    benchmark: Benchmark, site: Installation, token: str
) -> Iterator[list[int]]:
    """Upload whenever the last upload is scored. Yield the growing list of scored IDs."""
    stop_event, scored = threading.Event(), list[int]()

    def upload_until_stopped() -> None:
        with Client(site.url, token, progress=False) as client:
            for number in itertools.takewhile(lambda _: not stop_event.is_set(), itertools.count()):
                submission = client.submit(
                    benchmark.name, benchmark.sample_path, method=f"New {number}"
                )
                scored.append(submission["id"])

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(upload_until_stopped)
        try:
            yield scored
        finally:
            stop_event.set()
        future.result()


@contextmanager
def _measure_times() -> Iterator[list[float]]:
    """Yield a list that receives the wall seconds and the CPU seconds of all other processes."""

    def read_times() -> list[float]:
        machine = psutil.cpu_times()
        busy = machine.user + machine.system + machine.softirq
        return [time.perf_counter(), busy - time.process_time()]

    elapsed, before = list[float](), read_times()
    yield elapsed
    elapsed += [after - earlier for after, earlier in zip(read_times(), before, strict=True)]


def _format_throughput(seconds: float, cpu_seconds: float) -> str:
    return (
        f"{_SUBMISSION_COUNT / seconds:.1f} a second, "
        f"{1000 * cpu_seconds / _SUBMISSION_COUNT:.0f} ms of CPU each"
    )
