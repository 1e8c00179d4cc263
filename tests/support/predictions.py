"""Helpers that build and score predictions."""

import io

import numpy as np
import pytest

import motionboard
from motionboard.evaluator.baselines import extrapolate_motion


def score_predictions(benchmark, predictions):
    return motionboard.score(benchmark.name, predictions, home=benchmark.directory.parent.parent)


def get_refusal_message(benchmark, predictions):
    with pytest.raises(motionboard.Refusal) as raised:
        score_predictions(benchmark, predictions)
    message = str(raised.value)
    assert ". Expected " in message
    return message


def predict_each_scene(benchmark, predict):
    return {name: predict(scene) for name, scene in benchmark.scenes.items()}


def predict_constant_velocity(scene):
    return extrapolate_motion(scene.observed)


def predict_zero_velocity(scene):
    return extrapolate_motion(scene.observed, root_damping=0, limb_damping=0)


def predict_damped(scene):
    return extrapolate_motion(scene.observed, root_damping=0.95, limb_damping=0.8)


def predict_diverse_samples(scene):
    """Return 50 samples: a damped extrapolation, scaled and offset differently in each."""
    trajectory = extrapolate_motion(
        scene.observed, root_damping=0.9, limb_damping=0.9, frames=scene.protocol.future
    )
    last, offsets = (
        scene.observed[:, None, -1:],
        generate_noise((1, 50, 1, scene.protocol.joints, 3), 0.05),
    )
    growth = np.linspace(0, 1, scene.protocol.future, dtype=np.float32)[:, None, None]
    scales = np.linspace(0, 1.5, 50, dtype=np.float32)[:, None, None, None]
    return last + scales * (trajectory[:, None] - last) + growth * offsets


def generate_noise(shape, size, seed=0):
    return np.random.default_rng(seed).normal(0, size, shape).astype(np.float32)


def shuffle_rows(array, seed=0):
    return array[np.random.default_rng(seed).permutation(len(array))]


def encode_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def encode_npz(arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def assert_same_scores(actual, expected, rel=1e-9):
    assert actual.keys() == expected.keys()
    for scene, values in expected.items():
        assert actual[scene] == pytest.approx(values, rel=rel)


def index_scores(scores):
    """Return the values of a score list, keyed by (scene, metric, horizon_ms)."""
    return {(s["scene"], s["metric"], s["horizon_ms"]): s["value"] for s in scores}
