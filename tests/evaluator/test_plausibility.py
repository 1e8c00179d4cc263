import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from motionboard.evaluator.analysis import analyze_result
from motionboard.evaluator.multi_person import MULTI_PERSON, SKELETON
from motionboard.evaluator.plausibility import compute_plausibility
from tests.support.predictions import (
    generate_noise,
    predict_damped,
    predict_each_scene,
    predict_zero_velocity,
    score_predictions,
)

POSE = np.array([(x, 0, z) for x, z in (joint.layout_2d for joint in SKELETON.joints)])
SECONDS = np.arange(-24, 51)[:, None, None] / 25


def measure_persons(*persons):
    return compute_means(
        np.stack([np.broadcast_to(person, (75, 18, 3)) for person in persons])[None]
    )


def compute_means(motion):
    by_window = compute_plausibility(MULTI_PERSON, motion[:, :, :25], motion[:, :, 25:])
    return {key: values.mean() for key, values in by_window.items()}


def test_each_metric_has_its_analytic_value():
    x_axis, z_axis = np.array([1.0, 0, 0]), np.array([0, 0, 1.0])
    static = measure_persons(POSE)
    assert {key: value for key, value in static.items() if value} == {
        "frozen@1000": 100,
        "frozen@2000": 100,
    }
    sliding = measure_persons(POSE + SECONDS * (1.5 * x_axis + z_axis))
    assert (sliding["foot_sliding@1000"], sliding["frozen@2000"]) == pytest.approx((150, 100))
    one_foot = measure_persons(POSE + SECONDS * x_axis * (np.arange(18) == 14)[:, None])
    assert (one_foot["foot_sliding@2000"], one_foot["frozen@2000"]) == (0, 0)
    scaled = measure_persons(POSE * np.where(SECONDS > 1, 1.2, 1))
    assert (scaled["bone_stretch@1000"], scaled["bone_stretch@2000"]) == pytest.approx((0, 20))
    assert measure_persons(POSE + SECONDS**3 * x_axis)["jitter@1000"] == pytest.approx(6, rel=1e-3)
    discontinuous = measure_persons(POSE + 0.1 * x_axis * (SECONDS > 0))
    assert discontinuous["jitter@1000"] == pytest.approx(0.4 * 25**3 / 25, rel=1e-5)

    walker = POSE + (SECONDS - 1.6) * x_axis
    crossing = measure_persons(POSE, POSE + 5 * x_axis, walker)
    assert (crossing["collisions@1000"], crossing["collisions@2000"]) == (0, 100)
    assert measure_persons(POSE, walker + np.array([0, 0.3, 0]))["collisions@2000"] == 0


@given(st.floats(0, 6.28), st.integers(0, 99))
def test_metrics_are_invariant_to_rotation_translation_and_order(synthetic_benchmark, angle, seed):
    scene = synthetic_benchmark.scenes["complex_crowd"]
    motion = scene.windows[:9] + generate_noise(scene.windows[:9].shape, 0.01, seed)
    cos, sin = np.cos(angle), np.sin(angle)
    moved = motion[::-1, ::-1] @ np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]) + [3, -2, 1]
    assert compute_means(moved) == pytest.approx(compute_means(motion), rel=1e-3)


def test_trivial_models_differ_from_the_true_motion(benchmark):
    true = benchmark.true_plausibility["all"]

    def analyze_model(model):
        return analyze_result(
            score_predictions(benchmark, predict_each_scene(benchmark, model))
        ).plausibility["all"]

    assert analyze_model(predict_zero_velocity)["frozen@1000"] > true["frozen@1000"] + 50
    assert analyze_model(predict_damped)["bone_stretch@1000"] > 5 * true["bone_stretch@1000"]
    noisy = analyze_model(
        lambda scene: predict_damped(scene) + generate_noise(scene.future.shape, 0.02)
    )
    assert noisy["jitter@2000"] > 5 * true["jitter@2000"]
    diverged = analyze_model(lambda scene: generate_noise(scene.observed.shape, 1e30))
    assert np.isfinite(list(diverged.values())).all()
    assert {key.split("@")[1] for key in diverged} == {"1000"}


def test_joint_errors_average_to_the_scores(synthetic_benchmark):
    result = score_predictions(
        synthetic_benchmark, predict_each_scene(synthetic_benchmark, predict_damped)
    )
    for scene, errors in analyze_result(result).joint_errors.items():
        actual = np.mean(list(errors.values())), errors["Pelvis"], errors["Head"]
        expected = [
            np.mean([value for key, value in result.values[scene].items() if key.startswith(name)])
            for name in ("gjpe@", "rfde@", "rfde_head@")
        ]
        assert actual == pytest.approx(expected)
