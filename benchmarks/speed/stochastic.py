"""Time the seven stochastic metrics on a file of Human3.6M's size against a naive loop."""

import math
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from numpy.lib.format import open_memmap

from benchmarks import reference_stochastic
from benchmarks.measure import measure_medians_ms, measure_seconds, print_result
from benchmarks.stack import MOTIONBOARD_EXECUTABLE, Installation
from motionboard import Client, score
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import OVERALL
from motionboard.evaluator.registry import PRESETS
from motionboard.evaluator.scoring import warm_caches
from motionboard.evaluator.stochastic.neighbours import load_references
from motionboard.evaluator.synthetic.archive import write_archive

FULL_WINDOW_COUNT = 5168
_LOOPED_WINDOWS = 40


def generate_benchmark(home: Path, name: str, window_count: int) -> tuple[Benchmark, Path]:
    """Return a benchmark of at least `window_count` windows, and a file of 50 samples for each."""
    archive, recording_count = home.with_name(f"{name}.npz"), 10
    frames = 125 + 25 * math.ceil(window_count / (2 * 3 * recording_count))
    write_archive(
        archive, "h36m", recordings_per_action=recording_count, test_frames=frames, seed=7
    )
    start_time = time.perf_counter()
    benchmark = PRESETS["h36m"].import_dataset(
        archive, home, name, origin="synthetic", sealed=False
    )
    print_result(f"Import of {name}", f"{time.perf_counter() - start_time:.1f} s")
    with np.load(benchmark.get_download_path("train")) as training:
        displacements = training[f"{OVERALL}.future"] - training[OVERALL][:, -1:]
    scene, generator = benchmark.scenes[OVERALL], np.random.default_rng(0)
    file = home.with_name(f"{name}.npy")
    predictions = open_memmap(file, "w+", np.float32, scene.prediction_shape)
    for index, observed in enumerate(scene.observed):
        predictions[index] = (
            observed[-1] + displacements[generator.integers(len(displacements), size=50)]
        )
    predictions.flush()
    return benchmark, file


def measure_metrics(benchmark: Benchmark, file: Path, site: Installation) -> None:
    scene, predictions = benchmark.scenes[OVERALL], np.load(file, mmap_mode="r")
    neighbours = load_references(scene.file).neighbours
    indices = np.linspace(0, len(scene) - 1, _LOOPED_WINDOWS).astype(int)

    def run_loop() -> None:
        for index in indices:
            reference_stochastic.score_window(
                predictions[index], scene.future[index], scene.future[neighbours[index]]
            )
            reference_stochastic.compute_speeds(predictions[index])

    scoring = partial(score, benchmark.name, file, home=site.home)
    if is_full_size := len(scene) >= FULL_WINDOW_COUNT:
        warm_caches(benchmark)
        vectorised_ms, loop_ms = (1000 * measure_seconds(each) for each in (scoring, run_loop))
    else:
        vectorised_ms, loop_ms = measure_medians_ms(scoring, run_loop, repeats=5)
    vectorised_ms, loop_ms = vectorised_ms / len(scene), loop_ms / len(indices)
    sizes = neighbours.sum(axis=1)
    counts = f"{sizes.mean():.0f} neighbours, and {sizes[indices].mean():.0f} in the loop"
    summary = (
        f"{vectorised_ms:.2f} ms a window; loop {loop_ms:.0f}; "
        f"{loop_ms / vectorised_ms:.0f}× faster; {counts}"
    )
    print_result(
        "Seven metrics, with every check",
        summary,
        target_met=loop_ms / vectorised_ms >= (40 if is_full_size else 20),
    )

    start_time, command = (
        time.perf_counter(),
        [MOTIONBOARD_EXECUTABLE, "score", benchmark.name, str(file)],
    )
    with subprocess.Popen(command, env=site.environment, stdout=subprocess.DEVNULL) as process:
        peak = _measure_peak_private_mb(process)
    summary = f"{time.perf_counter() - start_time:.1f} s; {peak:.0f} MB excluding mapped files"
    print_result(
        "motionboard score, from a shell",
        summary,
        target_met=peak < 1000 and process.returncode == 0,
    )


def measure_first_visit(benchmark: Benchmark, site: Installation) -> None:
    with Client(site.url, progress=False) as client:
        elapsed_s = measure_seconds(partial(client.leaderboard, benchmark.name))
    print_result("First visit to its board", f"{elapsed_s:.1f} s")


def measure_whole_job(benchmark: Benchmark, file: Path, site: Installation, token: str) -> None:
    with Client(site.url, token, progress=False) as client:
        start_time = time.perf_counter()
        submission_id = client.submit(benchmark.name, file, method="Whole", wait=False)["id"]
        uploaded = time.perf_counter()
        client.wait(submission_id)
        scored = time.perf_counter()
        client.call("GET", f"/submissions/{submission_id}/analysis?wait=60")
    summary = f"upload {uploaded - start_time:.1f} s, scores {scored - uploaded:.1f} s later"
    print_result(
        "Client.submit, end to end", f"{summary}, viewer {time.perf_counter() - scored:.1f} s later"
    )


def _measure_peak_private_mb(process: subprocess.Popen[bytes]) -> float:
    peak, monitored = 0, psutil.Process(process.pid)
    while process.poll() is None:
        memory = monitored.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.05)
    return peak / 1e6
