"""Selects the device for a worker's jobs from the outcome of the GPU probe."""

import logging
import queue
import time

from motionboard.models.device_faults import DeviceFault
from motionboard.store import logging_config
from motionboard.store.jobs.worker_registry import DeviceStatus
from motionboard.store.settings import Settings
from motionboard.worker.processes.gpus import Gpu, find_gpu, has_nvidia_driver
from motionboard.worker.sandbox.probe import probe_gpu, probe_onnx_runtime

_FIRST_RETRY_DELAY_S, _MAX_RETRY_DELAY_S = 10, 600
# More than a desktop and the probe's own CUDA context use.
_BUSY_GPU_USED_MB = 2000

# Probes that failed after a job's fault, which the process's `DeviceSelector` has yet to read.
_failed_probes: queue.SimpleQueue[DeviceFault] = queue.SimpleQueue()
_log = logging.getLogger(__name__)


class DeviceSelector:
    """Runs the GPU probe at start, and again with a growing delay for as long as it fails."""

    def __init__(self, requested_device: str, settings: Settings, *, needs_onnx: bool) -> None:
        self._requested_device, self._settings = requested_device, settings
        self._needs_onnx = needs_onnx
        self.device = "cpu" if requested_device == "cpu" else None
        """The device for jobs, or None while the worker must not accept any.

        It is `auto` if torch can use the GPU and ONNX Runtime cannot.
        """
        self._fallback_reason: str | None = None
        self._device_error: str | None = None
        self._gpu: Gpu | None = None
        self._next_probe_at = None if self.device else time.monotonic()
        self._retry_delay_s = _FIRST_RETRY_DELAY_S

    def update_device(self) -> None:
        """Apply the probes that jobs ran, and run another if it is due."""
        while not _failed_probes.empty():
            self._record_failure(_failed_probes.get())
        if self._next_probe_at is None or time.monotonic() < self._next_probe_at:
            return
        device = "cuda" if self._requested_device == "auto" else self._requested_device
        try:
            gpu_name = probe_gpu(device).name
        except DeviceFault as fault:
            self._record_failure(fault)
            return
        try:
            if self._needs_onnx:
                probe_onnx_runtime(device)
        except DeviceFault as fault:
            self._record_failure(fault, is_onnx_only=True)
            return
        if self.device != device:
            logging_config.log_startup_message(self._settings, f"Models run on {gpu_name}.")
        self.device, self._fallback_reason = device, None
        self._next_probe_at, self._retry_delay_s = None, _FIRST_RETRY_DELAY_S

    def update_gpu_memory(self) -> None:
        device = self.device or self._requested_device
        self._gpu = None if device == "cpu" else find_gpu(device)

    def get_status(self) -> DeviceStatus | None:
        """Return what the worker reports, or None until its first probe has ended."""
        device_error = None if self.device else self._device_error
        if not (self.device or device_error):
            return None
        device = self.device or self._requested_device
        gpu = self._gpu if device != "cpu" else None
        return DeviceStatus(
            device="cuda" if device == "auto" else device,
            device_error=device_error,
            cpu_fallback_reason=self._fallback_reason,
            gpu_name=gpu.name if gpu else None,
            gpu_memory_used_bytes=gpu.used_bytes if gpu else None,
            gpu_memory_total_bytes=gpu.total_bytes if gpu else None,
        )

    def _record_failure(self, fault: DeviceFault, *, is_onnx_only: bool = False) -> None:
        self._next_probe_at = time.monotonic() + self._retry_delay_s
        self._retry_delay_s = min(2 * self._retry_delay_s, _MAX_RETRY_DELAY_S)
        if self._requested_device != "auto":
            self._device_error, self.device = str(fault), None
            _log.error("This worker accepts no job until its GPU passes the probe. %s", fault)
            return
        reason = f"{'ONNX graphs' if is_onnx_only else 'Models'} run on the CPU. {fault}"
        self._fallback_reason, self.device = reason, "auto" if is_onnx_only else "cpu"
        if has_nvidia_driver():
            _log.warning("%s", reason)
        else:
            self._next_probe_at = None
            logging_config.log_startup_message(self._settings, reason)


def is_gpu_outage(fault: DeviceFault, device: str, *, needs_onnx: bool) -> bool:
    """Return whether `device` is broken, or was full because other processes hold its memory.

    Call it after the job's process has ended. If False, the job would probably fail again.
    """
    try:
        gpu = probe_gpu(device)
        if needs_onnx:
            probe_onnx_runtime(device)
    except DeviceFault as probe_fault:
        _failed_probes.put(probe_fault)
        return True
    return fault.is_out_of_memory and gpu.used_memory_mb > _BUSY_GPU_USED_MB
