"""Predictions get the same scores in every accepted file layout."""

import pickle
import zipfile
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.predictions import (
    assert_same_scores,
    encode_npy,
    encode_npz,
    generate_noise,
    get_refusal_message,
    predict_constant_velocity,
    predict_damped,
    predict_each_scene,
    predict_zero_velocity,
    score_predictions,
    shuffle_rows,
)


@pytest.fixture
def predictions(benchmark):
    return predict_each_scene(benchmark, predict_damped)


@cache
def compute_reference_scores(benchmark):
    return score_predictions(benchmark, predict_each_scene(benchmark, predict_damped)).values


@pytest.fixture
def expected(benchmark):
    return compute_reference_scores(benchmark)


def select_pose_scores(values):
    return {
        s: {k: v for k, v in row.items() if not k.startswith(("ps_", "gjpe_2s"))}
        for s, row in values.items()
    }


@pytest.mark.parametrize(
    "format_name",
    [
        lambda scene: scene.name,
        lambda scene: scene.code,
        lambda scene: scene.name.upper(),
        lambda scene: scene.name.title(),
        lambda scene: f"pred_{scene.code.lower()}_epoch50",
        lambda scene: f"data_test_{scene.code}",
        lambda scene: f"test{scene.code}",
        lambda scene: f"SPARK-{scene.name.replace('_', '-')} (1)",
        lambda scene: f"spark_{scene.code}",
        lambda scene: f"myModel{scene.name.title().replace('_', '')}V2",
        lambda scene: f"pred{scene.name.replace('_', '')}",
        lambda scene: f"seed_s1_{scene.name}",
        lambda scene: f"{scene.name.replace('_', ' ')}.pred",
        lambda scene: f"{scene.name}_future",
        lambda scene: f"{scene.name}_with_observed",
        lambda scene: f"MRT_s2s_{scene.code}",
        lambda scene: f"{scene.code.lower()}pred",
    ],
)
def test_scene_is_found_in_the_file_name(synthetic_benchmark, tmp_path, format_name):
    for scene in synthetic_benchmark.scenes.values():
        np.save(tmp_path / f"{format_name(scene)}.npy", predict_damped(scene))
    assert_same_scores(
        score_predictions(synthetic_benchmark, list(tmp_path.iterdir())).values,
        compute_reference_scores(synthetic_benchmark),
    )


@pytest.mark.parametrize(
    "build_member",
    [
        lambda name, array: (f"{name}.npy", encode_npy(array)),
        lambda name, array: (f"résultats/park run/{name}.NPY", encode_npy(array)),
        lambda name, array: (f"out\\{name}\\pred.npy", encode_npy(array)),
        lambda name, array: (f"{name}.npz", encode_npz({"arr_0": array})),
    ],
)
def test_archive_with_directories_and_metadata_files_is_scored(
    benchmark, predictions, expected, tmp_path, build_member
):
    with zipfile.ZipFile(tmp_path / "Archive.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as z:
        z.mkdir("empty")
        z.writestr(".DS_Store", b"\0\0\0\1Bud1")
        z.writestr(".ipynb_checkpoints/park-checkpoint.npy", encode_npy(predictions["park"]))
        z.writestr("README.txt", "notes")
        for name, array in predictions.items():
            z.writestr(*build_member(name, array))
            z.writestr(f"__MACOSX/._{name}.npy", b"\0\5\26\7")
    assert_same_scores(score_predictions(benchmark, tmp_path / "Archive.zip").values, expected)


def test_npz_with_extra_arrays_and_wrong_suffix_is_scored(
    benchmark, predictions, expected, tmp_path
):
    extras = {"epoch": 50, "park_loss": [0.3, 0.2], "park.ids": benchmark.scenes["park"].ids}
    (tmp_path / "out.npy").write_bytes(encode_npz(predictions | extras))
    result = score_predictions(benchmark, tmp_path)
    assert_same_scores(result.values, expected)
    assert "out.npy/epoch.npy, out.npy/park_loss.npy" in result.notes[0]


@pytest.mark.parametrize("pose", [(18, 3), (54,)])
def test_single_array_of_all_scenes_is_scored(benchmark, predictions, expected, tmp_path, pose):
    persons = np.concatenate(
        [shuffle_rows(array).reshape(-1, 50, *pose) for array in predictions.values()]
    )
    np.save(tmp_path / "seed_s1.npy", np.asfortranarray(persons))
    assert_same_scores(score_predictions(benchmark, tmp_path / "seed_s1.npy").values, expected)


@given(
    dtype=st.sampled_from(["<f2", ">f2", "<f4", ">f4", "<f8", ">f8"]),
    order=st.sampled_from("CF"),
    merge_persons=st.booleans(),
    flatten=st.booleans(),
    frames=st.sampled_from([25, 50]),
    observed=st.sampled_from(["absent", "prepended", "separate"]),
    seed=st.none() | st.integers(0, 1000),
    archive=st.booleans(),
)
def test_any_combination_of_layouts_gives_the_same_scores(
    synthetic_benchmark,
    tmp_path_factory,
    dtype,
    order,
    merge_persons,
    flatten,
    frames,
    observed,
    seed,
    archive,
):
    scene = synthetic_benchmark.scenes["street"]
    future = predict_damped(scene)[:, :, :frames]
    arrays = {
        "absent": {"S1": future},
        "prepended": {"S1": np.concatenate([scene.observed, future], axis=2)},
        "separate": {"S1": future, "S1.observed": scene.observed},
    }[observed]
    for name, array in arrays.items():
        array = array if seed is None else shuffle_rows(array, seed)
        shape = (
            *((-1,) if merge_persons else array.shape[:2]),
            array.shape[2],
            *((54,) if flatten else (18, 3)),
        )
        arrays[name] = array.reshape(shape).astype(dtype, order=order)
    directory = tmp_path_factory.mktemp("layouts")
    if archive:
        np.savez(directory / "all.npz", **arrays)
    for name in [] if archive else arrays:
        np.save(directory / f"{name}.npy", arrays[name])
    result = score_predictions(synthetic_benchmark, directory)
    expected = score_predictions(
        synthetic_benchmark, {"street": future.astype(dtype).astype(np.float32)}
    ).values
    assert_same_scores(result.values, expected, rel=2e-3 if "2" in dtype else 1e-9)
    assert any("another order" in note for note in result.notes) == (seed is not None)


def test_persons_and_xyz_axes_are_told_apart_by_the_data(benchmark, predictions, expected):
    swapped = {name: array.swapaxes(1, 4) for name, array in predictions.items()}
    assert_same_scores(score_predictions(benchmark, swapped).values, expected)
    shuffled = {"park": np.roll(swapped["park"], len(swapped["park"]) // 2, axis=0)}
    assert "p.swapaxes(1, 4)" in get_refusal_message(benchmark, shuffled)


def test_pickle_may_have_numpy_strings_as_keys(benchmark, predictions, expected, tmp_path):
    (path := tmp_path / "p.pkl").write_bytes(
        pickle.dumps({np.str_(name): array for name, array in predictions.items()})
    )
    assert_same_scores(score_predictions(benchmark, path).values, expected)


def test_25_frames_have_no_spectrum_scores(benchmark, predictions, expected):
    result = score_predictions(
        benchmark, predictions | {"indoor": predictions["indoor"][:, :, :25]}
    )
    short = select_pose_scores(expected)
    assert_same_scores(result.values, expected | {"indoor": short["indoor"], "all": short["all"]})
    assert "no ultra-long-term scores (indoor)" in result.notes[0]


def test_subset_of_scenes_has_no_overall_score(benchmark, predictions, expected):
    result = score_predictions(benchmark, {"park": predictions["park"]})
    assert_same_scores(result.values, {"park": expected["park"]})
    assert "no overall score" in result.notes[0]


@pytest.mark.parametrize("model", [predict_constant_velocity, predict_zero_velocity])
@pytest.mark.parametrize("jitter", [0, 0.01])
def test_permuted_windows_are_reordered(benchmark, model, jitter):
    predictions = predict_each_scene(
        benchmark, lambda s: model(s) + generate_noise(s.future.shape, jitter)
    )
    expected = score_predictions(benchmark, predictions)
    swap_two = lambda array: array[[1, 0, *range(2, len(array))]]  # noqa: E731
    for permute in shuffle_rows, swap_two, lambda array: np.roll(array, 1, axis=0):
        result = score_predictions(
            benchmark, {name: permute(array) for name, array in predictions.items()}
        )
        assert_same_scores(result.values, expected.values)
        np.testing.assert_array_equal(
            result.window_errors["park.gjpe"], expected.window_errors["park.gjpe"]
        )
        assert result.notes[0].startswith("The windows were in another order")


@cache
def score_noise(benchmark, frames):
    """Return predictions whose first frames do not reveal the window order, and their scores."""
    noise = predict_each_scene(
        benchmark, lambda s: generate_noise(s.future[:, :, :frames].shape, 1)
    )
    return noise, score_predictions(benchmark, noise).values


@pytest.mark.parametrize("frames", [25, 50])
@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("shifted_persons", [1, None])
def test_observed_frames_determine_order_and_centring(benchmark, frames, separate, shifted_persons):
    predictions, expected = score_noise(benchmark, frames)
    arrays = {}
    for name, scene in benchmark.scenes.items():
        observed = scene.observed + generate_noise(scene.observed.shape, 0.001)
        shift = generate_noise((len(scene), shifted_persons or scene.persons, 1, 1, 3), 2)
        sequence = shuffle_rows(np.concatenate([observed, predictions[name]], axis=2) + shift)
        arrays |= (
            {name: sequence[:, :, 25:], f"{name}.observed": sequence[:, :, :25]}
            if separate
            else {name: sequence}
        )
    result = score_predictions(benchmark, arrays)
    assert_same_scores(result.values, expected, rel=1e-4)
    assert any("centred differently, and were moved" in note for note in result.notes)


def test_ids_determine_the_order(synthetic_benchmark):
    park = synthetic_benchmark.scenes["park"]
    noise = generate_noise(park.future.shape, 1)
    result = score_predictions(
        synthetic_benchmark,
        {"park": shuffle_rows(noise), "park.ids": shuffle_rows(np.array(park.ids))},
    )
    assert_same_scores(
        result.values, score_predictions(synthetic_benchmark, {"park": noise}).values
    )


@pytest.mark.parametrize("frames", [25, 50])
@pytest.mark.parametrize("order", [lambda array: array, shuffle_rows])
@pytest.mark.parametrize("windows", [slice(2, 3), slice(None)])
def test_inexact_observed_frames_are_never_scored_as_a_prediction(
    benchmark, sealed_benchmark, frames, order, windows
):
    for tested_benchmark in benchmark, sealed_benchmark:
        park = tested_benchmark.scenes["park"]
        sequence = np.concatenate([park.observed, predict_damped(park)[:, :, :frames]], axis=2)
        sequence[windows] += generate_noise(sequence[windows].shape, 0.01)
        assert "observed frames given for park are not" in get_refusal_message(
            tested_benchmark, {"park": order(sequence)}
        )


@pytest.mark.parametrize("key", ["ids", "observed"])
def test_the_stated_order_overrides_the_first_frames(synthetic_benchmark, key):
    park = synthetic_benchmark.scenes["park"]
    predicted = shuffle_rows(predict_damped(park))
    result = score_predictions(
        synthetic_benchmark, {"park": predicted, f"park.{key}": getattr(park, key)}
    )
    np.testing.assert_array_equal(result.predictions[park], predicted)
    assert "first frames suggest another" in result.notes[0]
