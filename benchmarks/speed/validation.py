"""Compare the CPU time of `evaluate`, less the model's own, with a training epoch of Tandem."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import torch

from benchmarks.measure import print_result
from motionboard import evaluate
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Floats
from motionboard.models.registry import MODELS
from motionboard.models.trainer import Trainer

_TIMED_STEPS = 7


def _measure_cpu_seconds(operation: Callable[[], object]) -> float:
    started_at = time.process_time()
    operation()
    return time.process_time() - started_at


def measure_validation(benchmark: Benchmark) -> None:
    def repeat_last_pose(observed: Floats) -> Floats:
        """Return a view, so that the model takes no time."""
        return np.broadcast_to(observed[:, :, -1:], observed.shape)

    run = partial(evaluate, benchmark.name, repeat_last_pose, home=benchmark.directory.parents[1])
    first_s, *later_s = (_measure_cpu_seconds(run) for _ in range(6))
    tandem = MODELS["tandem"]
    trainer = Trainer(tandem, tandem.merge_hyperparameters({}), 0, benchmark, torch.device("cpu"))
    batches = trainer.stage.batches.list_batches(0, 0)
    epoch_s = len(batches) * median(
        _measure_cpu_seconds(partial(trainer.run_step, batch)) for batch in batches[:_TIMED_STEPS]
    )
    fraction = median(later_s) / epoch_s
    print_result(
        f"evaluate, {benchmark.window_counts['validation']:,} windows",
        f"{1000 * median(later_s):.0f} ms, and {1000 * first_s:.0f} at first; "
        f"{fraction:.1%} of an epoch of {epoch_s:.1f} s",
        target_met=fraction < 0.05,
    )
