"""Recognizes GPU failures. The worker process imports it, so it must not import torch."""

import re

from motionboard.evaluator.errors import MotionboardError

# torch raises most of these as a plain RuntimeError, and ONNX Runtime has no type for them.
_CUDA_ERROR = re.compile(r"\bCUDA\b|cu(DNN|BLAS|SOLVER|FFT|RAND|SPARSE)|BFCArena", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"out of memory|alloc", re.IGNORECASE)
# ONNX Runtime surrounds the cause with C++ signatures and source paths.
_ONNX_RUNTIME_CAUSE = re.compile(r"\bCU[A-Z]+ failure \d+: [^;]*")
# ONNX Runtime's arena and torch's allocator use these words only for their own limit.
_LIMIT_REACHED = re.compile(
    r"is smaller than requested bytes|exceed per_process_memory_fraction|more than 1EB"
)
_SIZE = r"([\d.]+) (bytes|KiB|MiB|GiB)"
_TORCH_SIZES = re.compile(
    rf"Tried to allocate {_SIZE}.* {_SIZE} is allocated by PyTorch.* {_SIZE} is reserved by PyTorch"
)
_BYTES_BY_UNIT = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


class DeviceFault(MotionboardError):
    """The GPU failed or was full. It is never the model's fault, and the job can be retried."""

    def __init__(self, message: str, *, is_out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.is_out_of_memory = is_out_of_memory


def to_device_fault(error: Exception) -> DeviceFault | None:
    """Return the `DeviceFault` that `error` reports, or None if it has another cause."""
    if isinstance(error, DeviceFault):
        return error
    if isinstance(error, MotionboardError | OSError) or not _CUDA_ERROR.search(str(error)):
        return None
    first_line = str(error).strip().partition("\n")[0]
    is_out_of_memory = bool(_OUT_OF_MEMORY.search(first_line))
    cause = match[0].strip() if (match := _ONNX_RUNTIME_CAUSE.search(first_line)) else first_line
    return DeviceFault(f"The GPU failed: {cause}", is_out_of_memory=is_out_of_memory)


def exceeds_memory_limit(error: Exception, limit_bytes: int) -> bool:
    """Return whether `error` is an allocation that would take this process past `limit_bytes`.

    torch raises the same error for a full GPU, so its sizes decide: the request, plus the memory
    that this process already holds.
    """
    if match := _TORCH_SIZES.search(str(error)):
        sizes = zip(match.groups()[::2], match.groups()[1::2], strict=True)
        return sum(float(value) * _BYTES_BY_UNIT[unit] for value, unit in sizes) > limit_bytes
    return bool(_LIMIT_REACHED.search(str(error)))
