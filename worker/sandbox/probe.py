"""Starts the sandbox's child with no model, to test its confinement and its access to the GPU."""

import threading
from pathlib import Path
from typing import NamedTuple

from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.inference_cost import Limits
from motionboard.evaluator.registry import PROTOCOLS
from motionboard.models.device_faults import DeviceFault
from motionboard.worker.processes.gpus import check_driver, get_device_type
from motionboard.worker.processes.ipc import receive_message, send_message
from motionboard.worker.processes.spawn import start_child
from motionboard.worker.sandbox.messages import ErrorResponse, StartRequest, StartResponse

_TIMEOUT_S = 120


class GpuStatus(NamedTuple):
    name: str
    used_memory_mb: int
    """The GPU memory that all processes hold, the probe's own included."""


def find_confinement_error(canary: Path) -> str | None:
    """Return why confinement fails, or None. The child must be unable to read `canary`."""
    response = _run_child("onnx", "cpu", canary)
    if isinstance(response, ErrorResponse):
        raise ChildProcessError(f"The child did not start: {response.message}")
    return response.confinement_error


def probe_gpu(device: str = "cuda") -> GpuStatus:
    """Compute with torch on `device` in a confined child. Raise `DeviceFault` if that fails."""
    response = _start_on_gpu("safetensors", device)
    assert response.gpu_status
    return GpuStatus(*response.gpu_status)


def probe_onnx_runtime(device: str) -> None:
    """Run an ONNX graph on `device` in a confined child. Raise `DeviceFault` if that fails."""
    _start_on_gpu("onnx", device)


def _start_on_gpu(file_format: str, device: str) -> StartResponse:
    check_driver()
    try:
        response = _run_child(file_format, device if device.startswith("cuda") else "cuda", None)
    except MotionboardError as error:
        raise DeviceFault(str(error)) from None
    if isinstance(response, ErrorResponse):
        raise DeviceFault(response.device_fault or f"The GPU probe failed: {response.message}")
    return response


def _run_child(file_format: str, device: str, canary: Path | None) -> StartResponse | ErrorResponse:
    """Return the child's first message, which it sends before it opens a model's files."""
    request = StartRequest(
        paths_by_name=[],
        file_format=file_format,
        protocol=next(iter(PROTOCOLS)),
        device=get_device_type(device),
        memory_bytes=Limits.memory_mb * 10**6,
        gpu_memory_bytes=Limits.memory_mb * 10**6,
        canary_path=str(canary) if canary else None,
    )
    with start_child(f"{__package__}.child", device=device) as child:
        assert child.stdin and child.stdout
        timer = threading.Timer(_TIMEOUT_S, child.kill)
        timer.daemon = True
        timer.start()
        try:
            send_message(child.stdin, request)
            return receive_message(child.stdout, StartResponse, ErrorResponse)
        except EOFError:
            return ErrorResponse(f"the process crashed, or did not respond within {_TIMEOUT_S} s")
        finally:
            timer.cancel()
            child.kill()
