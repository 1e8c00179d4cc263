"""Trains a model in a child process, for a worker and for `motionboard train` alike."""

import threading
from collections.abc import Callable
from pathlib import Path

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.formats.writing import delete_with_temporaries
from motionboard.evaluator.integrity import verify_all_files
from motionboard.models.device_faults import DeviceFault
from motionboard.worker.processes.gpus import get_device_type
from motionboard.worker.processes.ipc import receive_message, send_message
from motionboard.worker.processes.spawn import Interrupted, start_child, stop_child
from motionboard.worker.training.messages import (
    ProgressReport,
    SeedProgress,
    TrainingOutcome,
    TrainingRequest,
)


class TrainingCrashed(Exception):
    """A transient error, such as a full disk or a killed process. The run can resume."""


def train_model(
    model: str,
    hyperparameters: dict[str, float],
    benchmark: Benchmark,
    weights: dict[int, Path],
    *,
    device: str,
    report: Callable[[list[SeedProgress]], None],
    stop: threading.Event | None = None,
    model_memory_bytes: int | None = None,
) -> None:
    """Train each seed and write it to its path in `weights`, resuming an interrupted attempt.

    `report` receives the progress of each seed that has begun. On a GPU, training leaves
    `model_memory_bytes` each for inference and for steering.
    """
    verify_all_files(benchmark)
    request = TrainingRequest(
        model=model,
        hyperparameters=hyperparameters,
        home=str(benchmark.directory.parent.parent),
        benchmark=benchmark.name,
        seeds=[(seed, str(path), str(get_state_path(path))) for seed, path in weights.items()],
        device=get_device_type(device),
        model_memory_bytes=model_memory_bytes,
    )
    stop = stop or threading.Event()
    progress: dict[int, SeedProgress] = {}
    with start_child("motionboard.worker.training.child", device=device) as child:
        assert child.stdin and child.stdout

        def kill_on_stop() -> None:
            while child.returncode is None:
                if stop.wait(0.2):
                    child.kill()
                    return

        threading.Thread(target=kill_on_stop, daemon=True).start()
        try:
            send_message(child.stdin, request)
            while True:
                message = receive_message(child.stdout, ProgressReport, TrainingOutcome)
                if isinstance(message, TrainingOutcome):
                    break
                progress[message.progress["seed"]] = message.progress
                report(list(progress.values()))
        except EOFError, BrokenPipeError:
            if stop.is_set():
                raise Interrupted from None
            raise TrainingCrashed(
                "The training process died, perhaps for lack of memory."
            ) from None
        finally:
            stop_child(child)
    if message.status == "device_fault":
        raise DeviceFault(message.message, is_out_of_memory=message.is_out_of_memory)
    if message.status == "transient_error":
        raise TrainingCrashed(message.message)
    if message.status == "permanent_error":
        delete_resume_state(weights)
    if message.status != "done":
        raise MotionboardError(message.message)


def delete_resume_state(weights: dict[int, Path]) -> None:
    """Delete each seed's resume state. Call it after the run's outcome is recorded."""
    for path in weights.values():
        delete_with_temporaries(get_state_path(path))


def get_state_path(weights: Path) -> Path:
    return weights.with_name(f"{weights.name}.resume")
