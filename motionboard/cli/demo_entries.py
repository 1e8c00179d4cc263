"""The demo's submissions: simple predictors that need no training."""

from collections.abc import Callable
from functools import partial

import numpy as np

from motionboard.evaluator.baselines import extrapolate_motion
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.protocol import OVERALL, Floats

Entries = dict[str, tuple[Callable[[Benchmark], dict[str, Floats]], str]]
"""The prediction function and the description of each method."""


def _predict_damped(
    benchmark: Benchmark, *, root_damping: float, limb_damping: float
) -> dict[str, Floats]:
    scenes = benchmark.scenes.items()
    return {
        name: extrapolate_motion(
            scene.observed, root_damping=root_damping, limb_damping=limb_damping
        )
        for name, scene in scenes
    }


def _predict_nearest(benchmark: Benchmark, *, scale: float = 1) -> dict[str, Floats]:
    with np.load(benchmark.get_download_path("train")) as training:
        training_inputs, futures = training[OVERALL], training[f"{OVERALL}.future"]
    observed = benchmark.scenes[OVERALL].observed
    distances = np.square(observed[:, None, -5:] - training_inputs[:, -5:]).sum(axis=(2, 3, 4))
    displacements = (futures - training_inputs[:, -1:])[
        np.argsort(distances)[:, : benchmark.protocol.samples]
    ]
    return {OVERALL: observed[:, None, -1:] + scale * displacements}


def _predict_random_walk(benchmark: Benchmark) -> dict[str, Floats]:
    scene = benchmark.scenes[OVERALL]
    steps = np.random.default_rng(0).normal(0, 0.04, scene.prediction_shape).astype(np.float32)
    return {OVERALL: scene.observed[:, None, -1:] + steps.cumsum(axis=2)}


MULTI_PERSON: Entries = {
    "Gliding pose": (
        partial(_predict_damped, root_damping=1, limb_damping=0),
        "The last pose moves on with the pelvis.",
    ),
    "Damped velocity": (
        partial(_predict_damped, root_damping=0.9, limb_damping=0.9),
        "Each joint's step shrinks by a tenth every frame.",
    ),
    "Settling limbs": (
        partial(_predict_damped, root_damping=0.99, limb_damping=0.75),
        "The pelvis keeps moving while the limbs come to rest.",
    ),
}
STOCHASTIC: Entries = {
    "Nearest neighbours": (
        _predict_nearest,
        "The moves of the 50 training windows that end most alike.",
    ),
    "Timid neighbours": (
        partial(_predict_nearest, scale=0.5),
        "The same moves at half their size.",
    ),
    "Random walk": (_predict_random_walk, "Noise, which has the most diversity and no merit."),
}
