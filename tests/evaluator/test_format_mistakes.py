"""Format mistakes are reported, and valid predictions that resemble them are scored unchanged."""

import numpy as np
import pytest

from motionboard import Refusal
from motionboard.evaluator.baselines import extrapolate_motion
from motionboard.evaluator.custom.importer import import_custom
from motionboard.evaluator.formats.mistakes import check_batch_formats
from motionboard.evaluator.results import Batch
from tests.support import custom_datasets
from tests.support.predictions import (
    encode_npz,
    generate_noise,
    get_refusal_message,
    predict_damped,
    predict_each_scene,
    score_predictions,
    shuffle_rows,
)


@pytest.fixture(scope="module")
def custom_benchmarks(tmp_path_factory):
    home = tmp_path_factory.mktemp("custom")
    descriptions = {
        "duets": custom_datasets.MULTI_PERSON_TOML,
        "solos": custom_datasets.STOCHASTIC_TOML,
    }
    return {
        name: import_custom(
            custom_datasets.write_dataset(home / name, text) / "duets.toml", home, name, sealed=True
        )
        for name, text in descriptions.items()
    }


@pytest.fixture(
    params=[
        "synthetic_benchmark",
        "sealed_benchmark",
        "real_benchmark",
        "stochastic_benchmark",
        "real_stochastic_benchmark",
        "duets",
        "solos",
    ]
)
def any_benchmark(request):
    if request.param in ("duets", "solos"):
        return request.getfixturevalue("custom_benchmarks")[request.param]
    return request.getfixturevalue(request.param)


def predict_reference(scene):
    return extrapolate_motion(
        scene.observed, root_damping=0.9, limb_damping=0.9, frames=scene.protocol.future
    )


def get_last_pose(scene):
    return scene.observed[..., -1:, :, :]


def hold_pose(scene, pose):
    return np.broadcast_to(pose, scene.future.shape)


def swap_sides(scene, predicted):
    protocol = scene.protocol
    swapped = protocol.to_full_skeleton(predicted)[..., protocol.skeleton.mirror_indices, :]
    if protocol.samples:
        return np.delete(swapped[:, 0], protocol.skeleton.root, axis=-2)
    return swapped


def standardise(scene, predicted):
    poses = predicted.reshape(-1, *predicted.shape[-2:])
    return (predicted - poses.mean(axis=0)) / poses.std(axis=0)


def prepend_last_pose(scene, predicted):
    return np.concatenate([get_last_pose(scene), predicted], axis=-3)


MISTAKES = {
    "left and right joints swapped": swap_sides,
    "joints in another order": lambda s, p: np.roll(p, 2, axis=-2),
    "are displacements": lambda s, p: p - get_last_pose(s),
    "frame-to-frame steps": lambda s, p: np.diff(prepend_last_pose(s, p), axis=-3),
    "are standardised": standardise,
    "one frame late": lambda s, p: prepend_last_pose(s, p)[..., :-1, :, :],
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_format_mistake_in_a_file_is_reported(any_benchmark, cause):
    arrays = predict_each_scene(
        any_benchmark, lambda scene: MISTAKES[cause](scene, predict_reference(scene))
    )
    assert cause in get_refusal_message(any_benchmark, arrays)


@pytest.mark.parametrize("cause", MISTAKES)
def test_format_mistake_in_model_batches_is_reported(sealed_benchmark, stochastic_benchmark, cause):
    for scene in sealed_benchmark.scenes["park"], stochastic_benchmark.scenes["all"]:
        predicted = MISTAKES[cause](scene, predict_reference(scene))
        predicted = predicted[:, None] if scene.protocol.samples else predicted
        with pytest.raises(Refusal, match=cause):
            list(check_batch_formats([Batch(scene, np.arange(len(scene)), predicted)]))


def test_the_suggested_joint_order_undoes_the_mistake(synthetic_benchmark):
    order = np.random.default_rng(0).permutation(18)
    message = get_refusal_message(
        synthetic_benchmark,
        {"park": predict_damped(synthetic_benchmark.scenes["park"])[..., order, :]},
    )
    assert f"p[..., {np.argsort(order).tolist()}, :]" in message


@pytest.mark.parametrize("axes", [(1, 1, 1), (1, 1, 0)])
def test_root_relative_poses_are_reported(synthetic_benchmark, axes):
    park = synthetic_benchmark.scenes["park"]
    sequence = np.concatenate([park.observed, predict_damped(park)], axis=2)
    sequence -= sequence[..., 11:12, :] * np.float32(axes)
    observed, future = np.split(sequence, [25], axis=2)
    for arrays in {"park": future}, {"park": sequence}, {"park": future, "park.observed": observed}:
        assert "relative to the root" in get_refusal_message(synthetic_benchmark, arrays)


def test_a_mistake_uses_no_quota(server, board, owner):
    late = MISTAKES["one frame late"]
    path = f"/benchmarks/{board.name}/quota"
    content = encode_npz(
        predict_each_scene(board, lambda scene: late(scene, predict_reference(scene)))
    )
    report = owner.upload_files(board, {"late.npz": content})
    assert "one frame late" in report["error"]
    assert owner.call_api("GET", path).json()["scores"]["used"] == 0


def repeat_frames(scene, frames):
    return np.take(frames, np.arange(scene.protocol.future), axis=-3, mode="wrap")


def apply_random_layer(scene):
    poses = get_last_pose(scene)
    rows = poses.reshape(*poses.shape[:-2], -1)
    weights = generate_noise((rows.shape[-1],) * 2, rows.shape[-1] ** -0.5)
    return hold_pose(scene, (rows @ weights).reshape(poses.shape))


VALID_MODELS = {
    "zero velocity": lambda s: hold_pose(s, get_last_pose(s)),
    "mean observed pose": lambda s: hold_pose(s, s.observed.mean(axis=-3, keepdims=True)),
    "first observed pose": lambda s: hold_pose(s, s.observed[..., :1, :, :]),
    "input played backwards": lambda s: repeat_frames(s, np.flip(s.observed, axis=-3)),
    "input repeated from the last pose": lambda s: repeat_frames(
        s, s.observed + get_last_pose(s) - s.observed[..., :1, :, :]
    ),
    "zeros": lambda s: np.zeros_like(s.future),
    "standard normal noise": lambda s: generate_noise(s.future.shape, 1),
    "untrained layer": apply_random_layer,
    "untrained residual layer": lambda s: get_last_pose(s) + apply_random_layer(s) / 10,
    "half size": lambda s: predict_reference(s) / 2,
}


def assert_scored_unchanged(benchmark, predictions, extras=None):
    result = score_predictions(benchmark, predictions | (extras or {}))
    for name, predicted in predictions.items():
        scene = benchmark.scenes[name]
        expected = predicted[benchmark.viewer_windows[scene]]
        scored = result.predictions[scene]
        np.testing.assert_allclose(scored.reshape(expected.shape), expected, atol=1e-5)
    assert not any("order, and were put right" in note for note in result.notes)


@pytest.mark.parametrize("model", VALID_MODELS)
def test_valid_prediction_is_scored_unchanged(any_benchmark, model):
    assert_scored_unchanged(any_benchmark, predict_each_scene(any_benchmark, VALID_MODELS[model]))


@pytest.mark.parametrize("frame_count", [25, 50])
@pytest.mark.parametrize("key", [None, "ids", "observed"])
def test_the_input_with_its_root_carried_forward_is_a_prediction(benchmark, frame_count, key):
    def carry_forward(scene):
        root = scene.observed[..., 11:12, :]
        carried = scene.observed + 2 * root[:, :, -1:] - root[:, :, -2:-1] - root[:, :, :1]
        return np.take(carried, np.arange(frame_count), axis=2, mode="clip")

    extras = key and {f"{name}.{key}": getattr(s, key) for name, s in benchmark.scenes.items()}
    assert_scored_unchanged(benchmark, predict_each_scene(benchmark, carry_forward), extras)


def test_the_repeated_input_is_a_prediction_if_the_file_states_its_observed_frames(any_benchmark):
    predictions = predict_each_scene(
        any_benchmark, lambda scene: repeat_frames(scene, scene.observed)
    )
    extras = {f"{name}.observed": scene.observed for name, scene in any_benchmark.scenes.items()}
    assert_scored_unchanged(any_benchmark, predictions, extras)


@pytest.mark.parametrize("name", ["stochastic_benchmark", "real_stochastic_benchmark"])
def test_the_repeated_stochastic_input_keeps_its_order(request, name):
    benchmark = request.getfixturevalue(name)
    scene = benchmark.scenes["all"]
    for extras in {}, {"all.ids": scene.ids}:
        assert_scored_unchanged(benchmark, {"all": repeat_frames(scene, scene.observed)}, extras)


def test_one_extra_frame_is_cut_only_if_it_is_the_last_observed_one(any_benchmark):
    expected = score_predictions(
        any_benchmark, predict_each_scene(any_benchmark, predict_reference)
    )
    extended = predict_each_scene(
        any_benchmark, lambda s: shuffle_rows(prepend_last_pose(s, predict_reference(s)))
    )
    assert score_predictions(any_benchmark, extended).values == expected.values
    too_long = predict_each_scene(
        any_benchmark, lambda s: extrapolate_motion(s.observed, frames=s.protocol.future + 1)
    )
    assert "the first is not the last observed one" in get_refusal_message(any_benchmark, too_long)
