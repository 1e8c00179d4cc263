"""Time GJPE, AJPE and RFDE against a loop over windows, and time scoring without a server."""

from collections.abc import Callable
from functools import partial

import numpy as np

import motionboard
from benchmarks import reference_metrics
from benchmarks.measure import measure_medians_ms, print_result
from benchmarks.stack import Installation
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.multi_person.metrics import compute_pose_errors
from motionboard.evaluator.protocol import Floats


def measure_metrics(benchmark: Benchmark, installation: Installation) -> None:
    sample = np.load(benchmark.sample_path)
    pairs = [(sample[name], scene.future) for name, scene in benchmark.scenes.items()]

    def compute_all_scenes(compute_errors: Callable[[Floats, Floats], object]) -> None:
        for pair in pairs:
            compute_errors(*pair)

    vectorised_ms, loop_ms = measure_medians_ms(
        partial(compute_all_scenes, partial(compute_pose_errors, protocol=benchmark.protocol)),
        partial(compute_all_scenes, reference_metrics.compute_pose_errors_by_window),
        repeats=7,
    )
    window_count = benchmark.window_counts["test"]
    summary = (
        f"{vectorised_ms / window_count:.4f} ms a window; "
        f"loop {loop_ms / window_count:.3f}; {loop_ms / vectorised_ms:.0f}× faster"
    )
    print_result("Pose errors", summary, target_met=loop_ms / vectorised_ms >= 10)

    function_ms, command_ms = measure_medians_ms(
        lambda: motionboard.score(benchmark.name, benchmark.sample_path, home=installation.home),
        lambda: installation.run_command(
            "score", benchmark.name, benchmark.sample_path
        ).check_returncode(),
        repeats=5,
    )
    print_result("motionboard.score, with every check", f"{function_ms:.0f} ms")
    print_result("motionboard score, from a shell", f"{command_ms:.0f} ms")
