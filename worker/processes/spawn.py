"""Starts the child processes in which models run and train."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from typing import IO

from motionboard.evaluator.cpu_limits import get_cpu_count
from motionboard.evaluator.errors import MotionboardError
from motionboard.worker.processes.gpus import prepare_child_gpu

_INHERITED_VARIABLE_PREFIXES = (
    *("CUDA_", "NVIDIA_", "OMP_", "GOMP_", "MKL_"),
    *("LD_LIBRARY_PATH", "PYTHON", "LANG", "LC_"),
)
_DEFAULT_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # By default, threads spin for milliseconds at each layer while another waits for a core.
    "GOMP_SPINCOUNT": "3000",
    # Otherwise glibc unmaps each layer's output, and the next layer page-faults it in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
}


class Interrupted(Exception):
    """The job must stop, because it was cancelled or reassigned or the worker is stopping."""


def has_models_extra() -> bool:
    names = "easydict", "einops", "onnxruntime", "psutil", "safetensors", "scipy", "torch", "yaml"
    return all(map(find_spec, names))


def require_models_extra() -> None:
    if not has_models_extra():
        raise MotionboardError(
            "Running and training models needs the models extra, which this installation lacks. "
            "Motionboard must be installed as `motionboard[models]`, on Python 3.14."
        )


def start_child(
    module: str, stderr: IO[bytes] | None = None, device: str = "cpu"
) -> subprocess.Popen[bytes]:
    """Start `module` with piped stdin and stdout, and without settings that hold credentials.

    The GPU of `device` is the only one that the child sees.
    """
    require_models_extra()
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_INHERITED_VARIABLE_PREFIXES)
    }
    inherited |= prepare_child_gpu(device)
    if (cpu_count := get_cpu_count()) != os.process_cpu_count():
        # torch starts a thread for each physical core, whatever the container's CPU quota.
        inherited.setdefault("OMP_NUM_THREADS", str(cpu_count))
    return subprocess.Popen(
        # -P keeps the untrusted working directory off the import path.
        [sys.executable, "-P", "-m", module, str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        # Batches of windows take fewer context switches than with the default of 64 KiB.
        pipesize=2**18,
        env=_DEFAULT_ENVIRONMENT | inherited | {"HOME": os.environ.get("HOME", "/")},
        # Ctrl-C reaches only the parent, which then stops it.
        process_group=0,
    )


def detach_stdout() -> IO[bytes]:
    """Return the child's pipe to its parent, and redirect printed output to stderr."""
    pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return pipe


def exit_with_parent() -> None:
    """Exit this child when its parent dies, even during a computation."""
    parent_pid = int(sys.argv[1])

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()


def stop_child(child: subprocess.Popen[bytes]) -> None:
    """Kill `child` and close its stdin, discarding any data that it never read."""
    child.kill()
    # Otherwise `Popen.__exit__` fails to flush that data.
    with suppress(OSError):
        assert child.stdin
        child.stdin.close()
