"""The parent's side of the sandbox: starts the child and sends it windows to predict."""

import logging
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from motionboard.evaluator.errors import MotionboardError, Refusal, format_list
from motionboard.evaluator.formats.checkpoint_detection import check_checkpoint
from motionboard.evaluator.formats.npy import NamedFile, is_metadata_file
from motionboard.evaluator.inference_cost import NOISE_SEED, Cost, Limits
from motionboard.evaluator.protocol import Floats, Protocol
from motionboard.models.device_faults import DeviceFault
from motionboard.models.inference.callable_predictor import translate_motion
from motionboard.models.registry import check_runnable
from motionboard.worker.processes.gpus import get_device_type, has_nvidia_driver
from motionboard.worker.processes.ipc import receive_array, receive_message, send_message
from motionboard.worker.sandbox.launcher import ChildProcess, acquire_child
from motionboard.worker.sandbox.messages import (
    ErrorResponse,
    InferenceResponse,
    LoadRequest,
    LoadResponse,
    PredictRequest,
    StartRequest,
    StartResponse,
    SteerRequest,
)
from motionboard.worker.sandbox.watchdog import Watchdog

_OUT_OF_MEMORY = re.compile(r"MemoryError|bad_alloc|allocate|out of memory", re.IGNORECASE)
_MAX_DIRECTIONS = 256

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sandbox:
    device: str
    limits: Limits
    trusted: bool
    """Whether the files may run without confinement, and built-in weights without a time limit."""
    canary_path: Path | None = None
    """A file that the child must be unable to read."""
    stop: threading.Event | None = None
    allows_unconfined_code: bool = False
    """Whether code may run where confinement fails. No site sets it, whoever wrote the code."""
    create_scratch_directory: Callable[[], AbstractContextManager[Path | None]] = nullcontext
    """Yields the parent of the directories that code writes in, or None for the system's."""
    hides_inputs: bool = False
    """Whether a checkpoint's format mistakes are withheld too, since they describe its output."""
    has_motion_access: bool = True
    """Whether the owner may see training windows, which a traceback of its code could contain."""

    @contextmanager
    def load(
        self, files: Sequence[NamedFile], protocol: Protocol, persons: Iterable[int]
    ) -> Iterator[SandboxedModel]:
        """Yield the checkpoint in `files`. `code_model.load_code` loads a code package."""
        files = [file for file in files if not is_metadata_file(file.name)]
        check_runnable(protocol, file_format := check_checkpoint(files))
        # The spare child has imported torch, whose memory would count against a graph's limit.
        create_child = ChildProcess if file_format == "onnx" else acquire_child
        with create_child(f"{__package__}.child", self.device) as child:
            model = SandboxedModel(self, protocol, child)
            model.load(self.build_start_request(files, file_format, protocol), persons)
            yield model

    def build_start_request(
        self,
        readable: Sequence[tuple[str, Path]],
        file_format: str | None,
        protocol: Protocol,
        writable: Sequence[Path] = (),
    ) -> StartRequest:
        return StartRequest(
            paths_by_name=[(name, str(path.absolute())) for name, path in readable],
            file_format=file_format,
            protocol=protocol.spec,
            device=get_device_type(self.device),
            memory_bytes=self.limits.memory_mb * 10**6,
            gpu_memory_bytes=self.limits.gpu_memory_mb * 10**6,
            canary_path=str(self.canary_path) if self.canary_path else None,
            writable_paths=list(map(str, writable)),
            disk_bytes=self.limits.disk_mb * 10**6,
            thread_count=self.limits.thread_count,
        )


class ModelProxy(ABC):
    """A model that runs in a child process, whose responses are bounded and validated."""

    cost: Cost

    def __init__(self, protocol: Protocol) -> None:
        self.window_count = 0
        self._protocol = protocol
        self._samples: int | None = None
        self._seconds = 0.0

    def reset_timing(self) -> None:
        self.window_count, self._seconds = 0, 0.0

    def predict(
        self,
        observed: Floats,
        positions: Sequence[int],
        *,
        centred: bool,
        frames: int | None = None,
        seed: int = NOISE_SEED,
    ) -> Floats:
        """Predict `frames` frames for `observed`, of shape (windows, persons, frames, joints, 3).

        Each window's noise depends on `seed` and its entry in `positions`. If `centred`, the model
        receives each window centred on the origin, and its output is translated back.
        """
        protocol = self._protocol
        centre = protocol.compute_centre(observed) if centred else None
        frames = frames or protocol.future
        request = PredictRequest(observed.shape, frames, [[seed, index] for index in positions])
        body_count = self._samples or protocol.count_persons(observed)
        shape = (len(observed), body_count, frames, protocol.joints, 3)
        started_at = time.monotonic()
        future = self._predict_batch(
            request, observed if centre is None else translate_motion(observed, -centre), shape
        )
        self._seconds += time.monotonic() - started_at
        self.window_count += len(observed)
        self.cost["ms_per_window"] = 1000 * self._seconds / self.window_count
        return future if centre is None else translate_motion(future, centre)

    @abstractmethod
    def _predict_batch(
        self, request: PredictRequest, observed: Floats, shape: tuple[int, ...]
    ) -> Floats:
        """Return the child's finite output for `observed`, which is expected to have `shape`."""


class SandboxedModel(ModelProxy):
    """A checkpoint: built-in weights or ONNX graphs."""

    persons: list[int]
    """The requested person counts that the model supports."""

    def __init__(self, sandbox: Sandbox, protocol: Protocol, child: ChildProcess) -> None:
        super().__init__(protocol)
        self._sandbox, self._child = sandbox, child
        self._requests, self._responses = child.requests, child.responses
        self._watchdog = Watchdog(child.process, sandbox.limits, sandbox.stop)

    def load(self, request: StartRequest, persons: Iterable[int]) -> None:
        sandbox, counts, file_format = self._sandbox, sorted(set(persons)), request.file_format
        reason = start_runtime(self._child, self._watchdog, request).confinement_error
        if reason and not sandbox.trusted:
            _log.warning("The sandbox is unavailable: %s", reason)
            raise MotionboardError(
                "This server has no working sandbox, so it runs only its admins' checkpoints. "
                "Upload predictions, or ask an admin to submit the file."
            )
        if self._watchdog.uses_gpu and file_format != "onnx":
            self._watchdog.attribute_timeouts_to_gpu()
        if sandbox.trusted and file_format != "onnx":
            # Weights cannot loop, and a built-in model may need many times the usual limit.
            self._watchdog.disable_timeout()
        else:
            self._watchdog.allow_loading()
        with self._translate_child_errors():
            loaded = self._send_request(LoadRequest(counts), LoadResponse)
            mac_count = loaded.mac_count
            self.persons = [count for count in counts if count in loaded.person_counts]
            self.cost = Cost(
                architecture=str(loaded.architecture)[:60],
                parameters=_clamp_count(loaded.parameter_count),
                multiply_accumulates=None if mac_count is None else _clamp_count(mac_count),
                device=str(loaded.device)[:100],
                ms_per_window=0,
            )
            if directions := min(_clamp_count(loaded.direction_count), _MAX_DIRECTIONS):
                self.cost["directions"] = directions
            if self._protocol.family.has_sample_axis:
                self._samples = self._protocol.samples if loaded.body_count > 1 else 1
        if not self.persons:
            raise Refusal.from_mismatch(
                "The model's graphs are all for other numbers of persons",
                expected=f"a graph for {' and one for '.join(map(str, counts))}, or for any number",
                fix="Export it with motionboard.export_onnx(module, path, persons=...)",
            )

    def steer(self, observed: Floats, sample: int, offsets: Sequence[float]) -> Floats:
        """Predict one `sample` for one window, moved by `offsets` along the model's directions."""
        shape = self._protocol.future, self._protocol.joints, 3
        request = SteerRequest((1, *observed.shape), sample, list(offsets))
        return self._predict_batch(request, observed[None], shape)

    def _predict_batch(
        self, request: PredictRequest | SteerRequest, observed: Floats, shape: tuple[int, ...]
    ) -> Floats:
        self._watchdog.allow_windows(len(observed))
        with self._translate_child_errors():
            self._send_request(request, InferenceResponse, observed)
            future = receive_array(self._responses, shape)
        if not np.isfinite(future).all():
            raise Refusal.from_mismatch(
                "The model's output holds NaN or infinity",
                expected="finite positions in metres",
                fix="Run it on the inputs with `motionboard predict`",
            )
        return future

    def _send_request[R](
        self, request: object, response_type: type[R], array: Floats | None = None
    ) -> R:
        send_message(self._requests, request, array)
        response = receive_message(self._responses, response_type, ErrorResponse)
        if not isinstance(response, ErrorResponse):
            return response
        if response.exceeds_gpu_memory_limit and self._watchdog.uses_gpu:
            raise Refusal.from_mismatch(
                "The model exceeded its limit on GPU memory",
                expected=f"at most {self._sandbox.limits.gpu_memory_mb:,} MB, divided equally "
                "among the graphs of an ONNX model",
                fix="Look for a tensor that is larger than it should be, or a large fixed batch",
            )
        # A graph can choose the numbers in its error message, and so reveal a test window.
        is_redacted = array is not None and self._sandbox.canary_path
        if response.device_fault is not None and self._watchdog.uses_gpu:
            cause = str(response.device_fault)[:4000]
            if is_redacted:
                _log.warning("The GPU failed on a test window: %r", cause)
                cause = "The GPU failed. The worker's log has the cause."
            raise DeviceFault(cause, is_out_of_memory=bool(response.is_out_of_memory))
        message = " ".join(str(response.message)[:4000].split())
        if not response.is_refusal and _OUT_OF_MEMORY.search(message):
            raise self._watchdog.build_memory_error()
        if is_redacted:
            message = "It failed on a test window. `motionboard predict` on the inputs shows why."
        elif response.is_refusal:
            raise Refusal(message)
        raise Refusal(f"The model could not be run. {message}")

    @contextmanager
    def _translate_child_errors(self) -> Iterator[None]:
        try:
            yield
        except EOFError, OSError, LookupError, TypeError, ValueError, OverflowError:
            status = self._child.kill()
            if self._watchdog.kill_reason:
                raise self._watchdog.kill_reason from None
            _log.warning("A model ended with status %d: %r", status, _get_log_tail(self._child))
            if self._watchdog.uses_gpu:
                raise DeviceFault(f"The GPU process crashed with exit status {status}.") from None
            raise Refusal(
                "The model crashed the process that ran it. Try it with `motionboard predict`."
            ) from None


def start_runtime(child: ChildProcess, watchdog: Watchdog, request: StartRequest) -> StartResponse:
    """Confine `child` and start its device. It has not yet opened any of the model's files."""
    # This is an assumption until the child reports its device.
    device = request.device
    watchdog.uses_gpu = device == "cuda" or (device == "auto" and has_nvidia_driver())
    try:
        send_message(child.requests, request)
        response = receive_message(child.responses, StartResponse, ErrorResponse)
    except EOFError, OSError:
        cause = f"The GPU process crashed with exit status {child.kill()}."
        if watchdog.kill_reason and not isinstance(watchdog.kill_reason, Refusal):
            raise watchdog.kill_reason from None
        fault = None if watchdog.kill_reason else cause
        response = ErrorResponse(str(watchdog.kill_reason or "It crashed."), device_fault=fault)
    if isinstance(response, StartResponse):
        watchdog.uses_gpu = response.uses_gpu
        return response
    child.kill()
    _log.warning("A model's process did not start: %s\n%s", response.message, _get_log_tail(child))
    if response.device_fault is not None and watchdog.uses_gpu:
        raise DeviceFault(response.device_fault, is_out_of_memory=response.is_out_of_memory)
    raise MotionboardError(
        "The process that runs models did not start. The fault is the installation's, not "
        "the model's, and the worker's log has its cause."
    )


def _get_log_tail(child: ChildProcess) -> str:
    return child.log.get_tail()[-4000:]


def describe_missing_graphs(persons: Iterable[int]) -> str:
    return (
        f"No graph takes {format_list(sorted(set(persons)))} persons. Export one more, or make the "
        "persons' axis dynamic, as motionboard.export_onnx does."
    )


def _clamp_count(value: float) -> int:
    return min(max(int(value), 0), 2**62)
