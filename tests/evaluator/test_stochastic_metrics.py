"""Compares the stochastic metrics with their definitions and with the published code's values."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import reference_stochastic
from motionboard.evaluator.registry import PRESETS, PROTOCOLS
from motionboard.evaluator.stochastic import metrics
from motionboard.evaluator.stochastic.neighbours import load_references
from motionboard.evaluator.stochastic.presets import H36M
from tests.support.predictions import generate_noise, predict_diverse_samples, score_predictions


def assert_matches_reference(samples, futures):
    """`futures[0]` is the window's own future, and the others are those of its neighbours."""
    rows = samples.reshape(*samples.shape[:2], -1)
    table = metrics.Futures.from_motion(futures)
    window = metrics.SampledWindow(rows, table, 0, np.arange(1, len(futures)))
    actual = metrics.WINDOW_METRICS.compute((m for m in H36M.metrics if m.per_window), window)
    expected = reference_stochastic.score_window(
        *(array.astype(float) for array in (samples, futures[0], futures))
    )
    assert {name: actual[name] for name in expected} == pytest.approx(expected, 1e-5, 1e-7)
    assert metrics.compute_joint_speeds(window.samples) == pytest.approx(
        reference_stochastic.compute_speeds(samples.astype(float)), rel=1e-5
    )


@given(st.sampled_from([1, 2, 50]), st.sampled_from([1, 2, 9, 140]), st.integers(0, 99))
def test_metrics_match_the_reference_for_any_sample_and_neighbour_count(samples, neighbours, seed):
    pose = generate_noise((16, 3), 0.3, seed)
    futures = pose + generate_noise((neighbours, 12, 16, 3), 0.02, seed + 1).cumsum(axis=1)
    assert_matches_reference(
        pose + generate_noise((samples, 12, 16, 3), 0.02, seed + 2).cumsum(axis=1), futures
    )


@pytest.mark.parametrize("noise_m", [0, 1e-6, 1e-4, 1e-2])
def test_metrics_stay_accurate_near_the_truth(noise_m):
    futures = generate_noise((16, 3), 0.5) + generate_noise((5, 100, 16, 3), 0.01, 1).cumsum(axis=1)
    samples = np.repeat(futures, 10, axis=0)
    assert_matches_reference(samples + generate_noise(samples.shape, noise_m, 2), futures)
    samples[:, 50:] += 0.05
    assert_matches_reference(samples + generate_noise(samples.shape, noise_m, 2), futures)


@pytest.mark.parametrize("jittery_count", [2, 40])
def test_mmade_finds_the_best_sample_behind_those_with_lower_bounds(jittery_count):
    """Jitter cancels within a segment, so a jittery sample has a far lower bound than error."""
    futures = generate_noise((20, 1, 16, 3), 0.01).repeat(48, axis=1)
    samples = generate_noise((50, 1, 16, 3), 0.1, 1).repeat(48, axis=1)
    samples[:jittery_count] *= 0.3
    samples[:jittery_count, ::2] += 0.2
    samples[:jittery_count, 1::2] -= 0.2
    assert_matches_reference(samples, futures)


def test_diverged_sample_affects_only_diversity():
    futures, samples = generate_noise((3, 12, 16, 3), 0.3), generate_noise((50, 12, 16, 3), 0.3, 1)
    samples[7] *= 1e30
    assert_matches_reference(samples, futures)


@pytest.mark.parametrize("name", ["stochastic_benchmark", "real_stochastic_benchmark"])
def test_group_scores_match_the_reference(request, name):
    benchmark = request.getfixturevalue(name)
    scene = benchmark.scenes["all"]
    result = score_predictions(benchmark, {"all": (predicted := predict_diverse_samples(scene))})
    last = scene.observed[:, -1].reshape(len(scene), -1).astype(float)
    neighbours = np.linalg.norm(last[:, None] - last, axis=-1) < 0.5
    assert np.array_equal(load_references(scene.file).neighbours, neighbours)
    assert np.array_equal(
        benchmark.groups["multimodal"].windows, np.flatnonzero(neighbours.sum(1) > 1)
    )

    action, group = min(benchmark.disjoint_groups.items(), key=lambda item: len(item[1]))
    rows = group.windows
    by_window = [
        reference_stochastic.score_window(
            predicted[i], scene.future[i], scene.future[neighbours[i]]
        )
        for i in rows
    ]
    expected = {
        metric: np.mean([actual[metric] for actual in by_window]) for metric in by_window[0]
    }
    expected["apde"] = np.mean(
        [
            abs(
                actual["apd"]
                - reference_stochastic.compute_diversity(scene.future[neighbours[index]])
            )
            for actual, index in zip(by_window, rows, strict=True)
            if neighbours[index].sum() > 1
        ]
    )
    differences = (
        np.mean([reference_stochastic.compute_speeds(predicted[i]) for i in rows], 0)
        - reference_stochastic.compute_speeds(scene.future[rows]).mean()
    )
    expected["cmd"] = sum(
        (60 - step) * abs(difference) for step, difference in enumerate(differences, 1)
    )
    assert {m: result.value(m, scene=action) for m in expected} == pytest.approx(expected, rel=1e-5)
    for metric in "ade", "cmd":
        by_action = [
            len(g) * result.value(metric, scene=n) for n, g in benchmark.disjoint_groups.items()
        ]
        assert result.value(metric) == pytest.approx(sum(by_action) / len(scene))


def test_scores_match_the_golden_values(monkeypatch, tmp_path):
    directory = os.environ.get("MOTIONBOARD_TEST_REFERENCE")
    if not directory:
        pytest.skip("MOTIONBOARD_TEST_REFERENCE names no directory with stochastic-golden.npz")
    golden = np.load(Path(directory, "stochastic-golden.npz"))
    protocol = replace(H36M, key="golden", observed=4, future=12, step=12, samples=6)
    dataset = replace(PRESETS["h36m"], protocol=protocol, raw_joints=17, kept_joints=[*range(17)])
    monkeypatch.setitem(PROTOCOLS, "golden", protocol)
    windows = np.concatenate([golden["observed"], golden["future"]], axis=1)
    recordings = np.pad(windows, [(0, 0), (0, 1), (1, 0), (0, 0)])
    titles = [f"Class{kind} {number:02}" for number, kind in enumerate(golden["class_ids"])]
    np.savez(tmp_path / "a.npz", positions_3d={"S9": dict(zip(titles, recordings, strict=True))})
    benchmark = dataset.import_dataset(tmp_path / "a.npz", tmp_path, "golden", sealed=False)

    result = score_predictions(benchmark, {"all": golden["predictions"][np.argsort(titles)]})
    for scene, key in ("all", "all_windows"), ("multimodal", "skip_singletons"):
        actual = [result.value(name.lower(), scene=scene) for name in golden["metric_names"]]
        assert actual == pytest.approx(golden[key], rel=1e-6)
