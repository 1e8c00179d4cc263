import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from motionboard import MotionboardError
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.registry import PRESETS
from motionboard.evaluator.single_person import h36m, text_tables
from motionboard.evaluator.single_person.kinematics import KinematicTree
from motionboard.evaluator.split_file import read_split_file
from motionboard.evaluator.synthetic import layouts
from tests.support.documentation import list_undocumented

H36M_ROWS = {"S5/walking_1": 401, "S5/walking_2": 360, "S5/eating_2": 340}
H36M_ROWS |= {"S1/walking_1": 160, "S6/eating_1": 160, "S11/walking_2": 170}
AMASS_FRAMES = {"BioMotionLab_NTroje/rub001/jog": 321, "BioMotionLab_NTroje/rub002/jog": 300}
AMASS_FRAMES |= {"CMU/01/01_01": 300, "MPI_Limits/03099/lar1": 320}
WRITERS = {
    "h36m": lambda path: layouts.write_h36m(path, H36M_ROWS),
    "amass": lambda path: layouts.write_amass(path, AMASS_FRAMES),
    "3dpw": lambda path: layouts.write_3dpw(path, {"test/a": 153, "train/b": 150, "train/c": 150}),
    "somof": layouts.write_somof,
    "cmu": layouts.write_cmu_umpm,
}


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    directory = tmp_path_factory.mktemp("layouts")
    for name, write in WRITERS.items():
        write(directory / name)
    return directory


class Dataset:
    """A copy of a preset's generated files."""

    def __init__(self, preset, templates, tmp_path):
        self.preset, self.home, self.notes = PRESETS[preset], tmp_path / "home", []
        self.path = shutil.copytree(templates / preset.split("-")[0], tmp_path / "data")

    def run_import(self, name="new", **options):
        options = {"sealed": False, "note": self.notes.append} | options
        return self.preset.import_dataset(self.path, self.home, name, **options)

    def get_error(self, **options):
        with pytest.raises(MotionboardError) as raised:
            self.run_import(**options)
        assert not list(self.home.glob("benchmarks/*"))
        return str(raised.value)


@pytest.fixture
def copy_dataset(templates, tmp_path):
    return lambda preset: Dataset(preset, templates, tmp_path)


def to_y_up(points):
    return np.asarray(points)[..., [0, 2, 1]] * (1, 1, -1)


def read_split_ids(benchmark, split):
    scenes = read_split_file(benchmark.get_download_path(split), benchmark.protocol)
    return [window_id for scene in scenes.values() for window_id in scene.ids]


@pytest.mark.parametrize(
    ("preset", "counts", "sealed_count", "private"),
    [
        ("h36m-256", (256, 12, 2), 2, "S5/walking_2"),
        ("h36m-8", (8, 12, 2), 2, "S5/walking_2"),
        ("h36m-all", (313, 92, 6), 6, "S5/walking_2"),
        ("amass", (3, 1, 2), 2, "*/rub002/*"),
        ("3dpw", (6, 2, 2), 2, "test/a/1"),
        ("somof", (8, 8, 8), 4, "*_01"),
        ("somof-rc", (8, 8, 8), 4, "*_01"),
        ("cmu-umpm", (40, 7, 1), 28, "*/0004"),
    ],
)
def test_each_preset_imports_unsealed_sealed_and_private(
    copy_dataset, preset, counts, sealed_count, private
):
    dataset, steps = copy_dataset(preset), []
    assert "not the whole official" in dataset.get_error(origin="official")
    benchmark = dataset.run_import(progress=lambda *step: steps.append(step))
    assert tuple(benchmark.window_counts[s] for s in ("test", "train", "validation")) == counts
    assert steps[0][0] < steps[-1][0] == steps[-1][1]
    assert "not the whole official" in dataset.notes[0]
    sealed = dataset.run_import("sealed", sealed=None)
    assert sealed.sealed
    assert sealed.window_counts["test"] == sealed_count
    assert dataset.run_import("private", private=[private]).private.sealed


@pytest.mark.parametrize("preset", ["h36m-8", "amass", "3dpw", "somof", "cmu-umpm"])
def test_wrapping_directories_renames_and_metadata_change_nothing(copy_dataset, preset):
    dataset = copy_dataset(preset)
    expected_hash = dataset.run_import("plain").data_hash
    files = [file for file in dataset.path.rglob("*") if file.is_file()]
    for file in files:
        content, relative = file.read_bytes(), file.relative_to(dataset.path)
        if file.suffix in (".txt", ".json"):
            content = b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n") + b"\r\n"
            relative = relative.with_name(relative.name.title())
        name = str(relative.with_stem(f"{relative.stem} (1)")).replace(
            "BioMotionLab_NTroje", "BMLrub"
        )
        file.unlink()
        for path, data in (f"a b/c/{name}", content), (f"__MACOSX/{relative}", b"fork"):
            (dataset.path / path).parent.mkdir(parents=True, exist_ok=True)
            (dataset.path / path).write_bytes(data)
    for name in ".DS_Store", "Thumbs.db", "README.md":
        (dataset.path / name).write_text("text")
    (dataset.path / "a b/loop").symlink_to(dataset.path)
    dataset.notes.clear()
    assert dataset.run_import().data_hash == expected_hash
    assert dataset.notes[0] == "Skipped 1 (not a file of this protocol): README.md."


def test_every_preset_is_in_the_readme():
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    assert list_undocumented([f"`{name}`" for name in PRESETS], readme) == []


def test_second_copy_is_skipped_unless_it_differs(copy_dataset):
    dataset = copy_dataset("somof")
    copy = shutil.copy(dataset.path / "test_in.json", dataset.path / "test_in copy.json")
    copy.write_text("[]")
    assert "are the same file of the dataset, but differ" in dataset.get_error()
    shutil.copy(dataset.path / "test_in.json", copy)
    dataset.run_import()
    assert dataset.notes[0].startswith("Skipped 1 (an identical copy)")
    dataset.path = copy
    with pytest.raises(MotionboardError, match=r"is a file.*Pass the directory"):
        dataset.run_import()


@pytest.mark.parametrize(
    ("preset", "source", "target"),
    [
        ("h36m-256", "S5/walking_2.txt", "S6/posing_1.txt"),
        ("h36m-256", "S5/walking_2.txt", "S11/posing_1.txt"),
        ("amass", "BioMotionLab_NTroje/rub001/jog_poses.npz", "CMU/01/01_02_poses.npz"),
        ("3dpw", "test/a.pkl", "train/d.pkl"),
        ("somof-rc", "3dpw_test_in.json", "3dpw_train_in.json"),
        ("cmu-umpm", "Mocap_UMPM/test_3_75_mocap_umpm.npy", "Mocap_UMPM/train_3_75_mocap_umpm.npy"),
    ],
)
def test_test_recording_in_the_training_data_is_refused(copy_dataset, preset, source, target):
    dataset = copy_dataset(preset)
    shutil.copy(dataset.path / source, dataset.path / target)
    assert "frames with the test recording" in dataset.get_error()


def test_kinematics_compose_rotations_from_the_root():
    rotations = np.array([[0, 0, np.pi / 2], [np.pi, 0, 0]])[..., None]
    offsets = np.array([[0, 0, 0], [1, 0, 0], [1, 0, 0], [0, 1, 1]], float)
    positions = KinematicTree([-1, 0, 1, 2], offsets, range(4)).compute_positions(rotations)
    assert positions.dtype == np.float32
    np.testing.assert_allclose(to_y_up(positions), [[[0, 0, 0], [1, 0, 0], [1, 1, 0], [2, 1, -1]]])


def test_h36m_rotations_turn_row_vectors(copy_dataset):
    dataset, values = copy_dataset("h36m-all"), np.zeros((70, 99))
    # The root's values are ignored, and the right hip turns about x in the rows that are kept.
    values[:, :6], values[::2, 6] = 1, np.pi / 2
    np.savetxt(dataset.path / "S5/walking_1.txt", values, "%.7f", ",")
    pose = dataset.run_import().scenes["all"].windows[0][-1]
    np.testing.assert_allclose(pose[0], [-0.132949, -0.442895, 0], atol=2e-6)
    np.testing.assert_allclose(pose[4], [0.132949, 0, -0.442894], atol=2e-6)


def test_stochastic_preset_names_the_presets_of_exponential_maps(copy_dataset):
    dataset = copy_dataset("h36m")
    assert "with the preset h36m-256" in dataset.get_error()


def test_h36m_draws_are_the_published_ones():
    expected = [[1087, 1145, 660, 201], [955, 332, 304, 54]]
    assert h36m._draw_starts([1500, 1261], 128)[:, :4].tolist() == expected


def test_h36m_action_with_one_take_is_left_out_with_a_note(copy_dataset):
    dataset = copy_dataset("h36m-8")
    assert list(dataset.run_import("partial").groups) == ["walking"]
    assert "S5/eating_1 is missing" in dataset.notes[0]
    assert "need both takes of S5" in dataset.notes[1]
    assert "eating" in dataset.notes[1]
    shutil.rmtree(dataset.path / "S11")
    assert read_split_ids(dataset.run_import(), "validation") == ["S6/eating_1:0"]


@pytest.mark.parametrize(
    ("line_index", "line", "message"),
    [
        (0, "x," * 98 + "y", "has 'x' on line 1"),
        (2, "0," * 98 + "nan", "has 'nan' on line 3"),
        (4, "0,0,0", "has 3 values on line 5"),
        (159, "0,0.", "has 2 values on line 160"),
        (slice(None), [], "is empty"),
    ],
)
def test_invalid_h36m_line_is_named(copy_dataset, line_index, line, message):
    dataset = copy_dataset("h36m-8")
    lines = (file := dataset.path / "S1/walking_1.txt").read_text().splitlines()
    lines[line_index] = line
    file.write_text("\n".join(lines))
    assert f"S1/walking_1.txt {message}" in dataset.get_error()


def test_both_h36m_parsers_give_the_values_of_numpy(tmp_path):
    values, columns = np.random.default_rng(0).uniform(-9.9, 9.9, (9, 5)), np.array([0, 2, 4])
    file = NamedFile("table", tmp_path / "table.txt")
    for number_format, scale in ("%.7f", 1), ("%.7f", 3), ("%.8f", 1), ("%.6f", 1), ("%.3e", 1):
        np.savetxt(file.path, scale * values, number_format, ",")
        expected = np.loadtxt(file.path, delimiter=",")[::2, columns].T
        np.testing.assert_array_equal(text_tables.read_columns(file, 5, columns, 2), expected)
        parsed = text_tables._parse_fixed_point(file.path.read_bytes().split(), 5, columns)
        assert (parsed is not None) == ((number_format, scale) == ("%.7f", 1))


def test_amass_frame_step_is_rounded_down(copy_dataset):
    dataset = copy_dataset("amass")
    layouts.write_amass(dataset.path, {"BMLrub/rub003/a": 150, "BMLrub/rub003/b": 148}, 59.99)
    np.savez(dataset.path / "BMLrub/rub003/shape.npz", betas=np.zeros(16))
    assert dataset.run_import().scenes["all"].ids[-1] == "BMLrub/rub003/a:0"
    assert dataset.notes[-1] == "Skipped 1 (too short for a window): BMLrub/rub003/b."


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"poses": np.zeros((300, 165)), "mocap_frame_rate": 120.0}, "not of its SMPL-X release"),
        ({"poses": np.zeros((300, 156)), "mocap_framerate": 10.0}, "frame rate of 10"),
        ({"poses": np.zeros((300, 22, 3)), "mocap_framerate": 60.0}, "shape (300, 22, 3)"),
        ({"poses": np.full((300, 156), np.inf), "mocap_framerate": 60.0}, "NaN or infinity"),
    ],
)
def test_invalid_amass_recording_is_refused(copy_dataset, arrays, message):
    dataset = copy_dataset("amass")
    np.savez(dataset.path / "CMU/01/01_01_poses.npz", **arrays)
    assert message in dataset.get_error()


def test_3dpw_pickle_runs_no_code(copy_dataset, tmp_path):
    class MakeDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    dataset = copy_dataset("3dpw")
    (dataset.path / "test/a.pkl").write_bytes(pickle.dumps({"poses_60Hz": [MakeDirectory()]}))
    assert "could run code" in dataset.get_error()
    assert not (tmp_path / "made").exists()


def test_somof_windows_are_the_files_turned_upright(copy_dataset):
    dataset = copy_dataset("somof")
    scene = dataset.run_import().scenes["3dpw"]
    expected = np.reshape(
        json.loads((dataset.path / "test_in.json").read_text()), (8, 2, 30, 13, 3)
    )
    np.testing.assert_allclose(to_y_up(scene.windows[:]), expected, atol=1e-6)
    assert scene.ids[3:5] == ["test_walk_00:100", "test_walk_01:10"]
    assert sorted(dataset.run_import("sealed", sealed=True).scenes["3dpw"].starts) == [
        10,
        10,
        70,
        70,
    ]


@pytest.mark.parametrize(("sealed", "frame_index"), [(False, 29), (True, 15)])
def test_sealed_somof_rc_takes_its_drift_from_observed_frames(copy_dataset, sealed, frame_index):
    windows = copy_dataset("somof-rc").run_import(sealed=sealed).scenes["3dpw"].windows[:]
    centroids = windows.mean(axis=(1, 3))
    distances = np.abs(centroids - centroids[:, :1]).max(axis=(0, 2))
    assert np.flatnonzero(distances < 1e-5).tolist() == [0, frame_index]


def test_somof_needs_answers_that_match_its_inputs(copy_dataset):
    dataset = copy_dataset("somof")
    answers = dataset.path / "test_in.json"
    answers.write_text(json.dumps(json.loads(answers.read_text())[::-1]))
    assert "do not begin with those of 3dpw_test_in.json" in dataset.get_error()
    answers.write_text("[[1], [2, 3]]")
    assert "test_in.json cannot be read" in dataset.get_error()
    answers.unlink()
    assert "has no answers" in dataset.get_error()


def test_somof_without_validation_files_holds_out_a_training_recording(copy_dataset):
    dataset = copy_dataset("somof")
    for file in *dataset.path.glob("3dpw_valid_*"), dataset.path / "3dpw_test_frames_in.json":
        file.unlink()
    benchmark = dataset.run_import()
    assert {name[:13] for name in read_split_ids(benchmark, "validation")} == {"train_walk_01"}
    assert benchmark.scenes["3dpw"].ids[:2] == ["test:0", "test:30"]
    assert "3dpw_test_frames_in.json is missing" in dataset.notes[0]


def test_mupots_keeps_every_second_frame_and_recovers_its_recordings(copy_dataset):
    dataset = copy_dataset("cmu-umpm")
    scene = dataset.run_import().scenes["mupots2"]
    expected = np.load(dataset.path / "MuPoTs3D/mupots_150_2persons.npy")[:, :, ::2]
    np.testing.assert_allclose(to_y_up(scene.windows[:]).reshape(8, 2, 75, 45), expected, atol=1e-6)
    assert scene.ids[2:6] == [f"mupots2/000{n}" for n in ("0:30", "0:45", "4:0", "4:15")]


def test_sealed_cmu_umpm_shares_no_person_between_windows(copy_dataset):
    dataset = copy_dataset("cmu-umpm")
    windows = np.load(file := dataset.path / "Mocap_UMPM/test_3_75_mocap_umpm.npy")
    track = layouts.generate_waves(175, 45, [0])
    # Window 1 overlaps window 0, window 2 abuts it, and window 3 is in the training file.
    windows[0, 0], windows[1, 2], windows[2, 1] = track[:75], track[50:125] + 1, track[75:150]
    windows[3, 0] = np.load(file.with_name("train_3_75_mocap_umpm.npy"))[5, 1]
    np.save(file, windows)
    mix = np.load(dataset.path / "mix1_6persons.npy")
    mix[:, 3] = track[:75]
    np.save(dataset.path / "mix1_6persons.npy", mix)
    benchmark = dataset.run_import(sealed=True)
    assert sorted(benchmark.scenes["cmu_umpm"].recordings) == [
        f"cmu_umpm/000{index}" for index in (0, 4, 5, 6, 7)
    ]
    assert "mix1" not in benchmark.scenes
    assert "also in the training file. They are left out" in dataset.notes[1]
    assert dataset.notes[2].endswith("mix1_6persons.npy.")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda windows: windows * 1000, "Expected metres"),
        (lambda windows: windows[:, :5], "Expected (windows, 6, 75, 45)"),
        (lambda windows: np.insert(windows, 2, np.nan, axis=0), "first in window 2"),
    ],
)
def test_invalid_ready_cut_file_is_refused(copy_dataset, change, message):
    dataset = copy_dataset("cmu-umpm")
    np.save(file := dataset.path / "mix1_6persons.npy", change(np.load(file)))
    assert message in dataset.get_error()
