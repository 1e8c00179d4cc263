"""Benchmarks in the packed format, imported from clips of generated motion."""

import numpy as np
import pytest

from motionboard.evaluator.baselines import extrapolate_motion
from motionboard.evaluator.importing.clips import Clip, import_clips
from motionboard.evaluator.multi_person.protocols import SOMOF
from motionboard.evaluator.single_person.protocols import H36M_256

ACTIONS = "walking", "walkingdog", "eating", "smoking", "posing", "sitting", "waiting", "phoning"


def generate_motion(protocol, seed, frame_count, persons=2):
    """Return one body's joints, each swaying smoothly and unpredictably, with a little jitter."""
    *leading, _, joints, _ = protocol.get_input_shape(persons)
    generator = np.random.default_rng(seed)
    kernel = np.exp(-((np.arange(-18, 19) / 6) ** 2))
    noise = generator.normal(0, 0.03, (*leading, frame_count + len(kernel) - 1, joints, 3))
    sway = np.lib.stride_tricks.sliding_window_view(noise, len(kernel), axis=-3) @ kernel
    pose = np.random.default_rng(0).normal(0, 0.4, (*leading, 1, joints, 3))
    return (pose + sway + generator.normal(0, 5e-4, sway.shape)).astype(np.float32)


def list_action_clips(protocol=H36M_256):
    """Return two test takes of each action, whose windows overlap and repeat, and three others."""
    clips = [
        Clip(
            f"S5/{action}_{take}",
            "test",
            generate_motion(protocol, [index, take], 200),
            [100, 3, 4, 60, 3, 30, *range(80, 80 + 3 * index, 3)],
            group=action,
        )
        for index, action in enumerate(ACTIONS)
        for take in (1, 2)
    ]
    others = ("train", "eating"), ("validation", "eating"), ("validation", "posing")
    return clips + [
        Clip(f"S1/{seed}", split, generate_motion(protocol, seed, 90), range(16), group=action)
        for seed, (split, action) in enumerate(others, 100)
    ]


def predict_damped_motion(scene):
    frames = scene.protocol.future
    return extrapolate_motion(
        scene.observed, root_damping=0.8, limb_damping=0.8, frames=frames, root=0
    )


@pytest.fixture(scope="session")
def single_person_benchmark(shared_home):
    return import_clips(H36M_256, list_action_clips(), shared_home, "actions", sealed=False)


@pytest.fixture(scope="session")
def abutting_benchmark(shared_home):
    """Ten recordings of eight windows, each of which starts where the one before it ends."""
    clips = (
        Clip(f"pair{seed}", "test", generate_motion(SOMOF, seed, 240), range(0, 240, 30), "3dpw")
        for seed in range(10)
    )
    return import_clips(SOMOF, clips, shared_home, "abutting", sealed=False)
