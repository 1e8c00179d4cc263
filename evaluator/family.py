"""The interface that each protocol family implements, and the one that each dataset preset does.

The registry imports every family and preset, so their methods import scorers and importers only
when they are called.
"""

import typing
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict, Unpack

if TYPE_CHECKING:
    from motionboard.evaluator.benchmark import Benchmark, Origin
    from motionboard.evaluator.custom.config import Config
    from motionboard.evaluator.formats.npy import StoredArray
    from motionboard.evaluator.importing.notes import Note
    from motionboard.evaluator.partitions import Partitions
    from motionboard.evaluator.protocol import Floats, ProgressCallback, Protocol
    from motionboard.evaluator.results import Batch, Result
    from motionboard.evaluator.skeleton import Skeleton


class Scorer(typing.Protocol):
    """The functions of a family's `scoring` module."""

    def check_headers(self, benchmark: Benchmark, arrays: Sequence[StoredArray]) -> None:
        """Raise every `Refusal` that follows from the names, shapes and dtypes of `arrays`."""

    def warm_caches(self, benchmark: Benchmark) -> None:
        """Compute what scoring caches about `benchmark`, so that no submission waits for it."""

    def score_arrays(
        self, benchmark: Benchmark, arrays: Sequence[StoredArray], progress: ProgressCallback
    ) -> Result:
        """Validate, align and score uploaded arrays."""

    def score_batches(
        self, benchmark: Benchmark, batches: Iterable[Batch], *, screened: bool
    ) -> Result:
        """Score a model's output as it is: reordering would let one window answer another.

        If `screened`, predictions that contain leaked answers raise `LeakRefusal`.
        """

    def compute_joint_errors_mm(
        self, predicted: Floats, future: Floats, protocol: Protocol
    ) -> Floats:
        """Return the error of each joint of the skeleton, with shape (windows, joints)."""

    def compute_validation_errors_mm(
        self, predicted: Floats, future: Floats, protocol: Protocol
    ) -> Floats:
        """Return the ranking metric of each window of finite predictions."""

    def find_best_sample(self, predicted: Floats, future: Floats) -> int | None:
        """Return the index of one window's best sample, or None if there is no sample axis."""

    def list_reference_files(self, benchmark: Benchmark) -> list[Path]:
        """Return the files that scoring reads besides the manifest and the windows."""


@dataclass(frozen=True)
class ProtocolFamily(ABC):
    """What protocols that differ only in skeleton, frame rate and window length have in common."""

    name: ClassVar[str]
    has_persons_axis: ClassVar[bool]
    """Whether an input window is (persons, frames, joints, 3) and not (frames, joints, 3).

    Only such windows are centred on the floor for a model.
    """
    has_sample_axis: ClassVar[bool]
    """Whether a prediction is (samples, frames, joints, 3), and not shaped like an input."""
    takes_noise: ClassVar[bool]
    """Whether a model receives seeded random numbers."""
    is_root_relative: ClassVar[bool]
    """Whether arrays omit the root joint."""
    has_single_array: ClassVar[bool]
    """Whether one array stores all scenes, which are then groups of its windows."""
    joint_error_title: ClassVar[str]
    max_screened_windows: ClassVar[int]
    """The number of windows of a scene that the leak screen samples."""
    detail_threshold_scale: ClassVar[float] = 1
    """The multiple of the leak screen's usual share of detail that a prediction may contain."""
    max_test_windows: ClassVar[int | None] = None

    @abstractmethod
    def load_scorer(self) -> Scorer: ...

    @abstractmethod
    def list_output_shapes(self, protocol: Protocol, persons: int) -> list[tuple[int, ...]]:
        """Return the shapes that a model may output for one window, the largest first."""

    @abstractmethod
    def read_protocol(
        self, config: Config, skeleton: Skeleton, *, rate: float, observed: int, future: int
    ) -> Protocol:
        """Build the protocol of a custom dataset, reading the family's own keys from `config`."""

    def serialize_window_keys(self, protocol: Protocol) -> dict[str, Any]:
        """Return the keys under [windows] from which `read_protocol` builds `protocol` again."""
        return {}

    def get_group_name(self, protocol: Protocol, scene: str, recording: str) -> str:
        """Return the group in which a validation recording of the array `scene` is scored."""
        return scene

    @abstractmethod
    def get_training_stride(self, protocol: Protocol) -> int:
        """Return the default stride of a custom dataset's training windows, in frames."""

    @abstractmethod
    def prepare_directory(
        self,
        protocol: Protocol,
        window_groups: list[str],
        training_motion: Iterable[tuple[str, Floats]],
        directory: Path,
        partitions: Partitions,
    ) -> dict[str, dict[str, Any]]:
        """Write a custom dataset's reference files, and return each partition's manifest keys.

        `window_groups` has the scene name of each test window. `training_motion` yields the name
        and the motion of each training recording.
        """


class ImportOptions(TypedDict, total=False):
    origin: Origin
    sealed: bool | None
    private: Collection[str]
    progress: ProgressCallback
    note: Note


@dataclass(frozen=True, eq=False)
class DatasetPreset(ABC):
    """A public dataset. A subclass adds the fields that define its split, and its importer."""

    name: str
    protocol: Protocol
    source: str
    """What the PATH of `motionboard import` names."""

    @abstractmethod
    def import_dataset(
        self, path: Path, home: Path, name: str, **options: Unpack[ImportOptions]
    ) -> Benchmark:
        """Import the files at `path` as the benchmark `name` in `home`."""
