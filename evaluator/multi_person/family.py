"""The multi-person protocol family."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from motionboard.evaluator.family import ProtocolFamily, Scorer
from motionboard.evaluator.protocol import Floats, Protocol
from motionboard.evaluator.skeleton import Skeleton

if TYPE_CHECKING:
    from motionboard.evaluator.custom.config import Config
    from motionboard.evaluator.partitions import Partitions


class MultiPersonFamily(ProtocolFamily):
    name = "multi-person"
    has_persons_axis = True
    has_sample_axis = False
    takes_noise = False
    is_root_relative = False
    has_single_array = False
    joint_error_title = "Error of each joint (mm)"
    max_screened_windows = 384
    default_metric_names: ClassVar[tuple[str, ...]] = ()
    """The metrics of a protocol that names none. If it is empty, they are MI-Motion's."""

    def load_scorer(self) -> Scorer:
        from motionboard.evaluator.multi_person import scoring

        return scoring

    def list_output_shapes(self, protocol: Protocol, persons: int) -> list[tuple[int, ...]]:
        return [(persons, frames, protocol.joints, 3) for frames in protocol.frame_counts[::-1]]

    def read_protocol(
        self, config: Config, skeleton: Skeleton, *, rate: float, observed: int, future: int
    ) -> Protocol:
        from motionboard.evaluator.custom.metrics import read_deterministic_protocol

        return read_deterministic_protocol(
            config, self, skeleton, rate=rate, observed=observed, future=future
        )

    def serialize_window_keys(self, protocol: Protocol) -> dict[str, Any]:
        horizons_ms = protocol.ranking.metric.horizons_ms
        frames = list(protocol.frame_by_horizon.values())
        keys = {"shortest_future": protocol.step, "horizons_ms": horizons_ms}
        return keys | ({"horizon_frames": frames} if frames else {})

    def get_training_stride(self, protocol: Protocol) -> int:
        return -(-protocol.observed // 5)

    def prepare_directory(
        self,
        protocol: Protocol,
        window_groups: list[str],
        training_motion: Iterable[tuple[str, Floats]],
        directory: Path,
        partitions: Partitions,
    ) -> dict[str, dict[str, Any]]:
        from motionboard.evaluator.multi_person.spectra import save_spectra

        return save_spectra(protocol, directory, partitions)
