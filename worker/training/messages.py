"""The messages between a worker and its training child."""

from dataclasses import dataclass
from typing import Any, Literal

SeedProgress = dict[str, Any]
"""The fields of one seed's `Progress`."""


@dataclass
class TrainingRequest:
    model: str
    hyperparameters: dict[str, float]
    home: str
    benchmark: str
    seeds: list[tuple[int, str, str]]
    """Each seed with its weights path and its resume state path."""
    device: str
    model_memory_bytes: int | None = None
    """The GPU memory to leave for inference, and again for steering, or None to use it all."""


@dataclass
class ProgressReport:
    progress: SeedProgress


@dataclass
class TrainingOutcome:
    status: Literal["done", "device_fault", "transient_error", "state_mismatch", "permanent_error"]
    message: str = ""
    is_out_of_memory: bool = False


@dataclass
class CheckCodeRequest:
    """Asks for the faults of a package that can be found without training it."""


@dataclass
class TrainCodeRequest:
    train_path: str
    validation_path: str
    checkpoint_directory: str
    seed: int


@dataclass
class CodeResponse:
    """Reports that a request to submitted code has succeeded."""
