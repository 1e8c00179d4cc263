"""The interface through which every model is run, and the autoregressive rollout."""

import typing
from collections.abc import Sequence

import numpy as np

from motionboard.evaluator.protocol import Floats, Protocol

Seeds = Sequence[Sequence[int]]
"""For each window, the seed sequence of its noise."""


class StepPredictor(typing.Protocol):
    def predict(self, observed: Floats, seeds: Seeds) -> Floats:
        """Predict (windows, persons or samples, frames, joints, 3), each window independently."""


class Predictor(StepPredictor, typing.Protocol):
    architecture: str
    parameters: int
    device: str
    directions: int
    """The number of latent directions for `steer`, which is 0 for most models."""

    def supports_persons(self, persons: int) -> bool: ...

    def run_probe(self, persons: int) -> Floats:
        """Return the prediction for one random window."""

    def count_macs(self, persons: int) -> int | None:
        """Return the multiply-accumulates of one call on one window, or None if uncountable."""

    def steer(self, observed: Floats, sample: int, offsets: Sequence[float]) -> Floats:
        """Return one sample of one window, moved by `offsets` standard deviations."""


def roll_out(predictor: StepPredictor, observed: Floats, seeds: Seeds, frames: int) -> Floats:
    """Predict `frames` frames, feeding predictions back as input if one call returns fewer."""
    future = predictor.predict(observed, seeds)
    while future.shape[2] < frames:
        predicted = future.reshape(*observed.shape[:-3], *future.shape[2:])
        latest = np.concatenate([observed, predicted], axis=-3)[..., -observed.shape[-3] :, :, :]
        future = np.concatenate([future, predictor.predict(latest, seeds)], axis=2)
    return future[:, :, :frames]


def generate_random_windows(protocol: Protocol, windows: int, persons: int) -> Floats:
    """Generate observed frames of randomly drifting poses, for probing a model."""
    generator = np.random.default_rng(persons)

    def randn(frames: int, joints: int) -> Floats:
        return generator.standard_normal((windows, persons, frames, joints, 3), np.float32)

    steps = 0.02 * randn(1, 1) + 0.005 * randn(protocol.observed, protocol.joints)
    position = randn(1, 1) * protocol.family.has_persons_axis
    observed: Floats = position + 0.3 * randn(1, protocol.joints) + steps.cumsum(axis=2)
    return observed.reshape(windows, *protocol.get_input_shape(persons))


def count_matmul_macs(output_shape: Sequence[int], contracted: int) -> int:
    """Count the multiply-accumulates of a matrix product or a convolution."""
    return int(np.prod(output_shape, dtype=np.int64)) * int(contracted)


def count_einsum_macs(equation: str, shapes: Sequence[Sequence[int]]) -> int | None:
    terms = equation.replace(" ", "").split("->")[0].split(",")
    if len(terms) > 2 or "." in equation:
        return None
    lengths: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        lengths |= dict(zip(term, shape, strict=True))
    return count_matmul_macs(list(lengths.values()), len(terms) - 1)
