"""Motionboard: a self-hosted leaderboard for 3D human motion prediction."""

from importlib import import_module
from typing import TYPE_CHECKING

from motionboard.evaluator.errors import MotionboardError, Refusal
from motionboard.version import __version__

if TYPE_CHECKING:
    from motionboard.client.api import Client
    from motionboard.evaluator.results import Result
    from motionboard.local_comparison import compare
    from motionboard.local_scoring import evaluate, load_dataset, predict, score
    from motionboard.models.inference.export import export_onnx

__all__ = [
    "Client",
    "MotionboardError",
    "Refusal",
    "Result",
    "__version__",
    "compare",
    "evaluate",
    "export_onnx",
    "load_dataset",
    "predict",
    "score",
]

# These are imported on first use, so that each command imports only what it needs.
_MODULES = {
    "Client": "client.api",
    "Result": "evaluator.results",
    "compare": "local_comparison",
    "evaluate": "local_scoring",
    "load_dataset": "local_scoring",
    "predict": "local_scoring",
    "score": "local_scoring",
    "export_onnx": "models.inference.export",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'motionboard' has no attribute {name!r}")
    return getattr(import_module(f"motionboard.{_MODULES[name]}"), name)
