from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import reference_metrics
from motionboard.evaluator import allocator
from motionboard.evaluator.multi_person import MULTI_PERSON, metrics
from motionboard.evaluator.scoring import score_parameter_free
from tests.support.predictions import (
    generate_noise,
    predict_damped,
    predict_each_scene,
    predict_zero_velocity,
    score_predictions,
)

compute_pose_errors = partial(metrics.compute_pose_errors, protocol=MULTI_PERSON)
random_cases = given(
    seed=st.integers(0, 2**31), windows=st.integers(1, 70), persons=st.integers(1, 6)
)


def generate_motion(seed, windows, persons, frames=50):
    shape = windows, persons, frames, 18, 3
    return generate_noise(shape, 0.02, seed).cumsum(axis=2) + generate_noise(
        (windows, persons, 1, 18, 3), 2, seed
    )


@random_cases
def test_pose_errors_match_the_reference_loop(seed, windows, persons):
    predicted, future = (
        generate_motion(seed, windows, persons),
        generate_motion(seed + 1, windows, persons),
    )
    actual = compute_pose_errors(predicted, future)
    for name, expected in reference_metrics.compute_pose_errors_by_window(
        predicted, future
    ).items():
        np.testing.assert_allclose(actual[name], expected, rtol=1e-5)


@random_cases
def test_spectrum_scores_match_the_reference_fft(seed, windows, persons):
    true, predicted = (
        generate_motion(seed, windows, persons, 75),
        generate_motion(seed + 1, windows, persons),
    )
    actual = metrics.compute_spectrum_scores(
        predicted[:, :, 25:], metrics.compute_reference_spectra(true, MULTI_PERSON), MULTI_PERSON
    )
    expected = reference_metrics.compute_spectrum_scores(
        predicted, reference_metrics.compute_reference_spectra(true)
    )
    assert actual == pytest.approx(expected, rel=1e-8)


@random_cases
def test_translation_changes_global_error_but_not_aligned_error(seed, windows, persons):
    future = generate_motion(seed, windows, persons).astype(np.float64)
    errors = compute_pose_errors(future + np.array([0.03, 0, -0.04]), future)
    for name in "gjpe", "rfde", "rfde_head":
        np.testing.assert_allclose(errors[name], 50)
    np.testing.assert_allclose(errors["ajpe"], 0, atol=1e-9)


def test_each_horizon_reads_one_frame_and_each_root_one_joint():
    future = np.zeros((1, 2, 25, 18, 3))
    predicted = future.copy()
    predicted[0, 0, 1, 11, 0] = 0.36
    predicted[0, 1, 24, 0, 2] = 0.72
    errors = {name: rows[0] for name, rows in compute_pose_errors(predicted, future).items()}
    np.testing.assert_allclose(errors["gjpe"], [10, 0, 0, 0, 0, 0, 20])
    np.testing.assert_allclose(errors["ajpe"], [170, 0, 0, 0, 0, 0, 20])
    np.testing.assert_allclose(errors["rfde"], [180, 0, 0, 0, 0, 0, 0])
    np.testing.assert_allclose(errors["rfde_head"], [0, 0, 0, 0, 0, 0, 360])


def test_error_at_2000_ms_reads_the_fiftieth_frame():
    future = np.zeros((1, 2, 50, 18, 3))
    predicted = future.copy()
    predicted[0, 0, 48] = 5
    predicted[0, 1, 49, 3] = 0.216, 0, 0.288
    errors = compute_pose_errors(predicted, future)
    np.testing.assert_allclose(errors["gjpe_2s"], [[10]])
    np.testing.assert_array_equal(errors["gjpe"], np.zeros((1, 7)))
    assert "gjpe_2s" not in compute_pose_errors(predicted[:, :, :25], future)


def test_broadcastable_shapes_raise_value_error():
    with pytest.raises(ValueError, match="cannot compare"):
        compute_pose_errors(generate_motion(0, 4, 1), generate_motion(0, 4, 3))


def test_static_pose_spectrum_matches_the_reference_fft(synthetic_benchmark):
    park = synthetic_benchmark.scenes["park"]
    expected = reference_metrics.compute_spectrum_scores(
        predict_zero_velocity(park), reference_metrics.compute_reference_spectra(park.windows)
    )
    actual = score_predictions(synthetic_benchmark, {"park": predict_zero_velocity(park)}).values[
        "park"
    ]
    assert {key: actual[key] for key in expected} == pytest.approx(expected, rel=1e-6)


def test_overall_is_the_mean_over_scenes_and_scenes_over_windows(benchmark):
    result = score_predictions(benchmark, predict_each_scene(benchmark, predict_damped))
    by_scene = [result.window_errors[f"{name}.ajpe"][:, 2].mean() for name in benchmark.scenes]
    assert result.value("ajpe", 320) == pytest.approx(np.mean(by_scene))
    assert len(result.scores) == 6 * (4 * 7 + 1 + 2 + 2 * 5)
    by_scene = [result.window_errors[f"{name}.ajpe"].mean() for name in benchmark.scenes]
    assert result.value("ajpe") == pytest.approx(np.mean(by_scene))


def test_spectrum_scores_include_the_true_motion_value(synthetic_benchmark):
    park = synthetic_benchmark.scenes["park"]
    expected = reference_metrics.compute_spectrum_scores(
        park.future, reference_metrics.compute_reference_spectra(park.windows)
    )
    scores = score_predictions(synthetic_benchmark, {"park": predict_damped(park)}).scores
    true_values = {
        f"{s['metric']}@{s['horizon_ms']}": s["true_motion"] for s in scores if "true_motion" in s
    }
    assert true_values == pytest.approx(expected)


def test_predictions_in_a_temporary_file_score_the_same(synthetic_benchmark, monkeypatch):
    expected = score_parameter_free(synthetic_benchmark, "constant-velocity")
    monkeypatch.setattr(allocator, "MAX_IN_MEMORY_ARRAY_BYTES", 1000)
    assert not allocator.allocate_floats((251,)).flags.owndata
    assert score_parameter_free(synthetic_benchmark, "constant-velocity").values == expected.values
