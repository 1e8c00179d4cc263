"""A child that imports libraries while it waits for its one model: torch weights, or code."""

import os
import select
import sys
from importlib import import_module
from typing import IO

from motionboard.worker.sandbox import child, code_child
from motionboard.worker.sandbox.messages import StartRequest

# Most useful first. None may start a thread, which could not be confined.
_PRELOADED_MODULES = (
    *("torch", "motionboard.models.inference.torch_predictor", "motionboard.local_scoring"),
    # einops and torch's optimizers import torch._dynamo on first use, which takes seconds.
    *("torch._dynamo", "einops", "scipy.fft", "scipy.linalg", "scipy.spatial", "scipy.signal"),
)


def _preload_modules() -> None:
    """Import `_PRELOADED_MODULES`, until a request arrives or the parent closes the pipe."""
    os.environ.update(child.TORCH_ENVIRONMENT)
    for name in _PRELOADED_MODULES:
        if select.select([sys.stdin], [], [], 0)[0]:
            break
        import_module(name)


def _serve_model(start: StartRequest, requests: IO[bytes], responses: IO[bytes]) -> None:
    if start.file_format == "code":
        code_child.serve_code(code_child.serve_predictions, start, requests, responses)
    else:
        child.serve_requests(start, requests, responses)


if __name__ == "__main__":
    child.main(_serve_model, _preload_modules)
