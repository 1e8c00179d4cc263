"""The messages between a worker and its sandbox child, in the order in which they are sent.

The child may answer any request with an `ErrorResponse`. Once it has loaded a model, the field
values that it sends are untrusted.
"""

from dataclasses import dataclass, field


@dataclass
class StartRequest:
    paths_by_name: list[tuple[str, str]]
    file_format: str | None
    protocol: str
    device: str
    memory_bytes: int
    gpu_memory_bytes: int
    canary_path: str | None
    writable_paths: list[str] = field(default_factory=list)
    """For code: the package's directory, the temporary directory and any other."""
    disk_bytes: int = 0
    thread_count: int = 1


@dataclass
class StartResponse:
    confinement_error: str | None
    uses_gpu: bool
    gpu_status: tuple[str, int] | None = None
    """The GPU's name and used memory in MB, if torch initialized it."""


@dataclass
class LoadRequest:
    person_counts: list[int]


@dataclass
class LoadResponse:
    architecture: str
    parameter_count: int
    mac_count: int | None
    device: str
    person_counts: list[int]
    """The requested counts that the model supports."""
    body_count: int
    """The length of the output's second axis: persons, or samples for a stochastic protocol."""
    direction_count: int


@dataclass
class LoadCodeRequest:
    """Permits the child to run the package's code."""


@dataclass
class LoadCodeResponse:
    """`load_model` has returned."""


@dataclass
class PredictRequest:
    shape: tuple[int, ...]
    """The shape of the observed windows that follow the message."""
    frame_count: int
    seeds: list[list[int]]


@dataclass
class SteerRequest:
    shape: tuple[int, ...]
    sample: int
    offsets: list[float]


@dataclass
class InferenceResponse:
    """Precedes the predicted array."""


@dataclass
class CodeInferenceResponse:
    body_count: int
    """The length of the second axis of the predicted array that follows."""


@dataclass
class ErrorResponse:
    message: str
    is_refusal: bool = False
    device_fault: str | None = None
    is_out_of_memory: bool = False
    exceeds_gpu_memory_limit: bool = False
