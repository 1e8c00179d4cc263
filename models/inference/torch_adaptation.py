"""Adapts torch in this process, so that research code runs unedited in the sandbox."""

import inspect
import os
import warnings
from typing import Any

import torch
from torch.utils.data import DataLoader

_SINGLE_PROCESS_ARGUMENTS: dict[str, Any] = {
    "num_workers": 0,
    "timeout": 0,
    "multiprocessing_context": None,
    "prefetch_factor": None,
    "persistent_workers": False,
}


def adapt_torch(device: str, thread_count: int) -> None:
    if torch.get_num_threads() > thread_count:
        torch.set_num_threads(thread_count)
    # The package is code already, so a pickle of its own can do nothing more.
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    warnings.filterwarnings("ignore", "Environment variable TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    _disable_loader_processes()
    _redirect_gpu_storages(device)
    if device == "cpu":
        # An entrant cannot know whether the worker has a GPU. `Module.cuda` calls this method.
        torch.Tensor.cuda = lambda self, *_, **__: self  # type: ignore[method-assign]


def _disable_loader_processes() -> None:
    """Make every `DataLoader` load in this process, which cannot start another."""
    initialize = DataLoader.__init__

    def initialize_single_process(*arguments: Any, **keywords: Any) -> None:
        bound = inspect.signature(initialize).bind(*arguments, **keywords)
        initialize(**bound.arguments | _SINGLE_PROCESS_ARGUMENTS)

    DataLoader.__init__ = initialize_single_process  # type: ignore[method-assign]


def _redirect_gpu_storages(device: str) -> None:
    """Make `torch.load` put tensors that were saved on any GPU on `device`."""

    def restore(storage: Any, location: str) -> Any:
        if not location.startswith(("cuda", "mps")):
            return None
        return storage if device == "cpu" else storage.cuda()

    # The lowest priority is tried first.
    torch.serialization.register_package(0, lambda _: None, restore)
