import json
import shutil

import numpy as np
import pytest

from motionboard import MotionboardError
from motionboard.evaluator.benchmark import list_benchmark_names, open_benchmark
from motionboard.evaluator.importing.sealing import resolve_sealed
from motionboard.evaluator.multi_person import mi_motion
from motionboard.evaluator.multi_person.mi_motion import import_mi_motion
from motionboard.evaluator.registry import PRESETS
from motionboard.evaluator.stochastic.videopose3d import read_archive
from tests.support.joint_angles import make_joint_angles

SELECTED_JOINTS = [0, 1, 3, 4, 5, *range(7, 20)]


@pytest.fixture
def raw_copy(raw_directory, tmp_path):
    return shutil.copytree(raw_directory, tmp_path / "raw")


def get_import_error(path, tmp_path, **options):
    with pytest.raises(MotionboardError) as raised:
        import_mi_motion(path, tmp_path / "home", options.pop("name", "new"), **options)
    assert not list(tmp_path.glob("home/benchmarks/*"))
    return str(raised.value)


def cut_window(raw_directory, window_id, length):
    name, start = window_id.split(":")
    motion = np.load(raw_directory / name[:2] / f"{name}.npy").astype(np.float64)
    motion = motion[:, int(start) : int(start) + length] * 1.8 / 90
    motion[..., :2] -= motion[..., :2].mean(axis=(0, 1, 2))
    return motion[:, ::3, SELECTED_JOINTS]


@pytest.mark.parametrize(("split", "length"), [("test", 225), ("train", 150), ("validation", 150)])
def test_windows_follow_the_protocol(synthetic_benchmark, raw_directory, split, length):
    download = np.load(synthetic_benchmark.get_download_path(split, futures=True))
    windows = np.concatenate([download["street"], download["street.future"]], axis=2)
    assert windows.dtype == np.float32
    expected = [
        cut_window(raw_directory, window_id, length) for window_id in download["street.ids"]
    ]
    np.testing.assert_allclose(windows, expected, atol=1e-6)


def test_inputs_are_in_numeric_order_without_futures(synthetic_benchmark):
    inputs = np.load(synthetic_benchmark.get_download_path())
    assert set(inputs) == {
        name + part for name in synthetic_benchmark.scenes for part in ("", ".ids")
    }
    assert inputs["complex_crowd"].shape == (25, 6, 25, 18, 3)
    assert list(inputs["street.ids"]) == [
        f"S1_{number}:{start}" for number in (3, 18, 31, 42, 43) for start in range(0, 301, 75)
    ]


def test_window_ends_before_the_last_frame(raw_copy, tmp_path):
    for number, frames in (27, 300), (28, 301), (45, 225):
        np.save(
            raw_copy / f"S0/S0_{number}.npy", np.load(raw_copy / f"S0/S0_{number}.npy")[:, :frames]
        )
    park = import_mi_motion(raw_copy, tmp_path / "home", "new", sealed=False).scenes["park"]
    assert park.ids[:4] == ["S0_27:0", "S0_28:0", "S0_28:75", "S0_48:0"]


def test_no_recording_is_in_two_splits(benchmark):
    recordings = []
    for split in "test", "train", "validation":
        download = np.load(benchmark.get_download_path(split))
        ids = np.concatenate([download[key] for key in download if key.endswith(".ids")])
        recordings += {window_id.split(":")[0] for window_id in ids}
    assert len(recordings) == len(set(recordings))


def test_sealed_windows_are_shuffled_and_do_not_overlap(real_data_directory, tmp_path):
    park = import_mi_motion(real_data_directory, tmp_path, "sealed", sealed=True).scenes["park"]
    origins = list(zip(park.recordings, park.starts, strict=True))
    assert origins != sorted(origins)
    assert {start for _, start in origins} == {0, 75 + 50}


def test_sealed_windows_are_centred_on_their_inputs_and_opaque(sealed_benchmark):
    inputs = np.load(sealed_benchmark.get_download_path())
    for name in sealed_benchmark.scenes:
        np.testing.assert_allclose(inputs[name][..., :2].mean((1, 2, 3), dtype=float), 0, atol=1e-6)
        assert not any("S" in window_id or ":" in window_id for window_id in inputs[f"{name}.ids"])


def test_data_hash_depends_on_motion_and_not_on_file_encoding(
    synthetic_benchmark, raw_copy, tmp_path
):
    (raw_copy / "S0/._S0_27.npy").write_bytes(b"metadata")
    (raw_copy / "S0/notes.txt").write_text("notes")
    np.save(raw_copy / "data_train.npy", np.zeros(3))
    file = raw_copy / "S0/S0_27.npy"
    np.save(file, np.asfortranarray(np.load(file).astype(">f8")))
    assert (
        import_mi_motion(tmp_path, tmp_path / "home", "new", sealed=False).data_hash
        == synthetic_benchmark.data_hash
    )
    assert (
        import_mi_motion(raw_copy, tmp_path / "home", "new", sealed=False).data_hash
        == synthetic_benchmark.data_hash
    )

    np.save(file, np.load(file) * 1.001)
    with pytest.raises(MotionboardError, match="different benchmark is already named"):
        import_mi_motion(raw_copy, tmp_path / "home", "new", sealed=False)
    assert list_benchmark_names(tmp_path / "home") == ["new"]


@pytest.mark.parametrize(
    ("format_version", "message"), [(2, "cannot be parsed"), (5, "newer Motionboard")]
)
def test_other_benchmark_formats_are_refused(tiny_benchmark, tmp_path, format_version, message):
    manifest = shutil.copytree(tiny_benchmark.directory, tmp_path / "benchmarks/other")
    manifest /= "benchmark.json"
    keys = json.loads(manifest.read_text()) | {"format_version": format_version}
    manifest.write_text(json.dumps(keys))
    with pytest.raises(MotionboardError, match=message):
        open_benchmark(tmp_path, "other")


@pytest.mark.parametrize(
    ("sealed", "expected_hash"), [(False, "aeab99def8a7f54f"), (True, "ad5d310f07aab797")]
)
def test_data_hash_equals_the_released_value(monkeypatch, tmp_path, sealed, expected_hash):
    # Whole numbers, which are the same on any machine, but form no skeleton.
    monkeypatch.setattr(mi_motion, "_check_motion", lambda *args, **kwargs: None)
    motion = (np.arange(2 * 610 * 60) ** 2 % 89).reshape(2, 610, 20, 3).astype(np.float32)
    for name in "S0_0", "S0_1", "S0_27", "S0_28", "S1_3", "S2_1", "S3_6", "S4_0":
        (tmp_path / name[:2]).mkdir(exist_ok=True)
        np.save(tmp_path / name[:2] / name, motion := np.roll(motion, 7, axis=1))
    assert (
        import_mi_motion(tmp_path, tmp_path, "new", sealed=sealed).data_hash[:16] == expected_hash
    )


def test_preprocessed_files_are_refused(tmp_path):
    np.save(tmp_path / "data_test_S0.npy", np.zeros((2, 3, 75, 18, 3)))
    for path in tmp_path, tmp_path / "data_test_S0.npy":
        message = get_import_error(path, tmp_path)
        assert "preprocessed" in message
        assert "raw directories" in message


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda m: m[:, :, :18], "shape (3, 600, 18, 3)"),
        (lambda m: m[:2], "persons"),
        (lambda m: make_joint_angles(m.shape), "do not keep their length"),
        (lambda m: make_joint_angles(m.shape)[:, :1].repeat(600, axis=1), "left and right bones"),
        (lambda m: m / 50, "m tall"),
        (lambda m: np.where(np.arange(600)[:, None, None] == 77, np.nan, m), "frame 77"),
        (lambda m: m.astype(object), "object array"),
    ],
)
def test_invalid_recording_is_named_in_the_error(raw_copy, tmp_path, transform, cause):
    np.save(raw_copy / "S3/S3_1.npy", transform(np.load(raw_copy / "S3/S3_1.npy")))
    message = get_import_error(raw_copy, tmp_path)
    assert "S3/S3_1.npy" in message
    assert cause in message


def test_every_skipped_file_is_named(raw_copy, tmp_path):
    (raw_copy / "S1/more").mkdir()
    for name in "README.txt", "raw/S5_0.npy", "raw/S0/S0_90.bvh":
        (tmp_path / name).touch()
    for name, frames in ("S0/S0_0.npy", 150), ("S0/S0_27.npy", 225):
        np.save(raw_copy / name, np.load(raw_copy / name)[:, :frames])
    notes = []
    import_mi_motion(tmp_path, tmp_path / "home", "new", note=notes.append)
    assert notes == [
        "Skipped 4 (not an .npy recording directly in S0 to S4): README.txt, raw/S0/S0_90.bvh, "
        "raw/S1/more/, raw/S5_0.npy.",
        "Skipped 2 (too short for a window): S0/S0_0.npy, S0/S0_27.npy.",
    ]


def test_archive_import_reports_skipped_recordings_and_refuses_joint_angles(
    humaneva_archive, tmp_path
):
    subjects, notes = read_archive(humaneva_archive), []
    motion = subjects["Validate/S3"]["Walking 1"]
    subjects["Validate/S3"] |= {"Walking 1 chunk4": motion, "Jog 1": motion[:75]}
    subjects["Validate/S4"] = {"Box 1": motion}
    np.savez(file := tmp_path / "data_3d_humaneva15.npz", positions_3d=subjects)
    (tmp_path / "more.npz").touch()
    PRESETS["humaneva"].import_dataset(tmp_path, tmp_path, "new", note=notes.append)
    assert notes == [
        "Skipped 1 (not data_3d_humaneva15.npz): more.npz.",
        "Skipped 1 (too short for a window): Validate/S3/Jog 1.",
        "Skipped 1 (left out by the published protocol): Validate/S3/Walking 1 chunk4.",
        "Skipped 1 (subject in no split of HumanEva-I): Validate/S4/Box 1.",
    ]
    subjects["Train/S1"]["Box 1"] = make_joint_angles(motion.shape)
    np.savez(file, positions_3d=subjects)
    with pytest.raises(MotionboardError, match="bones in Train/S1/Box 1 do not keep their length"):
        PRESETS["humaneva"].import_dataset(file, tmp_path, "angles")


@pytest.mark.parametrize("target", ["S0/S0_0.npy", "S1/S1_3.npy"])
@pytest.mark.parametrize(
    "matrix", [np.eye(3), np.diag([-1, 1, 1]), [[0.6, 0.8, 0], [-0.8, 0.6, 0], [0, 0, 1]]]
)
def test_duplicated_test_recording_is_refused(raw_copy, tmp_path, target, matrix):
    np.save(raw_copy / target, np.load(raw_copy / "S0/S0_27.npy")[::-1, 20:].astype(float) @ matrix)
    assert "frames with the test recording S0_27" in get_import_error(raw_copy, tmp_path)


def test_duplicated_test_recording_in_an_archive_is_refused(humaneva_archive, tmp_path):
    subjects = read_archive(humaneva_archive)
    title, motion = next(iter(subjects["Validate/S1"].items()))
    subjects["Train/S1"]["Copy 1"] = motion * (-1, 1, 1)
    np.savez(file := tmp_path / "copy.npz", positions_3d=subjects)
    with pytest.raises(MotionboardError, match=f"Train/S1/Copy 1 shares .* Validate/S1/{title}"):
        PRESETS["humaneva"].import_dataset(file, tmp_path, "copy")


def test_missing_scene_or_invalid_name_is_refused(raw_copy, tmp_path):
    assert "cannot name a benchmark" in get_import_error(raw_copy, tmp_path, name="../elsewhere")
    shutil.rmtree(raw_copy / "S2")
    assert "no directory S2" in get_import_error(raw_copy, tmp_path)


def test_official_import_requires_the_published_counts(raw_copy, tmp_path):
    assert "33 recordings" in get_import_error(raw_copy, tmp_path, origin="official")
    short = np.load(raw_copy / "S0/S0_0.npy")[:, :151]
    for number in range(100, 100 + 217 - 33):
        np.save(raw_copy / f"S0/S0_{number}.npy", short)
    (raw_copy / "S1/S1_42.npy").rename(raw_copy / "S1/S1_99.npy")
    assert "S1_42 is missing" in get_import_error(raw_copy, tmp_path, origin="official")
    (raw_copy / "S1/S1_99.npy").rename(raw_copy / "S1/S1_42.npy")
    notes = []
    official = import_mi_motion(raw_copy, tmp_path, "new", origin="official", note=notes.append)
    assert (official.label, notes) == ("Official MI-Motion", [])
    own = import_mi_motion(raw_copy, tmp_path, "own", note=notes.append)
    assert own.label == "Host's own data, sealed"
    assert "import them with --official" in notes[0]
    shutil.copy(raw_copy / "S0/S0_27.npy", raw_copy / "S1/S1_3.npy")
    import_mi_motion(raw_copy, tmp_path, "duplicate", origin="official", note=notes.append)
    assert "frames with the test recording S0_27" in notes[-1]
    shutil.copy(raw_copy / "S0/S0_27.npy", raw_copy / "S0/S0_1.npy")
    assert "S0_1 shares" in get_import_error(raw_copy, tmp_path, origin="official")


@pytest.mark.parametrize(
    ("requested", "origin", "has_private", "expected", "is_overridden"),
    [
        (None, "own", False, True, False),
        (None, "synthetic", False, True, False),
        (None, "official", False, False, False),
        (False, "own", False, False, False),
        (True, "official", False, True, False),
        (None, "own", True, True, False),
        (None, "official", True, True, True),
        (False, "own", True, True, True),
    ],
)
def test_resolve_sealed_applies_defaults_and_overrides(
    requested, origin, has_private, expected, is_overridden
):
    notes = []
    sealed = resolve_sealed(requested, origin=origin, has_private=has_private, note=notes.append)
    assert (sealed, bool(notes)) == (expected, is_overridden)
