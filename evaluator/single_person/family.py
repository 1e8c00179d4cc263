"""The single-person protocol family."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from motionboard.evaluator.multi_person.family import MultiPersonFamily
from motionboard.evaluator.protocol import OVERALL, Floats, Protocol

if TYPE_CHECKING:
    from motionboard.evaluator.partitions import Partitions


class SinglePersonFamily(MultiPersonFamily):
    """Arrays have no persons axis. One array holds every window, and actions are groups of it."""

    name = "single-person"
    has_persons_axis = False
    has_single_array = True
    # In Human3.6M's smooth motion, an honest linear model finds up to a tenth of the detail.
    detail_threshold_scale = 1.5
    default_metric_names = ("mpjpe", "mpjpe_running")

    def list_output_shapes(self, protocol: Protocol, persons: int) -> list[tuple[int, ...]]:
        return [shape[1:] for shape in super().list_output_shapes(protocol, persons)]

    def prepare_directory(
        self,
        protocol: Protocol,
        window_groups: list[str],
        training_motion: Iterable[tuple[str, Floats]],
        directory: Path,
        partitions: Partitions,
    ) -> dict[str, dict[str, Any]]:
        from motionboard.evaluator.partitions import build_group_manifests

        scene_by_group = dict.fromkeys(sorted(set(window_groups)), OVERALL)
        return build_group_manifests(scene_by_group, {OVERALL: np.array(window_groups)}, partitions)
