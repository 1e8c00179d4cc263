"""Scoring on the protocols whose metrics are chosen by name, and whose windows repeat or abut."""

import numpy as np
import pytest

from benchmarks.coverage import DESIGNS, simulate_coverage
from motionboard.evaluator.multi_person.metrics import compute_pose_errors
from motionboard.evaluator.multi_person.protocols import CMU_UMPM, SOMOF
from motionboard.evaluator.single_person.protocols import AMASS, H36M_256, H36M_JOINTS
from tests.support.packed_benchmarks import ACTIONS, predict_damped_motion
from tests.support.predictions import (
    generate_noise,
    get_refusal_message,
    score_predictions,
    shuffle_rows,
)


def compute_errors(protocol, persons):
    """Return the metrics of random offsets, and the offsets in millimetres."""
    offsets = generate_noise((4, persons, protocol.future, protocol.joints, 3), 0.1)
    return compute_pose_errors(offsets, np.zeros_like(offsets), protocol), 1000.0 * offsets


def test_h36m_error_is_a_mean_over_32_joints():
    errors, offsets = compute_errors(H36M_256, 1)
    distances = np.zeros((4, 25, 32))
    distances[..., H36M_JOINTS] = np.linalg.norm(offsets[:, 0], axis=-1)
    distances[..., [16, 20, 23, 24, 28, 31]] = distances[..., [13, 19, 22, 13, 27, 30]]
    by_frame = distances.mean(axis=-1)
    assert errors["mpjpe"] == pytest.approx(by_frame[:, [1, 3, 7, 9, 13, 17, 21, 24]], rel=1e-5)
    assert errors["mpjpe_running"][:, 3] == pytest.approx(by_frame[:, :10].mean(axis=1), rel=1e-5)


def test_horizon_labels_select_frames():
    errors, offsets = compute_errors(AMASS, 1)
    expected = np.linalg.norm(offsets[:, 0, 24, 4:], axis=-1).mean(axis=1)
    assert errors["mpjpe"][:, -1] == pytest.approx(expected, rel=1e-5)
    errors, offsets = compute_errors(SOMOF, 2)
    lengths = np.linalg.norm(offsets[:, :, [1, 3, 7, 9, 13]].reshape(4, 2, 5, 39), axis=-1)
    assert errors["vim"] == pytest.approx(lengths.mean(axis=1) / 10, rel=1e-5)


@pytest.mark.parametrize("protocol", [H36M_256, AMASS, SOMOF, CMU_UMPM], ids=lambda p: p.key)
def test_skeleton_is_symmetric_and_drawn_as_one_tree(protocol):
    skeleton = protocol.skeleton
    assert skeleton.mirror_indices is not None
    assert skeleton.drawn_parents.count(-1) == 1
    drawn = protocol.to_drawn_skeleton(np.zeros((1, *protocol.get_input_shape(2))))
    assert drawn.shape[3] == len(skeleton.drawn_parents)


@pytest.fixture(scope="module")
def predicted(single_person_benchmark):
    return predict_damped_motion(single_person_benchmark.scenes["all"])


@pytest.fixture(scope="module")
def result(single_person_benchmark, predicted):
    return score_predictions(single_person_benchmark, {"all": predicted})


def test_actions_count_equally_and_only_their_mean_has_an_interval(result):
    assert result.value() == pytest.approx(np.mean([result.value(scene=a) for a in ACTIONS]))
    assert result.value() != pytest.approx(result.window_errors["all.mpjpe"].mean(), rel=1e-4)
    assert {score["scene"] for score in result.scores if "margin" in score} == {"all"}
    for name in "8 actions of 2", "15 actions of 2":
        assert simulate_coverage(DESIGNS[name], 1, skewed=True, trials=2000) > 0.935


def test_other_layouts_give_the_same_scores(single_person_benchmark, predicted, result):
    scene, groups = single_person_benchmark.scenes["all"], single_person_benchmark.groups
    observed = np.asarray(scene.observed)
    layouts = [
        {"flat": predicted.reshape(len(scene), 25, 66)},
        {"all": predicted[:, None]},
        {"all": np.concatenate([observed, predicted], axis=1)},
        {"all": np.concatenate([observed[:, -1:], predicted], axis=1)},
        {"all": shuffle_rows(predicted), "all.ids": shuffle_rows(np.array(scene.ids))},
        {"all": shuffle_rows(predicted), "all.observed": shuffle_rows(observed)},
        {"all": np.concatenate([predicted[groups[name].windows] for name in sorted(groups)])},
        {f"pred_{n.replace('dog', '_dog')}": predicted[g.windows] for n, g in groups.items()},
    ]
    for arrays in layouts:
        assert score_predictions(single_person_benchmark, arrays).values == result.values


def test_mistakes_are_refused_with_their_fix(single_person_benchmark, predicted):
    scene = single_person_benchmark.scenes["all"]
    late = np.concatenate([scene.observed[:, -1:], predicted[:, :-1]], axis=1)
    cases = {
        "cannot be resolved": {"all": shuffle_rows(predicted)},
        "Divide by 1000": {"all": 1000 * predicted},
        "swapped or mirrored axes": {"all": predicted[..., [0, 2, 1]]},
        "one frame late": {"all": late},
        f"({len(scene)}, 25, 22, 3) for all: windows, frames": {"all": predicted[:, :10]},
        "keep [2, 3, 4, 5, 7,": {"all": np.zeros((len(scene), 25, 96))},
        "no such array for walkingdog": {"walking": predicted[:12]},
        "ground truth itself": {"all": np.asarray(scene.future)},
    }
    for expected, arrays in cases.items():
        assert expected in get_refusal_message(single_person_benchmark, arrays)


def test_poor_predictions_of_overlapping_windows_keep_their_order(single_person_benchmark):
    observed = np.asarray(single_person_benchmark.scenes["all"].observed)
    for poses in (
        observed[:, :1],
        observed.mean(axis=1, keepdims=True),
        observed[[0] * len(observed), -1:],
    ):
        notes = score_predictions(single_person_benchmark, {"all": poses.repeat(25, axis=1)}).notes
        assert not any("order" in note for note in notes)


def test_interpolation_towards_the_next_window_is_refused(abutting_benchmark):
    scene = abutting_benchmark.scenes["3dpw"]
    honest = predict_damped_motion(scene)
    assert score_predictions(abutting_benchmark, {"3dpw": honest}).notes == []
    last, following = scene.observed[:, :, -1:], np.roll(scene.observed[:, :, :1], -1, axis=0)
    leaked = last + (following - last) * np.arange(1, 15)[:, None, None] / 15
    leaked[7::8] = honest[7::8]
    assert "later inputs show" in get_refusal_message(abutting_benchmark, {"3dpw": leaked})
