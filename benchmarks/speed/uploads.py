"""Measure the latency from an upload to its score, and the job rate of a full queue."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import httpx2
import numpy as np

from benchmarks import reference_metrics
from benchmarks.measure import measure_medians_ms, print_result
from benchmarks.stack import (
    Installation,
    find_free_port,
    is_responding,
    kill_process_group,
    wait_until,
)
from motionboard import Client
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.scoring import warm_caches
from motionboard.store.settings import Settings
from motionboard.store.site import Site
from motionboard.store.tables import SCORE_QUEUE
from motionboard.worker.runner import drain_queue

_SUBMISSION_COUNT = 20


@contextmanager
def start_bare_uploader(
    site: Installation, received_path: Path
) -> Iterator[Callable[[Path], None]]:
    """Yield a function that sends a file to a server which only writes it to `received_path`."""
    port, script = find_free_port(), str(Path(__file__).with_name("bare_upload_server.py"))
    server = site.spawn_process([sys.executable, script, str(port), str(received_path)])
    wait_until(lambda: is_responding(f"http://127.0.0.1:{port}"))

    def upload(path: Path) -> None:
        with path.open("rb") as file:
            http.post("/", content=iter(partial(file.read, 2**20), b"")).raise_for_status()

    with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as http:
        yield upload
    kill_process_group(server)


def measure_latency(benchmark: Benchmark, site: Installation, token: str) -> None:
    received_path = site.home.with_name("bare.npz")
    scenes = benchmark.scenes
    repeats = 15 if benchmark.sample_path.stat().st_size < 50_000_000 else 5
    references = {
        name: reference_metrics.compute_reference_spectra(scene.windows)
        for name, scene in scenes.items()
    }

    def score_naively() -> None:
        with np.load(received_path) as arrays:
            for name, scene in scenes.items():
                reference_metrics.score_scene(arrays[name], scene.future, references[name])

    with (
        start_bare_uploader(site, received_path) as send,
        Client(site.url, token, progress=False) as client,
    ):
        submit = partial(client.submit, benchmark.name, benchmark.sample_path, method="Timed")
        bare_upload = partial(send, benchmark.sample_path)
        # The analysis that follows each score must not slow down the baseline.
        submit_ms, _, upload_ms, scoring_ms = measure_medians_ms(
            submit, site.wait_until_idle, bare_upload, score_naively, repeats=repeats
        )
    ratio = submit_ms / (upload_ms + scoring_ms)
    summary = (
        f"{submit_ms:.0f} ms; "
        f"bare upload {upload_ms:.0f} + plain scoring {scoring_ms:.0f}; {ratio:.2f}×"
    )
    print_result("Upload to readable score", summary, target_met=ratio <= 2)

    arguments = (
        "submit",
        benchmark.name,
        benchmark.sample_path,
        "--method",
        "Timed",
        "--server",
        site.url,
    )
    [command_ms] = measure_medians_ms(
        lambda: site.run_command(*arguments, token=token).check_returncode(), repeats=3
    )
    print_result("motionboard submit, from a shell", f"{command_ms:.0f} ms")


def measure_queue(benchmark: Benchmark, site: Installation, token: str) -> None:
    """Compare a worker's job rate with that of a plain loop. `site` must have no worker."""
    local_site = Site(Settings.model_validate(site.settings))
    with Client(site.url, token, progress=False) as client:
        submit = partial(client.submit, benchmark.name, benchmark.sample_path, method="Queued")

        def measure_job_interval_ms(process_queue: Callable[[], object]) -> float:
            queued = [submit(wait=False)["id"] for _ in range(_SUBMISSION_COUNT)]
            start_time = datetime.now(UTC)
            process_queue()
            # Poll rarely, so that polling takes no CPU time from the worker.
            while client.submission(queued[-1])["status"] == "queued":
                time.sleep(0.5)
            end_time = max(
                client.wait(submission_id)["provenance"]["created_at"] for submission_id in queued
            )
            return (
                1000
                * (datetime.fromisoformat(end_time) - start_time).total_seconds()
                / _SUBMISSION_COUNT
            )

        worker = site.start_worker()
        submit()
        site.wait_until_idle()
        warm_caches(benchmark)
        # A worker that has just started is still preparing the other benchmarks.
        time.sleep(3)
        worker.send_signal(signal.SIGSTOP)
        loop_ms = measure_job_interval_ms(partial(drain_queue, local_site, SCORE_QUEUE))
        worker_ms = measure_job_interval_ms(partial(worker.send_signal, signal.SIGCONT))
        site.wait_until_idle()
    kill_process_group(worker)
    local_site.engine.dispose()
    print_result(
        "Queued jobs",
        f"one every {worker_ms:.0f} ms; in a plain loop {loop_ms:.0f}",
        target_met=worker_ms <= loop_ms,
    )
