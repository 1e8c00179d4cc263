"""Computes the ranking metric on the validation split, which selects the best epoch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import Floats, Indices
from motionboard.evaluator.split_file import SplitScene
from motionboard.models.training.stages import Stage
from motionboard.models.training.window_data import read_scenes

# The samples of one window take about a megabyte.
_BATCH_WINDOWS = 64
_MAX_COST_FRACTION = 1 / 4
# Enough to compare epochs, which all get the same windows and noise.
_MIN_WINDOWS = 64
# A packed split may have a window at every frame, and neighbouring windows have similar errors.
_MAX_PACKED_WINDOWS = 1024


def plan_validation(windows: int, stage: Stage[Any]) -> tuple[int, range]:
    """Return the number of windows to validate, and the epochs, always including the last.

    The plan does not depend on timing, so that every machine selects the same epoch.
    """
    if not stage.steps_per_validated_window:
        return windows, range(1, stage.epochs + 1)
    epoch_budget = _MAX_COST_FRACTION * len(stage.batches) / stage.steps_per_validated_window
    interval = min(math.ceil(min(windows, _MIN_WINDOWS) / epoch_budget), stage.epochs)
    budget = max(1, round(epoch_budget * interval))
    first_epoch = interval + stage.epochs % interval
    return min(windows, budget), range(first_epoch, stage.epochs + 1, interval)


def _list_groups(scene: SplitScene) -> list[Indices]:
    """Return the rows of each group of `scene`. A stochastic scene's actions are pooled."""
    if scene.protocol.family.has_sample_axis:
        return [np.arange(len(scene))]
    groups = np.array(scene.groups)
    return [np.flatnonzero(groups == name) for name in np.unique(groups)]


class Validation:
    def __init__(self, benchmark: Benchmark, stage: Stage[Any], device: torch.device) -> None:
        self._protocol = protocol = benchmark.protocol
        scenes = read_scenes(benchmark, "validation")
        total = sum(map(len, scenes))
        limit = min(total, _MAX_PACKED_WINDOWS) if scenes[0].packed else total
        self.windows, self.epochs = plan_validation(limit, stage)
        self._batches_by_group: list[list[tuple[Tensor, Floats]]] = []
        groups = [(scene, rows) for scene in scenes for rows in _list_groups(scene)]
        for scene, rows in groups:
            observed, future = scene.observed, scene.future
            count = math.ceil(self.windows * len(rows) / total)
            indices = rows[(2 * np.arange(count) + 1) * len(rows) // (2 * count)]
            centre = protocol.compute_centre(observed[indices])
            inputs = torch.from_numpy(observed[indices] - centre).to(device)
            size = _BATCH_WINDOWS if protocol.family.has_sample_axis else count
            futures = np.split(future[indices] - centre, range(size, count, size))
            self._batches_by_group.append(list(zip(inputs.split(size), futures, strict=True)))

    def compute_error_mm(self, predict: Callable[[Tensor], Tensor]) -> float:
        """Return the ranking metric's mean over groups, or infinity for non-finite predictions."""
        compute_errors = self._protocol.family.load_scorer().compute_validation_errors_mm
        group_means = []
        for batches in self._batches_by_group:
            errors = []
            for observed, future in batches:
                predicted = predict(observed).cpu().numpy()
                if not np.isfinite(predicted).all():
                    return math.inf
                errors.append(compute_errors(predicted, future, self._protocol))
            group_means.append(np.concatenate(errors).mean())
        return float(np.mean(group_means))

    def compute_zero_velocity_mm(self) -> float:
        def repeat_last_pose(observed: Tensor) -> Tensor:
            bodies = observed.reshape(len(observed), -1, *observed.shape[-3:])
            return bodies[:, :, [-1] * self._protocol.step]

        return self.compute_error_mm(repeat_last_pose)
