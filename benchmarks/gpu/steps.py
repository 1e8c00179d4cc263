"""Trains and runs each model with and without CUDA graphs, and compares it with the CPU.

Capture is observed and prevented at `torch.cuda.CUDAGraph`, so the result does not rest on what the
trainer reports, and the eager timing also tests the fallback after a failed capture.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import Mock, patch

import numpy as np
import torch
from torch.cuda import CUDAGraph

from benchmarks.gpu.checklist import Checklist
from benchmarks.measure import measure_medians_ms, print_result
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.protocol import Floats
from motionboard.models.inference.torch_predictor import load_predictor
from motionboard.models.registry import MODELS, ModelSpec, get_model
from motionboard.models.run_config import DEFAULT_SEED
from motionboard.models.settings import Hyperparameters
from motionboard.models.trainer import Trainer

_OUTPUT_TOLERANCE_M = 1e-4
_TIMED_STEPS, _TIMED_WINDOWS = 8, 8
# One window takes many seconds on a CPU, so only the `.small` variant is compared.
_TOO_SLOW_FOR_CPU = {"humanmac"}


class Timing(NamedTuple):
    median_ms: float
    is_captured: bool


@contextmanager
def record_replays() -> Iterator[Mock]:
    """Record calls of `CUDAGraph.replay`. Enter it before capture, which may bind that method."""
    with patch.object(CUDAGraph, "replay", autospec=True, side_effect=CUDAGraph.replay) as replay:
        yield replay


def measure_timing(operation: Callable[[], object], replay: Mock, *, repeats: int) -> Timing:
    """Time `operation`, which must wait for the device, and detect whether it replays a graph."""
    [median_ms] = measure_medians_ms(operation, repeats=repeats)
    # Earlier calls may have replayed a graph that was then rejected.
    previous_count = replay.call_count
    operation()
    return Timing(median_ms, replay.call_count > previous_count)


def check_model(
    name: str, benchmarks: Sequence[Benchmark], device: torch.device, checklist: Checklist
) -> None:
    """Check the model `name` on the first of `benchmarks` that it supports."""
    model, is_tiny = get_model(name), device.type == "cpu"
    if is_tiny:
        model = MODELS.get(f"{name}.small", model)
    benchmark = next(b for b in benchmarks if model.find_network_protocol(b.protocol))
    step_count, repeats = (1, 1) if is_tiny else (_TIMED_STEPS, 3)
    hyperparameters = _shorten_training(model, benchmark, step_count)
    observed = np.array(next(iter(benchmark.scenes.values())).observed[:_TIMED_WINDOWS])
    seeds = [[index] for index in range(len(observed))]

    def measure_model(weights: NamedFile) -> tuple[Timing, Timing, Floats]:
        """Return the timings of one step of the last stage and of one window, and predictions."""
        checklist.check_timeout()
        trainer = Trainer(model, hyperparameters, DEFAULT_SEED, benchmark, device)
        state_path = weights.path.with_suffix(".resume")
        trainer.run(weights.path, state_path, lambda _: checklist.check_timeout())
        batches = trainer.stage.batches.list_batches(DEFAULT_SEED, 0)[:step_count]
        steps_ms, is_step_captured = measure_timing(
            lambda: [trainer.run_step(batch) for batch in batches][-1].item(),
            replay,
            repeats=repeats,
        )
        predictor = load_predictor(weights, device.type, benchmark.protocol)
        batch_ms, is_batch_captured = measure_timing(
            lambda: predictor.predict(observed, seeds), replay, repeats=repeats
        )
        return (
            Timing(steps_ms / len(batches), is_step_captured),
            Timing(batch_ms / len(observed), is_batch_captured),
            predictor.predict(observed, seeds),
        )

    with TemporaryDirectory() as directory, record_replays() as replay:
        weights, eager_weights = (
            NamedFile(file_name, Path(directory, file_name))
            for file_name in ("default.safetensors", "eager.safetensors")
        )
        step, window, predicted = measure_model(weights)
        with patch.object(CUDAGraph, "__init__", side_effect=RuntimeError("Capture is disabled.")):
            eager_step, eager_window, _ = measure_model(eager_weights)
        checklist.record_check(
            f"{model.name}, a training step",
            _format_timings(step, eager_step),
            passed=step.is_captured or is_tiny,
        )
        print_result(f"{model.name}, running a window", _format_timings(window, eager_window))
        if model.name in _TOO_SLOW_FOR_CPU:
            return
        cpu_predictor = load_predictor(weights, "cpu", benchmark.protocol)
    difference_m = np.abs(predicted[:1] - cpu_predictor.predict(observed[:1], seeds[:1])).max()
    checklist.record_check(
        f"{model.name}, against the CPU",
        f"predictions differ by at most {difference_m:.1e} m",
        passed=bool(difference_m <= _OUTPUT_TOLERANCE_M),
    )


def _format_timings(default: Timing, eager: Timing) -> str:
    return (
        f"{default.median_ms:.2f} ms, {'captured' if default.is_captured else 'not captured'}; "
        f"eager {eager.median_ms:.2f}; {eager.median_ms / default.median_ms:.1f}× faster"
    )


def _shorten_training(model: ModelSpec, benchmark: Benchmark, step_count: int) -> Hyperparameters:
    """Return the defaults with one epoch in each stage, of `step_count` steps where possible."""
    hyperparameters = model.get_hyperparameters(benchmark)
    for key in hyperparameters:
        if key.endswith("epochs"):
            hyperparameters[key] = 1
        elif key.endswith("windows_per_epoch"):
            batch_size = hyperparameters.get(
                key.replace("windows_per_epoch", "batch_size"), hyperparameters["batch_size"]
            )
            hyperparameters[key] = batch_size * step_count
    return hyperparameters
