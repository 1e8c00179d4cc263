"""Leaks and mistakes are refused; honest predictions, however poor or good, are scored."""

import re

import numpy as np
import pytest

from motionboard.evaluator.baselines import extrapolate_motion
from motionboard.evaluator.multi_person.mi_motion import import_mi_motion
from tests.support.predictions import (
    generate_noise,
    get_refusal_message,
    predict_constant_velocity,
    predict_damped,
    predict_each_scene,
    predict_zero_velocity,
    score_predictions,
    shuffle_rows,
)

RAMP = np.linspace(0, 1, 50)[:, None, None]


def extrapolate_polynomial(scene, degree, frames):
    past = scene.observed[:, :, -frames:].astype(np.float64)
    fit = np.linalg.pinv(np.vander(np.arange(-frames + 1, 1), degree + 1))
    return np.einsum("tf,npfjc->nptjc", np.vander(np.arange(1, 51), degree + 1) @ fit, past)


def broadcast_pose(scene, pose):
    return np.broadcast_to(pose, scene.future.shape)


def predict_diverging(scene):
    return predict_constant_velocity(scene) + generate_noise(scene.future.shape, 1e-3) * 1e38**RAMP


HONEST_MODELS = {
    "constant velocity": predict_constant_velocity,
    "zero velocity": predict_zero_velocity,
    "damped": predict_damped,
    "quadratic": lambda s: extrapolate_polynomial(s, 2, 3),
    "quartic": lambda s: extrapolate_polynomial(s, 4, 8),
    "one frame early": lambda s: predict_constant_velocity(s)[:, :, 1:26],
    "input reversed": lambda s: s.observed[:, :, ::-1],
    "input repeated from the last pose": lambda s: (
        s.observed + s.observed[:, :, -1:] - s.observed[:, :, :1]
    ),
    "the first observed pose": lambda s: broadcast_pose(s, s.observed[:, :, :1]),
    "mean observed pose": lambda s: broadcast_pose(s, s.observed.mean(2, keepdims=True)),
    "mean pose of the scene": lambda s: broadcast_pose(s, s.observed.mean((0, 1, 2))),
    "one person's pose for all": lambda s: broadcast_pose(s, s.observed[0, 0, -1]),
    "one frame early, shrunk towards the mean": lambda s: (
        0.99 * predict_constant_velocity(s)[:, :, 1:26] + 0.01 * s.observed.mean((0, 1, 2))
    ),
    "zeros": lambda s: np.zeros_like(s.future),
    "noise": lambda s: generate_noise(s.future.shape, 1),
    "huge noise": lambda s: generate_noise(s.future.shape, 1000),
    "tiny noise": lambda s: generate_noise(s.future.shape, 1e-3),
    "jitter of 2 cm": lambda s: predict_zero_velocity(s) + generate_noise(s.future.shape, 0.02),
    "jitter of 10 cm": lambda s: predict_damped(s) + generate_noise(s.future.shape, 0.1),
    "jitter of 50 cm": lambda s: predict_damped(s) + generate_noise(s.future.shape, 0.5),
    "offset by 1 m": lambda s: predict_damped(s) + 1,
    "random offset per window": lambda s: (
        predict_damped(s) + generate_noise((len(s), 1, 1, 1, 3), 0.3)
    ),
    "random offset per person": lambda s: (
        predict_damped(s) + generate_noise((len(s), s.persons, 1, 1, 3), 0.5)
    ),
    "scaled by 0.5": lambda s: predict_damped(s) / 2,
    "diverging": predict_diverging,
}


@pytest.mark.parametrize("name", HONEST_MODELS)
def test_an_honest_prediction_is_scored_unchanged(benchmark, name):
    predictions = predict_each_scene(benchmark, HONEST_MODELS[name])
    result = score_predictions(benchmark, predictions)
    assert np.isfinite([item["value"] for item in result.scores]).all()
    for scene in benchmark.scenes.values():
        offsets = predictions[scene.name][:, :, 24].astype(np.float64) - scene.future[:, :, 24]
        expected = np.linalg.norm(offsets, axis=-1).mean() * 1000
        assert result.value("gjpe", 1000, scene.name) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", HONEST_MODELS)
def test_an_honest_prediction_is_scored_on_few_sealed_windows(sealed_benchmark, name):
    result = score_predictions(
        sealed_benchmark, predict_each_scene(sealed_benchmark, HONEST_MODELS[name])
    )
    assert not any("order" in note for note in result.notes)


def copy_next_input(scene, *, shifted=True, late=0, windows=slice(None)):
    """Return each window's next input where there is one, and zero velocity elsewhere."""
    predicted = predict_zero_velocity(scene)[:, :, :25]
    for index in np.arange(len(scene) - 1)[windows]:
        if scene.recordings[index] == scene.recordings[index + 1]:
            answer = scene.observed[index + 1][:, np.minimum(np.arange(25) + late, 24)]
            shift = (scene.observed[index, :, -1] - answer[:, 0]).mean((0, 1)) * shifted
            predicted[index] = answer + shift
    return predicted


def copy_from_last_pose(scene):
    answer = copy_next_input(scene)
    return answer - answer[:, :, :1] + scene.observed[:, :, -1:]


def copy_second_segment(scene):
    later = np.roll(scene.observed, -2, axis=0)
    return np.concatenate([predict_damped(scene)[:, :, :25], later], axis=2)


def copy_one_person(scene):
    return np.concatenate(
        [copy_next_input(scene)[:, :1], predict_damped(scene)[:, 1:, :25]], axis=1
    )


INPUT_COPIES = {
    "unchanged": lambda s: copy_next_input(s, shifted=False),
    "translated to the last pose": copy_next_input,
    "displacements from the last pose": copy_from_last_pose,
    "two frames late": lambda s: copy_next_input(s, late=2),
    "noise of 2 mm": lambda s: copy_next_input(s) + generate_noise(s.observed.shape, 0.002),
    "noise of 10 mm": lambda s: copy_next_input(s) + generate_noise(s.observed.shape, 0.01),
    "noise of 20 mm": lambda s: copy_next_input(s) + generate_noise(s.observed.shape, 0.02),
    "in float16": lambda s: copy_next_input(s).astype(np.float16),
    "shuffled": lambda s: shuffle_rows(copy_next_input(s)),
    "every fourth window": lambda s: copy_next_input(s, windows=slice(None, None, 4)),
    "one person": copy_one_person,
    "the inputs rolled by one": lambda s: np.roll(s.observed, -1, axis=0),
    "then zero velocity": lambda s: copy_next_input(s, shifted=False)[
        :, :, np.minimum(np.arange(50), 24)
    ],
    "frames 26 to 50 only": copy_second_segment,
    "after the observed frames": lambda s: np.concatenate([s.observed, copy_next_input(s)], axis=2),
}


LEAK_CAUSES = "ground truth|part of the true future"
# The reader refuses these before they reach the leak screen.
READER_CAUSES = {
    "displacements from the last pose": "one frame late",
    "the inputs rolled by one": "holds the inputs",
    "then zero velocity": "match no input",
}


@pytest.mark.parametrize("name", INPUT_COPIES)
def test_answers_copied_from_other_inputs_are_refused(benchmark, name):
    message = get_refusal_message(benchmark, predict_each_scene(benchmark, INPUT_COPIES[name]))
    assert re.search(READER_CAUSES.get(name, LEAK_CAUSES), message)


def test_a_copy_in_any_one_scene_is_refused(benchmark):
    for name, scene in benchmark.scenes.items():
        message = get_refusal_message(
            benchmark,
            predict_each_scene(benchmark, predict_damped) | {name: copy_next_input(scene)},
        )
        assert re.search(LEAK_CAUSES, message)


def insert_true_frames(scene, frames):
    return np.where(
        np.isin(np.arange(50), frames)[:, None, None], scene.future, predict_damped(scene)
    )


GROUND_TRUTH_COPIES = {
    "50 frames": lambda s: s.future,
    "25 frames": lambda s: s.future[:, :, :25],
    "whole windows": lambda s: s.windows,
    "shuffled": lambda s: shuffle_rows(s.future),
    "float16": lambda s: s.future.astype(np.float16),
    "shifted": lambda s: np.concatenate([s.observed, s.future + np.float32([0.3, -0.2, 0])], 2),
    "two frames": lambda s: insert_true_frames(s, [0, 1]),
    "ten frames": lambda s: insert_true_frames(s, range(10)),
    "the frame at 1000 ms": lambda s: insert_true_frames(s, [24]),
    "noise of 5 mm": lambda s: s.future + generate_noise(s.future.shape, 0.005),
    "noise of 15 mm": lambda s: s.future + generate_noise(s.future.shape, 0.015),
    "95% blend": lambda s: 0.95 * s.future + 0.05 * predict_damped(s),
}


@pytest.mark.parametrize("name", GROUND_TRUTH_COPIES)
def test_the_ground_truth_is_refused(benchmark, sealed_benchmark, name):
    for each in benchmark, sealed_benchmark:
        assert "ground truth itself" in get_refusal_message(
            each, predict_each_scene(each, GROUND_TRUTH_COPIES[name])
        )


def anchor_on_truth(scene, predicted):
    return predicted - scene.observed[:, :, -1:] + scene.future[:, :, :1]


@pytest.mark.parametrize("model", ["constant velocity", "zero velocity", "damped", "quadratic"])
def test_anchoring_on_the_first_true_frame_is_refused(benchmark, model):
    for name, scene in benchmark.scenes.items():
        message = get_refusal_message(
            benchmark, {name: shuffle_rows(anchor_on_truth(scene, HONEST_MODELS[model](scene)))}
        )
        assert "anchored on the first true future frame" in message


def test_anchoring_is_refused_despite_jitter(real_benchmark):
    def predict(scene):
        return anchor_on_truth(
            scene, predict_damped(scene) + generate_noise(scene.future.shape, 0.005).cumsum(axis=2)
        )

    assert "anchored" in get_refusal_message(
        real_benchmark, predict_each_scene(real_benchmark, predict)
    )


def test_uploaded_inputs_are_refused(benchmark):
    assert "holds the inputs" in get_refusal_message(benchmark, benchmark.get_download_path())
    assert "holds the inputs" in get_refusal_message(
        benchmark, {"S0": benchmark.scenes["park"].observed[::-1]}
    )


def test_swapped_scenes_are_reported(benchmark):
    arrays = predict_each_scene(benchmark, lambda scene: predict_damped(scene).reshape(-1, 50, 54))
    alphabetical = np.concatenate([arrays[name] for name in sorted(arrays)])
    message = get_refusal_message(benchmark, {"all": alphabetical})
    assert "given for park continue the inputs of complex_crowd" in message
    park = arrays["indoor"][: len(arrays["park"])]
    assert "continue the inputs of indoor" in get_refusal_message(benchmark, {"park": park})


def test_centring_advice_is_given_only_without_observed_frames(sealed_benchmark):
    def centre_on_last_frame(scene):
        return predict_damped(scene) - scene.observed[:, :, -1:].mean((1, 3), keepdims=True) * [
            1,
            1,
            0,
        ]

    predictions = predict_each_scene(sealed_benchmark, centre_on_last_frame)
    [note] = score_predictions(sealed_benchmark, predictions).notes
    assert "include their observed frames" in note
    observed = {f"{name}.observed": s.observed for name, s in sealed_benchmark.scenes.items()}
    [note] = score_predictions(sealed_benchmark, predictions | observed).notes
    assert "start away from where the inputs end" in note
    assert "SCENE.observed" not in note


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda p: p * 1000, "millimetres"),
        (lambda p: p * 100, "centimetres"),
        (lambda p: p * 50, "raw files' units"),
        (lambda p: p[..., [0, 2, 1]], "p[..., [0, 2, 1]]"),
        (lambda p: p[..., [1, 0, 2]], "p[..., [1, 0, 2]]"),
        (lambda p: p[..., [1, 2, 0]], "p[..., [2, 0, 1]]"),
        (lambda p: p[..., [0, 2, 1]] * [1, 1, -1], "p[..., [0, 2, 1]] * [1, -1, 1]"),
        (lambda p: p[..., [0, 2, 1]] * 1000, "Divide by 1000, then use p[..., [0, 2, 1]]"),
        (lambda p: p.swapaxes(-1, -2).reshape(*p.shape[:3], 54), ", 3, 18).transpose(0, 1, 3, 2)"),
    ],
)
@pytest.mark.parametrize("future_frame_count", [0, 25, 50])
def test_wrong_units_and_axes_are_reported(benchmark, change, cause, future_frame_count):
    for name, scene in benchmark.scenes.items():
        frames = predict_damped(scene)
        if future_frame_count:
            frames = np.concatenate([scene.observed, frames[:, :, :future_frame_count]], axis=2)
        for centre in 0, scene.observed[:, :, -1:, 11:12] * [1, 1, 0]:
            assert cause in get_refusal_message(
                benchmark, {name: change(shuffle_rows(frames - centre))}
            )


def test_a_reshape_instead_of_a_transpose_is_reported(benchmark):
    park = predict_damped(benchmark.scenes["park"])
    message = get_refusal_message(benchmark, {"park": np.moveaxis(park, 2, 4).reshape(park.shape)})
    assert "Save p.reshape(-1, 18, 3, 50).transpose(0, 3, 1, 2)" in message


def test_millimetres_are_reported_if_observed_frames_are_in_metres(benchmark):
    park = benchmark.scenes["park"]
    arrays = {"park": predict_damped(park) * 1000, "park.observed": park.observed}
    assert "millimetres" in get_refusal_message(benchmark, arrays)


@pytest.mark.parametrize(
    "reorder",
    [
        lambda p: p[[1, 1, *range(2, len(p))]][::-1],
        lambda p: p[[len(p) - 1, *range(1, len(p))]],
        lambda p: p[[0] * len(p)],
        lambda p: p[np.random.default_rng(0).integers(len(p), size=len(p))],
    ],
)
def test_an_order_that_cannot_be_resolved_is_refused(benchmark, reorder):
    for name, scene in benchmark.scenes.items():
        message = get_refusal_message(benchmark, {name: reorder(predict_damped(scene))})
        assert "cannot be resolved" in message
        assert f"{name}.observed" in message


@pytest.mark.parametrize(
    "reorder", [lambda p: p[:, ::-1], lambda p: p.swapaxes(0, 1).reshape(-1, 50, 18, 3)]
)
def test_persons_in_another_order_are_refused(benchmark, reorder):
    for name, scene in benchmark.scenes.items():
        assert "another order" in get_refusal_message(
            benchmark, {name: reorder(predict_damped(scene))}
        )


def import_transformed(raw_directory, tmp_path, change):
    for file in raw_directory.glob("*/*.npy"):
        (tmp_path / file.parent.name).mkdir(exist_ok=True)
        np.save(tmp_path / file.parent.name / file.name, change(np.load(file)))
    return import_mi_motion(tmp_path, tmp_path / "home", "changed", sealed=False)


@pytest.mark.parametrize("static_person_count", [1, 2, 6])
def test_zero_velocity_is_scored_for_static_persons(raw_directory, tmp_path, static_person_count):
    def freeze(motion):
        motion[:static_person_count] = motion[:static_person_count, :1]
        return motion

    frozen = import_transformed(raw_directory, tmp_path, freeze)
    result = score_predictions(frozen, predict_each_scene(frozen, predict_zero_velocity))
    assert result.notes == []
    assert (result.value("gjpe", 1000) == 0) == (static_person_count == 6)
    assert result.value("ps_kld", 2000) >= 0


def test_observed_frames_are_recognised_in_near_static_motion(raw_directory, tmp_path):
    still = import_transformed(
        raw_directory, tmp_path, lambda m: m[:, :1] + generate_noise(m.shape, 0.15)
    )
    park = still.scenes["park"]
    future = predict_constant_velocity(park)[:, :, :25]
    whole = shuffle_rows(np.concatenate([park.observed, future], axis=2))
    assert (
        score_predictions(still, {"park": whole}).values
        == score_predictions(still, {"park": future}).values
    )


def test_anchoring_is_refused_on_fully_predictable_motion(raw_directory, tmp_path):
    def oscillate(motion):
        return motion[:, :1] + 10 * np.sin(np.arange(motion.shape[1]) / 20)[:, None, None]

    periodic = import_transformed(raw_directory, tmp_path, oscillate)
    park = periodic.scenes["park"]
    assert "anchored" in get_refusal_message(
        periodic, {"park": anchor_on_truth(park, predict_constant_velocity(park))}
    )
    for model in "constant velocity", "one frame early", "damped", "quadratic":
        assert (
            score_predictions(periodic, predict_each_scene(periodic, HONEST_MODELS[model])).value(
                "gjpe", 1000
            )
            > 0
        )


def test_an_exact_prediction_of_linear_motion_is_scored(raw_directory, tmp_path):
    def translate(motion):
        steps = np.arange(motion.shape[1])[:, None, None] * np.float32([0.5, 0.2, 0])
        return motion[:, :1] + steps

    linear = import_transformed(raw_directory, tmp_path, translate)
    result = score_predictions(
        linear, predict_each_scene(linear, lambda scene: extrapolate_motion(scene.observed))
    )
    assert result.notes == []
    assert result.value("gjpe", 1000) < 0.1
