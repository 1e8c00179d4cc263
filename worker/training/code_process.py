"""Trains one seed of a code package in the sandbox."""

import errno
import os
import shutil
from pathlib import Path

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.code_package import CodePackage
from motionboard.worker.sandbox.code_process import CodeFailure, start_code_process
from motionboard.worker.sandbox.process import Sandbox
from motionboard.worker.training.messages import CheckCodeRequest, CodeResponse, TrainCodeRequest
from motionboard.worker.training.run_monitor import RunMonitor

_CHILD_MODULE = f"{__package__}.code_child"


def check_package(sandbox: Sandbox, package: CodePackage, benchmark: Benchmark) -> None:
    """Raise `Refusal` for a fault that needs no training to be found.

    It has its own process, since `load_model` may change global state that training depends on.
    """
    with start_code_process(
        sandbox, package, _CHILD_MODULE, protocol=benchmark.protocol
    ) as process:
        process.watchdog.allow_loading()
        process.send_request(CheckCodeRequest(), CodeResponse)


def train_seed(
    sandbox: Sandbox,
    package: CodePackage,
    benchmark: Benchmark,
    seed: int,
    checkpoint_directory: Path,
    monitor: RunMonitor,
) -> None:
    """Call `train_model`, which can read only `package` and the training and validation splits."""
    paths = [benchmark.get_download_path("train"), benchmark.get_download_path("validation")]
    request = TrainCodeRequest(str(paths[0]), str(paths[1]), str(checkpoint_directory), seed)
    minutes = sandbox.limits.training_minutes
    timeout_error = Refusal.from_mismatch(
        "train_model ran past its time limit",
        expected=f"at most {minutes:g} minutes for each seed",
        fix="Train for fewer epochs, or ask the host for more time",
    )
    try:
        with (
            start_code_process(
                sandbox,
                package,
                _CHILD_MODULE,
                protocol=benchmark.protocol,
                readable=paths,
                writable=checkpoint_directory,
                on_output=monitor.append_output,
            ) as process,
            monitor.measure_training(process),
        ):
            process.watchdog.set_timeout(60 * minutes, timeout_error, wall_clock=True)
            process.send_request(request, CodeResponse)
    except CodeFailure as failure:
        # A full disk is the server's fault, although the code receives the error.
        message = os.strerror(errno.ENOSPC)
        free_bytes = shutil.disk_usage(checkpoint_directory).free
        if message in str(failure) and free_bytes < sandbox.limits.disk_mb * 10**6:
            raise OSError(errno.ENOSPC, message) from None
        raise
