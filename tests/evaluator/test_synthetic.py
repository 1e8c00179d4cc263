import itertools

import numpy as np
import pytest

from motionboard.evaluator.synthetic import generate_recording

FPS = 75
PERSON_COUNTS = {"park": 3, "street": 3, "indoor": 3, "special_locations": 3, "complex_crowd": 6}
PELVIS, HEELS = 13, [16, 19]
CHAINS = [
    (0, 1, 10, 11, 12, 13),
    (1, 2, 3, 4, 5),
    (1, 6, 7, 8, 9),
    (13, 14, 15, 16),
    (13, 17, 18, 19),
    (3, 1, 7),  # The 18-joint skeleton connects the shoulders to the neck.
]


@pytest.fixture(scope="module", params=itertools.product(PERSON_COUNTS, (0, 1)), ids=str)
def motion(request):
    scene, seed = request.param
    return generate_recording(scene, PERSON_COUNTS[scene], 4000, seed)


def compute_speeds(points):
    return np.linalg.norm(np.diff(points, axis=1), axis=-1) * FPS


@pytest.mark.parametrize("frames", [230, 801, 12_000])
def test_any_length_stays_near_the_origin(frames):
    motion = generate_recording("street", 3, frames, 5)
    assert motion.shape == (3, frames, 20, 3)
    assert motion.dtype == np.float64
    assert np.linalg.norm(motion[..., :2], axis=-1).max() < 8


def test_motion_is_determined_by_the_arguments():
    motion = generate_recording("park", 3, 300, 1)
    assert np.array_equal(motion, generate_recording("park", 3, 300, 1))
    assert not np.allclose(motion, generate_recording("park", 3, 300, 2))
    assert not np.allclose(motion, generate_recording("street", 3, 300, 1))


@pytest.mark.parametrize("arguments", [("moon", 3, 300), ("park", 0, 300), ("park", 3, 0)])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError):
        generate_recording(*arguments, seed=0)


def test_bones_keep_their_length(motion):
    for chain in CHAINS:
        lengths = np.linalg.norm(np.diff(motion[:, :, chain], axis=2), axis=-1)
        assert np.ptp(lengths, axis=1).max() < 1e-9


def test_people_stand_on_the_floor(motion):
    assert motion[..., 2].min() > 0
    lower_heel = motion[:, :, HEELS, 2].min(axis=-1)
    assert lower_heel.max() < 0.2
    assert (lower_heel < 0.07).mean() > 0.85


def test_planted_feet_barely_slide(motion):
    heels = motion[:, :, HEELS]
    planted = heels[:, 1:, :, 2] < heels[..., 2].min(axis=1, keepdims=True) + 0.001
    assert compute_speeds(heels[..., :2])[planted].mean() < 0.03


def test_knees_bend_forward(motion):
    leftward = motion[:, :, 17] - motion[:, :, 14]
    for hip in (14, 17):
        thigh, shin = np.moveaxis(np.diff(motion[:, :, hip : hip + 3], axis=2), 2, 0)
        assert (np.sum(np.cross(thigh, shin) * leftward, axis=-1) > 0).all()


def test_speeds_are_plausible(motion):
    assert 0.5 < compute_speeds(motion[:, :, PELVIS, :2]).max() < 2.2
    assert compute_speeds(motion).max() < 9
    assert compute_speeds(motion).mean(axis=-1).min() > 0.002


def test_persons_keep_a_minimum_distance(motion):
    for first, second in itertools.combinations(motion[:, :, PELVIS, :2], 2):
        assert np.linalg.norm(first - second, axis=-1).min() > 0.5


def test_street_motion_is_faster_than_indoor_motion():
    street, indoor = (
        compute_speeds(generate_recording(scene, 3, 4000, 0)[:, :, PELVIS]).mean()
        for scene in ("street", "indoor")
    )
    assert street > 2 * indoor
