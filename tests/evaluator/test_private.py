"""Private test recordings: each partition is scored independently of the other."""

import shutil

import numpy as np
import pytest

from motionboard.evaluator.analysis import analyze_result
from motionboard.evaluator.benchmark import open_benchmark
from motionboard.evaluator.errors import MotionboardError, NotFound
from motionboard.evaluator.multi_person.mi_motion import import_mi_motion
from motionboard.evaluator.registry import PRESETS
from motionboard.evaluator.scoring import score_parameter_free
from motionboard.evaluator.stochastic.videopose3d import read_archive
from tests.support.predictions import (
    get_refusal_message,
    predict_damped,
    predict_diverse_samples,
    predict_each_scene,
    score_predictions,
)

PRIVATE = ["S0_2[78]", "S1_3", "S2_4*", "S3_7", "S4_1"]


@pytest.fixture(scope="module", params=["multi-person", "stochastic"])
def partitioned(request, raw_directory, humaneva_archive, tmp_path_factory):
    """Return a benchmark with private recordings, and one benchmark for each partition alone."""
    home, standalones = tmp_path_factory.mktemp("partitions"), []
    if request.param == "multi-person":
        combined = import_mi_motion(raw_directory, home, "whole", private=PRIVATE)
        for number, other in enumerate(combined.partitions[::-1]):
            names = [
                f"{n}.npy"
                for group in other.disjoint_groups.values()
                for n in group.recording_sizes
            ]
            shutil.copytree(raw_directory, home / "raw", ignore=shutil.ignore_patterns(*names))
            standalones.append(import_mi_motion(home / "raw", home, f"alone{number}"))
            shutil.rmtree(home / "raw")
        return combined, standalones
    combined = PRESETS["humaneva"].import_dataset(
        humaneva_archive, home, "whole", private=["Validate/S2/*"]
    )
    for number, excluded in enumerate([["Validate/S2"], ["Validate/S1", "Validate/S3"]]):
        subjects = {
            name: recordings
            for name, recordings in read_archive(humaneva_archive).items()
            if name not in excluded
        }
        np.savez(home / "archive.npz", positions_3d=subjects)
        standalones.append(
            PRESETS["humaneva"].import_dataset(home / "archive.npz", home, f"alone{number}")
        )
    return combined, standalones


def predict_benchmark(benchmark):
    return predict_each_scene(
        benchmark,
        predict_diverse_samples if benchmark.protocol.family.has_sample_axis else predict_damped,
    )


def assert_close(values, expected):
    assert values == {scene: pytest.approx(row, rel=1e-6) for scene, row in expected.items()}


def match_rows(partition, scene, standalone):
    """Return the rows of `scene` in `partition`, in the shuffled window order of `standalone`."""
    rows = {
        (scene.recordings[row], scene.starts[row]): row for row in partition.partition_rows[scene]
    }
    other = standalone.scenes[scene.name]
    assert len(rows) == len(other)
    return [rows[window] for window in zip(other.recordings, other.starts, strict=True)]


def assert_same_result(result, expected):
    assert_close(result.values, expected.values)
    for actual_values, expected_values in zip(
        analyze_result(result), analyze_result(expected), strict=True
    ):
        assert_close(actual_values, expected_values)
    actual_values, expected_values = (
        [item.get("margin", 0) for item in r.scores] for r in (result, expected)
    )
    assert actual_values == pytest.approx(expected_values, rel=1e-5)
    for key, errors in result.window_errors.items():
        scene = result.benchmark.scenes[key.partition(".")[0]]
        rows = match_rows(result.benchmark, scene, expected.benchmark)
        assert len(errors) == len(scene) > len(rows)
        np.testing.assert_allclose(errors[rows], expected.window_errors[key], rtol=1e-6)
        assert np.isnan(np.delete(errors, rows, axis=0)).all()


def test_partition_scores_equal_those_of_a_standalone_benchmark(partitioned):
    combined, standalones = partitioned
    predicted = predict_benchmark(combined)
    from_files, baseline = (
        score_predictions(combined, predicted),
        score_parameter_free(combined, "constant-velocity"),
    )
    for results, standalone in zip(
        [(from_files, baseline), (from_files.private, baseline.private)], standalones, strict=True
    ):
        partition = results[0].benchmark
        subset = {
            s.name: predicted[s.name][match_rows(partition, s, standalone)]
            for s in partition.partition_rows
        }
        assert_same_result(results[0], score_predictions(standalone, subset))
        assert_same_result(results[1], score_parameter_free(standalone, "constant-velocity"))
        assert_close(partition.true_motion, standalone.true_motion)
        assert_close(partition.true_plausibility, standalone.true_plausibility)


def test_private_predictions_do_not_affect_public_results(partitioned):
    combined, _ = partitioned
    before = score_predictions(combined, predicted := predict_benchmark(combined))
    for scene, rows in combined.private.partition_rows.items():
        predicted[scene.name][rows] += 0.25
    after = score_predictions(combined, predicted)
    assert (after.values, after.notes, analyze_result(after)) == (
        before.values,
        [],
        analyze_result(before),
    )
    np.testing.assert_equal(after.window_errors, before.window_errors)
    np.testing.assert_equal(after.predictions, before.predictions)
    assert after.private.values["all"] != before.private.values["all"]
    assert "The predictions start" in after.private.notes[0]


def test_private_answers_are_refused_as_copies(partitioned):
    combined, _ = partitioned
    predicted = predict_benchmark(combined)
    for scene, rows in combined.private.partition_rows.items():
        future = scene.future[rows]
        predicted[scene.name][rows] = (
            future[:, None] if combined.protocol.family.has_sample_axis else future
        )
    assert "ground truth itself" in get_refusal_message(combined, predicted)


def test_private_partition_cannot_be_opened_by_name(partitioned):
    combined, standalones = partitioned
    assert (combined.private.name, combined.private.is_private) == ("whole.private", True)
    assert combined.private.scenes is combined.scenes
    assert combined.window_counts["test"] == sum(item.window_counts["test"] for item in standalones)
    with pytest.raises(NotFound):
        open_benchmark(combined.directory.parents[1], "whole.private")


def test_private_recordings_are_sealed_despite_no_sealed(
    partitioned, raw_directory, humaneva_archive, tmp_path
):
    combined, _ = partitioned
    notes = []
    options = {"sealed": False, "note": notes.append}
    if combined.protocol.key == "humaneva":
        private = ["Validate/S2/*"]
        forced = PRESETS["humaneva"].import_dataset(
            humaneva_archive, tmp_path, "new", private=private, **options
        )
    else:
        forced = import_mi_motion(raw_directory, tmp_path, "new", private=PRIVATE, **options)
    assert (forced.sealed, forced.data_hash) == (True, combined.data_hash)
    assert "sealed despite --no-sealed" in notes[0]


def test_private_selection_changes_the_data_hash(humaneva_archive, stochastic_benchmark, tmp_path):
    one, other = (
        PRESETS["humaneva"].import_dataset(
            humaneva_archive, tmp_path, name, private=[f"*/{name}/*"]
        )
        for name in ("S1", "S2")
    )
    assert len({stochastic_benchmark.data_hash, one.data_hash, other.data_hash}) == 3


@pytest.mark.parametrize(
    ("private", "cause"),
    [
        (["S0_27"], "scene street would have no private"),
        ([*PRIVATE, "S2_*"], "scene indoor would have no public"),
        ([*PRIVATE, "S0_0"], "'S0_0' cannot be private"),
    ],
)
def test_every_scene_needs_public_and_private_recordings(raw_directory, tmp_path, private, cause):
    with pytest.raises(MotionboardError, match=cause):
        import_mi_motion(raw_directory, tmp_path, "invalid", private=private)
