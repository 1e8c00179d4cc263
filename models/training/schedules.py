"""Learning rate schedules."""

from collections.abc import Callable
from fractions import Fraction

Schedule = Callable[[int, int], float]
"""Maps a zero-based epoch and the stage's epoch count to a learning rate factor."""


def compute_constant_factor(epoch: int, epochs: int) -> float:
    return 1


def compute_linear_decay(
    epoch: int, epochs: int, constant_fraction: Fraction = Fraction(1, 5)
) -> float:
    """Return 1 for `constant_fraction` of the epochs, then decay linearly to almost zero."""
    constant_epochs = int(epochs * constant_fraction)
    return 1 - max(0, epoch - constant_epochs) / (epochs - constant_epochs + 1)


def build_step_schedule(interval: int, factor: float) -> Schedule:
    return lambda epoch, _: factor ** (epoch // interval)


def build_multistep_schedule(milestones: tuple[int, ...], factor: float) -> Schedule:
    return lambda epoch, _: factor ** sum(epoch >= milestone for milestone in milestones)
