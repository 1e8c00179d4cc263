"""Runs a reader in a child process, since a damaged file can crash a native library."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from motionboard.evaluator.errors import MotionboardError, Refusal
from motionboard.evaluator.formats.npy import NamedFile

_BASE_CPU_S, _MIN_BYTES_PER_CPU_S = 10, 500_000
_TIMEOUT_PER_CPU_S = 12
_BASE_MEMORY_BYTES, _MEMORY_PER_FILE_BYTE = 10**9, 100


def read_in_child[Result](read: Callable[[NamedFile], Result], file: NamedFile) -> Result:
    """Return `read(file)`, within limits of time and memory that grow with the size of `file`."""
    with TemporaryDirectory() as directory:
        output_path = Path(directory, "result")
        try:
            subprocess.run(
                [sys.executable, "-P", "-m", __name__, output_path],
                input=pickle.dumps((read, file)),
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                capture_output=True,
                timeout=_TIMEOUT_PER_CPU_S * _compute_cpu_limit(file),
                check=True,
            )
        except subprocess.SubprocessError:
            raise Refusal(
                f"{file.name} is damaged: its reader crashed, or ran out of memory or time. Copy "
                "or export it again."
            ) from None
        with output_path.open("rb") as stream:
            result: Result | MotionboardError = pickle.load(stream)
    if isinstance(result, MotionboardError):
        raise result
    return result


def _compute_cpu_limit(file: NamedFile) -> int:
    return _BASE_CPU_S + file.path.stat().st_size // _MIN_BYTES_PER_CPU_S


def _run_reader(output_path: Path) -> None:
    read, file = pickle.load(sys.stdin.buffer)
    if sys.platform == "linux":
        import resource

        limits = {
            resource.RLIMIT_DATA: _BASE_MEMORY_BYTES
            + _MEMORY_PER_FILE_BYTE * file.path.stat().st_size,
            resource.RLIMIT_CPU: _compute_cpu_limit(file),
            resource.RLIMIT_CORE: 0,
        }
        for kind, limit in limits.items():
            inherited = resource.getrlimit(kind)[0]
            if inherited == resource.RLIM_INFINITY or limit < inherited:
                resource.setrlimit(kind, (limit, limit))
    try:
        result = read(file)
    except MotionboardError as error:
        result = error
    with output_path.open("wb") as stream:
        pickle.dump(result, stream)


if __name__ == "__main__":
    _run_reader(Path(sys.argv[1]))
