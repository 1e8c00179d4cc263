"""Measure the time from the upload of a code package to its score, less its forward passes."""

import runpy
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.measure import (
    measure_cpu_seconds,
    measure_seconds,
    print_result,
    wait_until_cpu_idle,
)
from benchmarks.stack import Installation
from motionboard import Client
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.formats.code_package import ENTRY_FILE
from motionboard.evaluator.leaks.causal_order import plan_processes
from motionboard.models.inference.code_predictor import CodePredictor
from motionboard.models.inference.predictor import roll_out
from motionboard.starter import write_starter

_TARGET_OVERHEAD_MS = 2000
_ROUND_COUNT = 3
_IDLE_INTERVAL_S = 1


def save_untrained_weights(package_directory: Path) -> Path:
    """Add weights to the starter package in `package_directory`, and return their directory."""
    network = runpy.run_path(str(package_directory / ENTRY_FILE))["Network"]()
    (checkpoint_directory := package_directory / "checkpoints").mkdir()
    torch.save(network.state_dict(), checkpoint_directory / "weights.pt")
    return checkpoint_directory


def measure_code_upload(benchmark: Benchmark, directory: Path, token: str) -> None:
    """Submit the starter package, which is written into `directory`, twice in each round."""
    entry = runpy.run_path(str(write_starter(directory, benchmark.name, benchmark.protocol)))
    checkpoint_directory = save_untrained_weights(directory)
    predictor = CodePredictor(entry["load_model"], checkpoint_directory, "cpu", benchmark.protocol)
    [batches] = plan_processes(benchmark)
    inputs = [np.stack([scene.observed[index] for scene, index in batch]) for batch in batches]
    # CPU time on one thread, since other processes would inflate the time that is subtracted.
    with threadpool_limits(1):
        started_at = time.thread_time()
        for batch in inputs:
            roll_out(predictor, batch, [[0]], benchmark.protocol.future)
        forward_ms = 1000 * (time.thread_time() - started_at)
    print_result("The model's forward passes", f"{forward_ms:,.0f} ms")
    with (
        Installation(benchmark.directory.parents[1]) as site,
        Client(site.url, token, progress=False) as client,
    ):
        server = site.start_server()

        def time_upload() -> tuple[float, float]:
            """Return the elapsed and the CPU seconds of one upload."""
            cpu_before_s = measure_cpu_seconds(server.pid) + time.thread_time()
            wall_s = measure_seconds(
                partial(client.submit, benchmark.name, directory, method="Timed")
            )
            return wall_s, measure_cpu_seconds(server.pid) + time.thread_time() - cpu_before_s

        durations: dict[str, list[tuple[float, float]]] = {
            "on an idle site": [],
            "straight after another": [],
        }
        for _ in range(_ROUND_COUNT):
            wait_until_cpu_idle(server.pid, _IDLE_INTERVAL_S)
            for case_durations in durations.values():
                case_durations.append(time_upload())
        server.terminate()
        server.wait()
    for case, case_durations in durations.items():
        wall_ms, cpu_ms = 1000 * np.median(case_durations, axis=0) - forward_ms
        print_result(
            f"The rest, {case}",
            f"{wall_ms:,.0f} ms, and {cpu_ms:,.0f} ms of CPU time",
            target_met=bool(wall_ms <= _TARGET_OVERHEAD_MS),
        )
