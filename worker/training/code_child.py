"""The sandboxed child that checks a package's entry file, or calls its `train_model`."""

import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from motionboard.evaluator.datasets import WindowDataset
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.code_package import CHECKPOINT_DIRECTORY
from motionboard.worker.processes.ipc import receive_message, send_message
from motionboard.worker.sandbox.code_child import CodeContext, run_code_child
from motionboard.worker.training.messages import CheckCodeRequest, CodeResponse, TrainCodeRequest

_PARAMETERS = {
    "train_model": (
        "train_dataset",
        "validation_dataset",
        "checkpoint_directory",
        "device",
        "seed",
    ),
    "load_model": ("checkpoint_directory", "device"),
}


def serve_request(context: CodeContext) -> None:
    request = receive_message(context.requests, CheckCodeRequest, TrainCodeRequest)
    if isinstance(request, CheckCodeRequest):
        _import_with_signature(context, "train_model")
        _check_load_model(context)
    else:
        _train_seed(context, request)
    for stream in sys.__stdout__, sys.__stderr__:
        if stream and not stream.closed:
            stream.flush()
    send_message(context.responses, CodeResponse())


def _train_seed(context: CodeContext, request: TrainCodeRequest) -> None:
    from motionboard.models.inference.code_predictor import seed_generators

    paths = request.train_path, request.validation_path
    datasets = [WindowDataset(Path(path), context.protocol.spec) for path in paths]
    train_model = context.import_function("train_model")
    seed_generators(request.seed)
    train_model(*datasets, Path(request.checkpoint_directory), context.device, request.seed)


def _import_with_signature(context: CodeContext, name: str) -> Callable[..., Any]:
    """Return the entry file's function `name`, or raise `Refusal` if the site cannot call it."""
    signature = inspect.signature(function := context.import_function(name), follow_wrapped=False)
    try:
        signature.bind(*_PARAMETERS[name])
    except TypeError:
        raise Refusal.from_mismatch(
            f"The parameters of {name} are ({', '.join(signature.parameters)})",
            expected=f"({', '.join(_PARAMETERS[name])})",
            fix="The site passes them by position",
        ) from None
    return function


def _check_load_model(context: CodeContext) -> None:
    """Call `load_model` without checkpoints, and raise the errors that no checkpoint can fix."""
    load_model = _import_with_signature(context, "load_model")
    (directory := context.package_directory / CHECKPOINT_DIRECTORY).mkdir(exist_ok=True)
    try:
        load_model(directory, context.device)
    except ImportError as error:
        # Training may write a module into the checkpoint directory.
        if not any(CHECKPOINT_DIRECTORY in str(name) for name in (error.name, *sys.path)):
            raise
    except (Exception, SystemExit) as error:
        # An UnboundLocalError may come from a loop over the empty directory.
        if type(error) is NameError or isinstance(error, SyntaxError):
            raise


if __name__ == "__main__":
    # Give scoring priority. Each thread has its own niceness, so set it before any starts.
    os.nice(10)
    # By default, ten redraws of a progress bar in each second would displace the rest of the log.
    os.environ["TQDM_MININTERVAL"] = "5"
    run_code_child(serve_request)
