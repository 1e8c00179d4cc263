"""The training progress of one seed. The web process imports it, so it must not import torch."""

from dataclasses import dataclass, field
from typing import TypedDict

from motionboard.evaluator.protocol import Metric

_CURVE_POINTS = 200
_MILLIMETRES = {"mm": 1, "cm": 10, "m": 1000}


def convert_to_metric_unit(metric: Metric, millimetres: float) -> float:
    return millimetres / _MILLIMETRES[metric.unit]


def format_with_unit(metric: Metric, millimetres: float) -> str:
    return f"{metric.format_value(convert_to_metric_unit(metric, millimetres))} {metric.unit}"


class Epoch(TypedDict):
    epoch: int
    loss: float
    validation_mm: float
    """The ranking metric on the validation split, in millimetres regardless of its display unit."""


class Preparation(TypedDict):
    """The progress of a pretraining stage, which is any stage before the last."""

    title: str
    epochs: int
    step: int
    losses: list[float]
    """The mean loss of each finished epoch."""


@dataclass
class Progress:
    """Steps, epochs and losses refer to the last stage. The field names are stored as JSON keys."""

    seed: int
    steps_per_epoch: int
    epochs: int
    device: str
    step: int = 0
    seconds: float = 0
    history: list[Epoch] = field(default_factory=list)
    """The epochs that were validated."""
    best_epoch: int | None = None
    losses: list[list[float]] = field(default_factory=list)
    """Pairs of a step and the mean loss since the pair before it."""
    untrained_mm: float = 0
    """The error of the first step's predictions."""
    epoch_loss_sum: float = 0
    preparations: list[Preparation] = field(default_factory=list)
    preparation_seconds: float = 0
    """The part of `seconds` spent in pretraining stages."""
    stage: int = 0
    validation_windows: int = 0
    validated: int | None = None
    """The number of windows validated so far, or None outside validation."""

    @property
    def pretraining_stage(self) -> Preparation | None:
        return self.preparations[self.stage] if self.stage < len(self.preparations) else None

    @property
    def stage_step(self) -> int:
        return self.pretraining_stage["step"] if self.pretraining_stage else self.step

    def count_step(self) -> None:
        if self.pretraining_stage:
            self.pretraining_stage["step"] += 1
        else:
            self.step += 1

    def add_seconds(self, seconds: float) -> None:
        self.seconds += seconds
        if not self.step:
            self.preparation_seconds = self.seconds

    @property
    def steps(self) -> int:
        return self.steps_per_epoch * self.epochs

    def add_losses(self, latest: list[float]) -> None:
        """Record the losses of the most recently counted steps."""
        self.epoch_loss_sum += sum(latest)
        if self.pretraining_stage:
            return
        span = -(-self.steps // _CURVE_POINTS)
        for index, loss in enumerate(latest, self.step - len(latest)):
            count = index % span
            mean = self.losses.pop()[1] if count else 0
            self.losses.append([index + 1, (mean * count + loss) / (count + 1)])
