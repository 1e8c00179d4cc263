"""The parent's side of a child that runs a code package. Nothing that it sends is trusted."""

import errno
import logging
import os
import re
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from motionboard.evaluator.errors import MotionboardError, Refusal
from motionboard.evaluator.formats.code_package import CodePackage
from motionboard.evaluator.protocol import Floats, Protocol
from motionboard.evaluator.registry import PROTOCOLS
from motionboard.models.device_faults import DeviceFault
from motionboard.worker.processes.gpus import find_gpu
from motionboard.worker.processes.ipc import receive_array, receive_message, send_message
from motionboard.worker.sandbox.launcher import ChildProcess, acquire_child
from motionboard.worker.sandbox.messages import ErrorResponse
from motionboard.worker.sandbox.path_prefixes import list_path_prefixes
from motionboard.worker.sandbox.probe import probe_gpu
from motionboard.worker.sandbox.process import Sandbox, start_runtime
from motionboard.worker.sandbox.watchdog import Watchdog

_INFERENCE_MODULE = f"{__package__}.code_child"
_MAX_DETAIL_LENGTH = 8000
_HINTS_BY_PATTERN = {
    r"^ModuleNotFoundError": "It can import its own files and the libraries that the "
    "benchmark's page lists. Copy a pure-Python library into the package, or ask this site's "
    "admins to install it. If the model never uses it, as with plotting, set "
    "`sys.modules[NAME] = unittest.mock.MagicMock()` first, for each dotted name that is imported.",
    rf"^PermissionError|{os.strerror(errno.ENOSYS)}|^\S*gaierror": "The sandbox has no network, "
    "starts no program, and opens no file outside the package and its temporary directory.",
    r"^MemoryError|_ArrayMemoryError|can't allocate memory|OutOfMemoryError": "Its limits are "
    "{limits.memory_mb:,} MB of memory and {limits.gpu_memory_mb:,} MB of GPU memory.",
    os.strerror(errno.EFBIG): "It may write {limits.disk_mb:,} MB.",
}

_log = logging.getLogger(__name__)


class CodeFailure(Refusal):
    """The code raised an exception or crashed. The message has text that the code chose."""


class CodeProcess:
    device: str
    """cpu, or cuda with the GPU's name. The child reported it before it ran any of the package."""
    confinement_error: str | None

    def __init__(self, sandbox: Sandbox, child: ChildProcess, watchdog: Watchdog) -> None:
        self._sandbox, self._child = sandbox, child
        self.watchdog, self.log = watchdog, child.log

    def send_request[R](
        self, request: object, response_type: type[R], array: Floats | None = None
    ) -> R:
        """Return the response. Raise `Refusal` if the code fails or exceeds a limit."""
        try:
            send_message(self._child.requests, request, array)
            response = receive_message(self._child.responses, response_type, ErrorResponse)
        except EOFError, OSError:
            raise self._build_crash_error() from None
        if isinstance(response, ErrorResponse):
            raise self._build_reported_error(response)
        return response

    def receive_array(self, shape: tuple[int, ...]) -> Floats:
        try:
            return receive_array(self._child.responses, shape)
        except EOFError, OSError:
            raise self._build_crash_error() from None

    def _build_crash_error(self) -> Exception:
        status = self._child.kill()
        if error := self.watchdog.kill_reason or self._find_device_fault(is_out_of_memory=False):
            return error
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        output = _format_detail(self.log.get_tail())
        return CodeFailure(f"The code crashed the process that ran it ({cause}).\n{output}".strip())

    def _build_reported_error(self, response: ErrorResponse) -> Exception:
        self._child.kill()
        if response.device_fault and (
            fault := self._find_device_fault(is_out_of_memory=bool(response.is_out_of_memory))
        ):
            return fault
        detail = _format_detail(str(response.message))
        if response.is_refusal:
            return CodeFailure(f"The code could not be run. {detail}")
        hints = [
            hint.format(limits=self._sandbox.limits)
            for pattern, hint in _HINTS_BY_PATTERN.items()
            if re.search(pattern, detail, re.MULTILINE)
        ]
        return CodeFailure(f"{' '.join(['The code raised an exception.', *hints])}\n{detail}")

    def _find_device_fault(self, *, is_out_of_memory: bool) -> DeviceFault | None:
        """Return a fault that a new process confirms, since code can imitate any GPU error.

        The fault never has `is_out_of_memory`, with which a job would be postponed without limit.
        """
        if not self.watchdog.uses_gpu:
            return None
        try:
            used_mb = probe_gpu(device := self._sandbox.device).used_memory_mb
        except DeviceFault as fault:
            return DeviceFault(str(fault))
        if is_out_of_memory and (gpu := find_gpu(device)) and gpu.total_bytes:
            free_mb, limit_mb = (
                gpu.total_bytes // 10**6 - used_mb,
                self._sandbox.limits.gpu_memory_mb,
            )
            if free_mb < limit_mb:
                return DeviceFault(f"The GPU has {free_mb:,} MB free. Expected {limit_mb:,} MB.")
        return None


@contextmanager
def start_code_process(
    sandbox: Sandbox,
    package: CodePackage,
    module: str = _INFERENCE_MODULE,
    *,
    protocol: Protocol | None = None,
    readable: Sequence[Path] = (),
    writable: Path | None = None,
    on_output: Callable[[bytes], object] | None = None,
) -> Iterator[CodeProcess]:
    """Yield a confined child that runs `module` in a private copy of `package`.

    It may also read the files `readable` and write in the directory `writable`. `on_output` is
    called from another thread with what it prints.
    """
    create_child = acquire_child if module == _INFERENCE_MODULE else ChildProcess
    with (
        sandbox.create_scratch_directory() as scratch_directory,
        # This also removes directories whose permissions the code chose.
        TemporaryDirectory(dir=scratch_directory, ignore_cleanup_errors=True) as root,
        create_child(module, sandbox.device) as child,
    ):
        directories = [Path(root, name).resolve() for name in ("package", "tmp")]
        for directory in directories:
            directory.mkdir()
        package.extract(directories[0])
        directories += [writable.resolve()] if writable else []
        child.log.max_bytes, child.log.on_output = sandbox.limits.log_kb * 1000, on_output
        child.log.hidden_prefixes = list_path_prefixes(map(str, directories))
        watchdog = Watchdog(child.process, sandbox.limits, sandbox.stop, directories)
        request = sandbox.build_start_request(
            [(path.name, path) for path in readable],
            "code",
            protocol or next(iter(PROTOCOLS.values())),
            directories,
        )
        response = start_runtime(child, watchdog, request)
        if response.confinement_error and not sandbox.allows_unconfined_code:
            _log.warning("The sandbox is unavailable: %s", response.confinement_error)
            raise MotionboardError("This server has no working sandbox, so it runs no code.")
        process = CodeProcess(sandbox, child, watchdog)
        process.confinement_error = response.confinement_error
        process.device = f"cuda ({response.gpu_status[0]})" if response.gpu_status else "cpu"
        yield process


def _format_detail(text: str) -> str:
    """Return the start and end of `text`, without control characters other than newlines."""
    if len(text := text.strip()) > _MAX_DETAIL_LENGTH:
        text = f"{text[: _MAX_DETAIL_LENGTH // 2]}\n[...]\n{text[-_MAX_DETAIL_LENGTH // 2 :]}"
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)
