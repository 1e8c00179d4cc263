"""Zero velocity on each preset, against the values that the papers' loaders and scorers give."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from motionboard import evaluate
from motionboard.evaluator.registry import PRESETS
from motionboard.evaluator.results import Batch

EXPECTED = json.loads(Path(__file__).with_name("zero_velocity_by_preset.json").read_text())


@pytest.fixture
def datasets_directory():
    if not (directory := os.environ.get("MOTIONBOARD_TEST_DATASETS")):
        pytest.skip("MOTIONBOARD_TEST_DATASETS is not set")
    return Path(directory)


def assert_expected_scores(preset, directory, home, **options):
    benchmark = PRESETS[preset].import_dataset(directory, home, "real", sealed=False, **options)
    protocol = benchmark.protocol

    def predict_batches():
        for scene in benchmark.scenes.values():
            for rows in np.array_split(np.arange(len(scene.ids)), len(scene.ids) // 512 + 1):
                poses = scene.observed[rows][..., -1:, :, :].reshape(
                    len(rows), scene.persons, 1, -1, 3
                )
                yield Batch(scene, rows, poses.repeat(protocol.future, axis=2))

    result = protocol.family.load_scorer().score_batches(
        benchmark, predict_batches(), screened=False
    )
    horizons_ms = protocol.ranking.metric.horizons_ms
    for scene, metrics in EXPECTED[preset].items():
        for metric, expected in metrics.items():
            actual = [result.value(metric, ms, scene) for ms in horizons_ms]
            assert actual == pytest.approx(expected, rel=1e-4), (scene, metric)


def link_file(target, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target.resolve())


@pytest.mark.parametrize("preset", ["h36m-256", "h36m-8", "h36m-all"])
def test_real_h36m(datasets_directory, tmp_path, preset):
    for action in EXPECTED[preset]:
        for file in datasets_directory.glob(f"h36m/S5/{action}_?.txt"):
            link_file(file, tmp_path / "data/S5" / file.name)
    assert_expected_scores(preset, tmp_path / "data", tmp_path / "home")


@pytest.mark.parametrize("preset", ["somof", "somof-rc"])
def test_real_somof(datasets_directory, tmp_path, preset):
    assert_expected_scores(preset, datasets_directory / "somof", tmp_path, origin="official")


def test_real_somof_validation_split(datasets_directory, tmp_path):
    PRESETS["somof"].import_dataset(datasets_directory / "somof", tmp_path, "real")
    result = evaluate("real", lambda x: x[:, :, -1:].repeat(14, axis=2), home=tmp_path)
    actual = [result.value("vim", ms) for ms in (100, 240, 500, 640, 900)]
    assert actual == pytest.approx([20.8967, 40.7526, 71.2611, 81.8368, 97.157], rel=1e-4)


def test_real_amass_recording(datasets_directory, tmp_path):
    link_file(datasets_directory / "amass/20_13_poses.npz", tmp_path / "data/BMLrub/20/13.npz")
    assert_expected_scores("amass", tmp_path / "data", tmp_path / "home")


def test_seeded_cmu_umpm(tmp_path):
    windows = np.random.RandomState(0).normal(0, 0.01, (20, 3, 75, 45)).cumsum(2).astype("float32")
    np.save(tmp_path / "test_3_75_mocap_umpm.npy", windows)
    assert_expected_scores("cmu-umpm", tmp_path, tmp_path / "home")
