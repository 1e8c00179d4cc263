"""The stochastic protocol family."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from motionboard.evaluator.custom.config import Config, ConfigError
from motionboard.evaluator.family import ProtocolFamily, Scorer
from motionboard.evaluator.protocol import Floats, Protocol
from motionboard.evaluator.skeleton import Skeleton

if TYPE_CHECKING:
    from motionboard.evaluator.partitions import Partitions

_DETERMINISTIC_KEYS = (
    *("metrics", "ranking_metric", "skeleton.joint_weights", "skeleton.total_weight"),
    *("windows.horizons_ms", "windows.horizon_frames", "windows.shortest_future"),
)


class StochasticFamily(ProtocolFamily):
    name = "stochastic"
    has_persons_axis = False
    has_sample_axis = True
    takes_noise = True
    is_root_relative = True
    has_single_array = True
    joint_error_title = "Error of each joint in the best sample (mm)"
    max_screened_windows = 96
    # The neighbour search compares all pairs of windows.
    max_test_windows = 20_000

    def load_scorer(self) -> Scorer:
        from motionboard.evaluator.stochastic import scoring

        return scoring

    def list_output_shapes(self, protocol: Protocol, persons: int) -> list[tuple[int, ...]]:
        sample_axes = (protocol.samples,), (1,), ()
        return [(*axis, protocol.future, protocol.joints, 3) for axis in sample_axes]

    def read_protocol(
        self, config: Config, skeleton: Skeleton, *, rate: float, observed: int, future: int
    ) -> Protocol:
        from motionboard.evaluator.stochastic import build_stochastic_protocol

        for key in _DETERMINISTIC_KEYS:
            if key in config:
                raise ConfigError(
                    f"{key} does not apply: stochastic metrics are fixed, and use the whole future."
                )
        return build_stochastic_protocol(
            "custom", "Custom", skeleton, rate=rate, observed=observed, future=future
        )

    def get_group_name(self, protocol: Protocol, scene: str, recording: str) -> str:
        from motionboard.evaluator.stochastic.recordings import parse_action

        # A custom dataset stores the scenes of its test recordings only.
        return scene if protocol.definition else parse_action(recording.rpartition("/")[2])

    def get_training_stride(self, protocol: Protocol) -> int:
        return protocol.observed

    def prepare_directory(
        self,
        protocol: Protocol,
        window_groups: list[str],
        training_motion: Iterable[tuple[str, Floats]],
        directory: Path,
        partitions: Partitions,
    ) -> dict[str, dict[str, Any]]:
        from motionboard.evaluator.stochastic.importer import prepare_directory
        from motionboard.evaluator.stochastic.recordings import PoseRecording

        train = [PoseRecording("", name, poses) for name, poses in training_motion]
        return prepare_directory(protocol, window_groups, {}, train, directory, partitions)
