"""`import custom` with chosen metrics, a single-person protocol or ready-cut windows."""

import json

import numpy as np
import pytest

from motionboard.evaluator.custom.importer import import_custom
from motionboard.evaluator.custom.protocol import serialize_protocol
from motionboard.evaluator.errors import MotionboardError
from tests.support.custom_datasets import (
    MULTI_PERSON_TOML,
    build_duet_recording,
    convert_to_mm_y_up,
    edit_toml,
    write_dataset,
)
from tests.support.predictions import get_refusal_message, score_predictions

LENGTH = 30
WEIGHTS = [0, 3, *[1] * 13]
READY_CUT_TOML = edit_toml(
    MULTI_PERSON_TOML.partition("[scenes]")[0] + '[split]\ntrain = ["train"]\ntest = ["test"]\n',
    up='"y"\nready_cut = true',
    future=15,
    horizons_ms=[200, 1000],
)


def cut_windows(numbers, stride, scene="hall"):
    """Return the arrays of a file: windows in metres, and their recordings and starts."""
    pairs = [(n, start) for n in numbers for start in range(0, 165 - LENGTH + 1, stride)]
    windows = [build_duet_recording(scene, n)[:, start : start + LENGTH] for n, start in pairs]
    return {
        "windows": np.array(windows),
        "recordings": np.array([f"take {number}" for number, _ in pairs]),
        "starts": np.array([start for _, start in pairs]),
    }


def shuffle_windows(arrays, keys):
    order = np.random.default_rng(0).permutation(len(arrays["windows"]))
    return {key: arrays[key][order] for key in keys}


def import_windows(directory, test, train=None, toml=READY_CUT_TOML, **options):
    for name, arrays in ("test", test), ("train", train or cut_windows([1, 2], 40)):
        np.savez(directory / name, **arrays | {"windows": convert_to_mm_y_up(arrays["windows"])})
    (directory / "cut.toml").write_text(toml)
    return import_custom(directory, directory / "home", "own", **options)


def list_true_positions(scene, arrays):
    """Return the true recording and start of each window of `scene`, found by its first pose."""
    actual, known = (w[:, 0, 0] - w[:, 0, 0, :1] for w in (scene.windows, arrays["windows"]))
    rows = np.abs(actual[:, None] - known).max(axis=(2, 3)).argmin(axis=1)
    return list(zip(arrays["recordings"][rows], arrays["starts"][rows], strict=True))


@pytest.mark.parametrize("family", ["multi-person", "single-person"])
def test_chosen_metrics_match_the_raw_motion(tmp_path, family):
    persons = slice(None) if family == "multi-person" else slice(1)
    toml = edit_toml(
        MULTI_PERSON_TOML,
        protocol=f'"{family}"\nranking_metric = "VIM"\n'
        'metrics = ["mpjpe", "mpjpe_running", "vim", "jpe", "ape", "fde"]',
        root=f"0\njoint_weights = {WEIGHTS}\ntotal_weight = 20",
        horizons_ms="[100, 900]\nhorizon_frames = [2, 14]",
    )
    write_dataset(tmp_path, toml, lambda motion: convert_to_mm_y_up(motion[persons]))
    benchmark = import_custom(tmp_path, tmp_path / "home", "own")
    result = score_predictions(benchmark, benchmark.sample_path)

    recordings = [build_duet_recording("yard", number)[persons] for number in range(3, 8)]
    motion = np.concatenate([r[:, start : start + 29] for r in recordings for start in (0, 105)])
    velocity = np.arange(1, 15)[:, None, None] * (motion[:, 14:15] - motion[:, 13:14])
    offsets = 1000 * (motion[:, 14:15] + velocity - motion[:, 15:])
    distances = np.linalg.norm(offsets, axis=-1)
    expected = {
        "mpjpe": distances[:, -1] @ WEIGHTS / 20,
        "mpjpe_running": distances @ WEIGHTS / 20,
        "vim": np.linalg.norm(distances[:, -1], axis=-1) / 10,
        "jpe": distances[:, -1],
        "ape": np.linalg.norm(offsets[:, -1] - offsets[:, -1, :1], axis=-1),
        "fde": distances[:, -1, 0],
    }
    for name, values in expected.items():
        assert result.value(name, 900, "yard") == pytest.approx(values.mean(), rel=1e-4)
    assert result.value() == result.value("vim")
    assert list(benchmark.scenes) == (["all"] if family == "single-person" else ["hall", "yard"])


def test_definition_without_the_optional_keys_has_only_the_released_ones(tmp_path):
    protocol = import_windows(tmp_path, cut_windows([3], 45)).protocol
    definition = json.loads(serialize_protocol(protocol))
    assert list(definition) == ["protocol", "frame_rate", "skeleton", "windows", "sketch"]
    assert list(definition["skeleton"]) == ["joints", "parents", "root", "head", "feet", "trunk"]
    assert list(definition["windows"]) == ["observed", "future", "shortest_future", "horizons_ms"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"frame_rate": '15\nmetrics = ["ade"]'}, "metrics has 'ade'.* vim, .*mpjpe_running"),
        ({"frame_rate": '15\nmetric = ["vim"]'}, "Did you mean metrics.* keys here are protocol"),
        ({"frame_rate": '15\nranking_metric = "vim"'}, "metrics is missing"),
        ({"frame_rate": '15\nmetrics = ["jpe"]\nranking_metric = "vim"'}, 'Expected "jpe"'),
        ({"root": f"0\njoint_weights = {WEIGHTS}"}, "joint_weights has no effect"),
        ({"root": "0\njoint_weights = [1, 2]"}, "joint_weights is .* each of the 15 joints"),
        ({"future": "15\nhorizon_frames = [3, 16]"}, "horizon_frames is .* from 1 to 15"),
        ({"future": "15\nhorizon_frames = [3]"}, "a frame for each of the 2"),
        ({"future": "15\nhorizon_frames = [3, 14]"}, "horizon_frames needs the key metrics"),
        ({"protocol": '"stochastic"\nmetrics = ["ade"]'}, "metrics does not apply"),
        ({"future": "15\ntest_stride = 50"}, "test_stride does not apply"),
        ({"future": 16}, r"test.npz has shape \(4, 2, 30, 15, 3\). Expected .* 31 frames"),
    ],
)
def test_config_error_names_its_key_and_the_valid_values(tmp_path, keys, message):
    with pytest.raises(MotionboardError, match=f"^cut.toml: .*{message}"):
        import_windows(tmp_path, cut_windows([3], 45), toml=edit_toml(READY_CUT_TOML, **keys))


@pytest.mark.parametrize("stride", [10, LENGTH])
@pytest.mark.parametrize("key_count", [1, 2, 3])
def test_sealing_separates_shuffled_windows_that_overlap_or_abut(tmp_path, stride, key_count):
    arrays, notes = cut_windows([3, 4, 5], stride), []
    test = shuffle_windows(arrays, list(arrays)[:key_count])
    benchmark = import_windows(tmp_path, test, note=notes.append)
    kept_starts = (0, 50, 100) if stride == 10 else (0, 60, 120)
    expected = [(f"take {number}", start) for number in (3, 4, 5) for start in kept_starts]
    assert sorted(list_true_positions(benchmark.scenes["motion"], arrays)) == expected
    assert [note.startswith("Sealing keeps 9 of the") for note in notes] == [True]
    assert score_predictions(benchmark, benchmark.sample_path).margin > 0


def test_sealing_keeps_a_persons_motion_once_in_mixed_windows(tmp_path):
    persons = cut_windows([3, 4, 5], 165)["windows"][:, 0]
    benchmark = import_windows(tmp_path, {"windows": persons[[[0, 1], [2, 0]]]})
    assert benchmark.window_counts == {"test": 1, "train": 4, "validation": 4}
    assert score_predictions(benchmark, benchmark.sample_path).margin is None


def test_unsealed_windows_keep_their_order_and_are_screened(tmp_path):
    arrays = shuffle_windows(cut_windows(range(3, 8), 15), ["windows", "recordings", "starts"])
    benchmark = import_windows(tmp_path, {"windows": arrays["windows"]}, sealed=False)
    scene, expected = benchmark.scenes["motion"], arrays["starts"].tolist()
    assert [start for _, start in list_true_positions(scene, arrays)] == scene.starts == expected
    assert len(set(zip(scene.recordings, arrays["recordings"], strict=True))) == 5
    # The next window's input is this window's future.
    leaked = np.where(np.equal(expected, 135)[:, None, None, None, None], 0, 1) * (
        scene.future - scene.observed[:, :, -1:]
    )
    message = get_refusal_message(benchmark, {"motion": scene.observed[:, :, -1:] + leaked})
    assert "own observed frames alone" in message


@pytest.mark.parametrize("family", ["single-person", "stochastic"])
def test_windows_of_one_person_have_private_recordings(tmp_path, family):
    test, train = (
        arrays | {"windows": arrays["windows"][:, 0]}
        for arrays in (cut_windows([3, 4], 45), cut_windows([1, 2], 40))
    )
    horizons_ms = None if family == "stochastic" else [1000]
    toml = edit_toml(READY_CUT_TOML, protocol=f'"{family}"', horizons_ms=horizons_ms)
    benchmark = import_windows(tmp_path, test, train, toml, private=["test/take 4"])
    assert benchmark.private.groups["motion"].recording_sizes == {"test/take 4": 4}
    assert score_predictions(benchmark, benchmark.sample_path).private.value() > 0


def copy_test_person(test, train):
    train["windows"][5, 1, :4] = test["windows"][1, 0, -4:] * (-1, 1, 1) + (2, 1, 0)


def copy_test_window(test, train):
    test["windows"][0] = test["windows"][-1]


def insert_nan(test, train):
    train["windows"][6, 1, 20, 3] = np.nan


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (copy_test_person, "train.npz repeats test motion of test.npz.* windows 5 "),
        (copy_test_window, "window 0 of test.npz and in window 7 of test.npz"),
        (insert_nan, r"train.npz \(window 6\) has NaN.* person 1, frame 20"),
        (lambda test, train: train["recordings"].fill("take 3"), "both have .* take 3"),
        (lambda test, train: test.update(recordings=["a"]), "recordings.npy has .* each of the 8"),
        (lambda test, train: test["starts"].fill(-1), "starts.npy has the value -1"),
        (lambda test, train: test.pop("recordings"), "starts but no recordings"),
    ],
)
def test_invalid_windows_are_named_and_nothing_is_imported(tmp_path, corrupt, message):
    test, train = cut_windows([3, 4], 45), cut_windows([1, 2], 40)
    corrupt(test, train)
    with pytest.raises(MotionboardError, match=message):
        import_windows(tmp_path, test, train)
    assert not (tmp_path / "home").exists()
