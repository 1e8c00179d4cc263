import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.coverage import (
    DESIGNS,
    simulate_coverage,
    simulate_false_alarms,
    simulate_recording_means,
)
from motionboard.evaluator.stats.intervals import Clusters, find_ties_with_leader
from motionboard.evaluator.stats.student_t import compute_critical_t, compute_two_sided_p
from tests.support.predictions import predict_damped, predict_each_scene, score_predictions

strata = st.lists(st.lists(st.integers(1, 40), min_size=3, max_size=8).map(tuple), min_size=1)


def test_t_distribution_matches_tables_and_closed_forms():
    degrees_of_freedom = np.array([1, 2, 3, 4, 10, 30, 120.0])
    table = [12.706, 4.303, 3.182, 2.776, 2.228, 2.042, 1.980]
    assert compute_critical_t(0.05, degrees_of_freedom) == pytest.approx(table, abs=6e-4)
    assert compute_critical_t(0.01, degrees_of_freedom)[3] == pytest.approx(4.604, abs=6e-4)
    t = np.geomspace(0.01, 1e4, 30)
    assert compute_two_sided_p(t, np.ones(30)) == pytest.approx(
        2 * np.arctan(1 / t) / np.pi, rel=1e-9
    )
    assert compute_two_sided_p(t, np.full(30, 2.0)) == pytest.approx(
        1 - t / np.sqrt(t**2 + 2), rel=1e-6
    )


def test_equal_recordings_give_the_textbook_interval():
    means = np.array([101.0, 140.0, 95.0, 122.0, 180.0])
    estimate = Clusters(((7,) * 5,)).estimate_mean(means)
    assert (estimate.value, estimate.degrees_of_freedom) == pytest.approx((means.mean(), 4))
    assert estimate.compute_margin() == pytest.approx(
        2.77645 * means.std(ddof=1) / 5**0.5, rel=1e-5
    )


@given(strata, st.integers(0, 99))
def test_more_windows_per_recording_leave_the_margin_unchanged(strata, seed):
    clusters = Clusters(tuple(strata))
    denser = Clusters(tuple(tuple(10 * size for size in sizes) for sizes in strata))
    means = simulate_recording_means(clusters, 0.5, (3,), seed)
    estimate = clusters.estimate_mean(means)
    assert denser.estimate_mean(means).compute_margin() == pytest.approx(estimate.compute_margin())
    assert clusters.estimate_mean(5 - 2 * means).compute_margin() == pytest.approx(
        2 * estimate.compute_margin()
    )
    assert (estimate.degrees_of_freedom <= sum(len(sizes) - 1 for sizes in strata) + 1e-9).all()
    at_threshold = clusters.estimate_mean(
        means - (estimate.value - estimate.compute_margin(6))[:, None]
    )
    assert at_threshold.compute_p_value(6) == pytest.approx(0.05, rel=1e-3)


@pytest.mark.parametrize("design", DESIGNS)
def test_coverage_and_false_positive_rate_are_nominal(design):
    clusters = DESIGNS[design]
    for correlation in 0.1, 0.9:
        assert 0.94 < simulate_coverage(clusters, correlation, trials=5000) < 0.995
    assert simulate_coverage(clusters, 1, skewed=True, trials=5000) > 0.9
    assert simulate_false_alarms(clusters, 2, trials=600) < 0.07
    assert simulate_false_alarms(clusters, 20, trials=600) < 0.07


def test_small_consistent_difference_is_significant_and_large_noisy_one_is_not():
    clusters = DESIGNS["5 equal recordings"]
    leader = np.array([100.0, 300.0, 150.0, 80.0, 220.0])
    consistent, noisy = leader + np.array([[2.0, 2.1, 1.9, 2.2, 1.8], [90, -30, 40, -20, 20]])
    board = np.array([consistent, leader, noisy, leader, leader + 1])
    p = clusters.estimate_mean(board - leader).compute_p_value()
    assert find_ties_with_leader(p, 1).tolist() == [False, True, True, True, False]


def test_score_interval_is_computed_from_recording_means(benchmark):
    result = score_predictions(benchmark, predict_each_scene(benchmark, predict_damped))
    margins = {(s["scene"], s["metric"], s["horizon_ms"]): s.get("margin") for s in result.scores}
    scene, errors = benchmark.scenes["indoor"], result.window_errors["indoor.ajpe"][:, 3]
    groups = [errors[np.equal(scene.recordings, name)] for name in set(scene.recordings)]
    expected = Clusters((tuple(map(len, groups)),)).estimate_mean(
        np.array(list(map(np.mean, groups)))
    )
    assert expected.value == pytest.approx(result.value("ajpe", 400, "indoor"))
    assert margins["indoor", "ajpe", 400] == pytest.approx(expected.compute_margin())
    assert margins["all", "ps_kld", 2000] is None
    assert all((value is None) == key[1].startswith("ps_") for key, value in margins.items())
