"""The limb metrics: values of SkeletonDiffusion's code, analytic values and unusual skeletons."""

import numpy as np
import pytest

from motionboard.evaluator.limbs import LIMB_METRICS, list_limb_pairs, list_limbs
from motionboard.evaluator.plausibility import compute_plausibility
from motionboard.evaluator.single_person.protocols import AMASS
from motionboard.evaluator.skeleton import Joint, Skeleton
from motionboard.evaluator.stochastic import build_stochastic_protocol
from motionboard.evaluator.stochastic.presets import H36M, HUMANEVA


def build_skeleton(parents, root=0):
    return Skeleton(tuple(Joint(f"J{j}", p, (0, 0)) for j, p in enumerate(parents)), root)


def compute_limb_means(skeleton, predicted, future):
    protocol = build_stochastic_protocol("test", "Test", skeleton, rate=12, observed=3, future=12)
    values = compute_plausibility(protocol, future[:, :3], predicted, future)
    return [
        values[key].mean() for name in LIMB_METRICS.entries if (key := f"{name}@1000") in values
    ]


def generate_motion(joint_count):
    random = np.random.RandomState(0)
    poses = random.normal(0, 0.3, (8, 1, 1, joint_count, 3))
    motion = poses + random.normal(0, 0.005, (8, 7, 12, joint_count, 3)).cumsum(2)
    return motion[:, 1:], motion[:, 0]


@pytest.mark.parametrize(
    ("skeleton", "expected"),
    [
        (H36M.skeleton, [3.679365, 4.337903, 1.106817, 1.349931, 2.651198]),
        (AMASS.skeleton, [3.199448, 3.804916, 1.011342, 1.238482, 2.148356]),
    ],
)
def test_limb_metrics_match_the_released_code(skeleton, expected):
    actual = compute_limb_means(skeleton, *generate_motion(len(skeleton.joints) - 1))
    assert actual == pytest.approx(expected, rel=1e-5)


def test_scaled_pose_is_stretched_and_keeps_its_angles():
    future = np.repeat(generate_motion(14)[1][:, :1], 12, axis=1)
    scales = np.tile([1.0, 1.2], 6)[:, None, None]
    actual = compute_limb_means(HUMANEVA.skeleton, (future * scales)[:, None], future)
    assert actual == pytest.approx([10, 20 / 2**0.5, 20, 20, 0], abs=1e-3)
    assert (len(list_limbs(HUMANEVA.skeleton)), len(list_limb_pairs(HUMANEVA.skeleton))) == (14, 11)


@pytest.mark.parametrize(
    ("parents", "root", "limb_count", "metric_count"),
    [
        ([-1, 0], 0, 0, 0),
        ([-1, 0, 1], 0, 1, 4),
        ([-1, 0, 0, 0, 0], 0, 4, 4),
        ([-1, 0, 1, 2, 3], 2, 3, 5),
    ],
)
def test_any_skeleton_has_finite_values(parents, root, limb_count, metric_count):
    skeleton = build_skeleton(parents, root)
    predicted, future = generate_motion(len(parents) - 1)
    future[:, :, -1] = future[:, :, len(parents) - 3]
    values = compute_limb_means(skeleton, 1e30 * predicted, future)
    assert (len(list_limbs(skeleton)), np.isfinite(values).sum()) == (limb_count, metric_count)


def test_board_shows_limb_stretch_in_place_of_bone_stretch():
    names = [metric.name for metric in H36M.terms[-1].groups]
    assert names == [*LIMB_METRICS.entries, "jitter", "frozen"]
