"""The child process that runs a code package. It imports none of that code before confinement."""

import faulthandler
import io
import os
import random
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.formats.code_package import CHECKPOINT_DIRECTORY
from motionboard.evaluator.inference_cost import NOISE_SEED
from motionboard.evaluator.protocol import Protocol
from motionboard.evaluator.registry import get_protocol
from motionboard.models.device_faults import to_device_fault
from motionboard.models.inference.predictor import roll_out
from motionboard.worker.processes.ipc import receive_array, receive_message, send_message
from motionboard.worker.sandbox import child, entry_module, messages
from motionboard.worker.sandbox.path_prefixes import list_path_prefixes, remove_prefixes

_MAX_TRACEBACK_FRAMES = 30


@dataclass(frozen=True)
class CodeContext:
    package_directory: Path
    protocol: Protocol
    device: str
    """cpu or cuda."""
    requests: IO[bytes]
    responses: IO[bytes]

    def import_function(self, name: str) -> Callable[..., Any]:
        """Return the entry file's function `name`. The first call runs the package's code."""
        from motionboard.models.inference.code_predictor import seed_generators

        seed_generators(NOISE_SEED)
        return entry_module.import_function(self.package_directory, name)


def run_code_child(serve: Callable[[CodeContext], None]) -> None:
    """Confine this process and call `serve`. Its exception is sent to the parent."""
    child.main(partial(serve_code, serve))


def serve_code(
    serve: Callable[[CodeContext], None],
    start: messages.StartRequest,
    requests: IO[bytes],
    responses: IO[bytes],
) -> None:
    package_directory, temporary_directory, *_ = start.writable_paths
    _prepare_process(package_directory, temporary_directory, start.thread_count)
    _, device = child.enter_sandbox(start, responses)
    from motionboard.models.inference.torch_adaptation import adapt_torch

    adapt_torch(device, start.thread_count)
    # Research code often parses the command line on import.
    sys.argv, sys.stdin = [entry_module.MODULE_NAME], io.StringIO()
    protocol = get_protocol(start.protocol)
    try:
        serve(CodeContext(Path(package_directory), protocol, device, requests, responses))
    except BaseException as error:
        send_message(responses, _describe_exception(error, start.writable_paths))


def serve_predictions(context: CodeContext) -> None:
    from motionboard.models.inference.code_predictor import CodePredictor

    receive_message(context.requests, messages.LoadCodeRequest)
    load_model = context.import_function("load_model")
    (checkpoint_directory := context.package_directory / CHECKPOINT_DIRECTORY).mkdir(exist_ok=True)
    predictor = CodePredictor(load_model, checkpoint_directory, context.device, context.protocol)
    send_message(context.responses, messages.LoadCodeResponse())
    while True:
        request = receive_message(context.requests, messages.PredictRequest)
        observed = receive_array(context.requests, tuple(request.shape))
        future = roll_out(predictor, observed, request.seeds, request.frame_count)
        send_message(context.responses, messages.CodeInferenceResponse(future.shape[1]), future)


def _prepare_process(package_directory: str, temporary_directory: str, thread_count: int) -> None:
    """Make the changes that confinement forbids, or that libraries read on import."""
    os.chdir(package_directory)
    tempfile.tempdir = temporary_directory
    os.environ.update(
        HOME=temporary_directory,
        TMPDIR=temporary_directory,
        TORCHINDUCTOR_CACHE_DIR=temporary_directory,
        # Without it, `getpass` reads /etc/passwd.
        USER="motionboard",
    )
    sys.dont_write_bytecode = True
    faulthandler.enable()
    # Unlike stdout, stderr is flushed after each line.
    sys.stdout = sys.stderr
    if sys.platform == "linux" and len(cores := sorted(os.sched_getaffinity(0))) > thread_count:
        # A random choice spreads concurrent children over the machine.
        os.sched_setaffinity(0, random.SystemRandom().sample(cores, thread_count))
    # An entry file may import the public API, whose source may be unreadable afterwards.
    import_module("motionboard.local_scoring")


def _describe_exception(error: BaseException, directories: list[str]) -> messages.ErrorResponse:
    """Return the traceback from the package's first frame, with relative paths."""
    first = error.__traceback__
    while first and not first.tb_frame.f_code.co_filename.startswith(directories[0]):
        first = first.tb_next
    if is_refusal := isinstance(error, MotionboardError) and not first:
        text = str(error)
    else:
        # A library's function may be the model, and then no frame is the package's.
        lines = traceback.format_exception(type(error), error, first, -_MAX_TRACEBACK_FRAMES)
        text = "".join(lines)
    output = remove_prefixes(text.encode(errors="replace"), list_path_prefixes(directories))
    response = messages.ErrorResponse(output.decode(), is_refusal)
    if isinstance(error, Exception) and (fault := to_device_fault(error)):
        response.device_fault, response.is_out_of_memory = str(fault), fault.is_out_of_memory
    return response


if __name__ == "__main__":
    run_code_child(serve_predictions)
