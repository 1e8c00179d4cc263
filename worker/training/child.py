"""The child process that trains each seed in turn and reports progress to its parent."""

import os
import sys
from dataclasses import asdict
from pathlib import Path

from motionboard.evaluator.benchmark import open_benchmark
from motionboard.evaluator.errors import MotionboardError
from motionboard.models.device_faults import exceeds_memory_limit, to_device_fault
from motionboard.models.registry import get_model
from motionboard.worker.processes.ipc import receive_message, send_message
from motionboard.worker.processes.spawn import detach_stdout, exit_with_parent
from motionboard.worker.training.messages import ProgressReport, TrainingOutcome, TrainingRequest


def main() -> None:
    pipe = detach_stdout()
    request = receive_message(sys.stdin.buffer, TrainingRequest)
    # Give scoring priority. Each thread has its own niceness, so set it before any starts.
    os.nice(10)
    exit_with_parent()
    from motionboard.models.devices import (
        compute_training_memory_limit,
        limit_gpu_memory,
        select_device,
    )
    from motionboard.models.trainer import Trainer

    gpu_limit_bytes = None
    try:
        model, device = get_model(request.model), select_device(request.device)
        if device.type == "cuda" and request.model_memory_bytes:
            gpu_limit_bytes = compute_training_memory_limit(request.model_memory_bytes)
            limit_gpu_memory(gpu_limit_bytes)
        benchmark = open_benchmark(Path(request.home), request.benchmark)
        for seed, weights_path, state_path in request.seeds:
            Trainer(model, request.hyperparameters, seed, benchmark, device).run(
                Path(weights_path),
                Path(state_path),
                lambda progress: send_message(pipe, ProgressReport(asdict(progress))),
            )
        send_message(pipe, TrainingOutcome("done"))
    except BrokenPipeError:
        # The parent has exited.
        pass
    except (MotionboardError, OSError, RuntimeError, MemoryError) as error:
        send_message(pipe, describe_error(error, gpu_limit_bytes))
    os._exit(0)


def describe_error(error: Exception, gpu_limit_bytes: int | None = None) -> TrainingOutcome:
    """Return the outcome for `error`, whose status decides whether the run can be resumed."""
    from motionboard.models.trainer import StateMismatchError

    if gpu_limit_bytes and exceeds_memory_limit(error, gpu_limit_bytes):
        # Waiting for other processes cannot help, but a worker with a larger GPU can resume it.
        message = f"Training exceeded its limit of {gpu_limit_bytes // 10**6:,} MB of GPU memory."
        return TrainingOutcome("device_fault", message)
    if fault := to_device_fault(error):
        return TrainingOutcome("device_fault", str(fault), fault.is_out_of_memory)
    if isinstance(error, StateMismatchError):
        return TrainingOutcome("state_mismatch", str(error))
    if isinstance(error, MotionboardError):
        return TrainingOutcome("permanent_error", str(error))
    if isinstance(error, OSError):
        return TrainingOutcome("transient_error", f"Training stopped: {error}.")
    # torch reports a failed allocation of host memory as a RuntimeError.
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return TrainingOutcome("transient_error", "Training ran out of memory.")
    return TrainingOutcome("permanent_error", f"Training failed: {error}")


if __name__ == "__main__":
    main()
