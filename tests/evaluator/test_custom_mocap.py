"""Custom datasets of motion capture files: proposals, previews, resampling and gaps."""

import tomllib
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from benchmarks.mocap_files import write_bvh, write_capture
from motionboard.cli import app
from motionboard.evaluator.custom.config import format_description
from motionboard.evaluator.custom.dataset import read_description
from motionboard.evaluator.custom.importer import import_custom
from motionboard.evaluator.custom.preview import read_preview
from motionboard.evaluator.custom.proposal import propose_description
from motionboard.evaluator.custom.whole_recordings import read_recordings
from motionboard.evaluator.errors import MotionboardError, NotFound
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.mocap.bvh import read_bvh


def create_capture(directory, seed, **options):
    path = write_bvh(directory / "source.bvh", seed, **options)
    capture = read_bvh(NamedFile(path.name, path))
    path.unlink()
    return capture


def write_description(directory, description):
    (path := directory / "data.toml").write_text(format_description(description))
    return path


def import_description(directory, description, name="lab"):
    notes = []
    path = write_description(directory, description)
    return import_custom(path, directory / "home", name, note=notes.append), " ".join(notes)


def list_test_starts(directory, description):
    notes = []
    path = write_description(directory, description)
    files = read_description(path, directory, sealed=None, private=(), note=notes.append)
    windows = read_recordings(files, (), notes.append).scenes["motion"]["test"]
    return [int(window.id.rpartition(":")[2]) for window in windows], " ".join(notes)


def test_printed_proposal_imports_a_directory_of_bvh_files(tmp_path):
    for seed, rate in enumerate([60, 60, 100, 120]):
        write_bvh(tmp_path / "anna" / f"take {seed}.bvh", seed, seconds=3, frame_rate=rate)
    write_bvh(tmp_path / "short.bvh", 4, seconds=0.5)
    (tmp_path / "empty.bvh").touch()
    (tmp_path / "inputs.npz").touch()
    (tmp_path / "anna" / "take 0 copy.bvh").write_bytes((tmp_path / "anna/take 3.bvh").read_bytes())
    printed = CliRunner().invoke(app, ["describe", str(tmp_path)]).stdout
    assert "# Ignored: empty.bvh has no line MOTION" in printed
    description = tomllib.loads(printed)
    assert description["recordings"] == {"format": "bvh", "units": "cm", "up": "y"}
    assert description["split"]["ignore"] == ["anna/take 3", "empty", "short"]
    benchmark, notes = import_description(tmp_path, description)
    assert benchmark.window_counts["test"] == 2
    assert "Resampled from 100 to 30 frames a second" in notes
    del description["skeleton"]
    assert import_description(tmp_path, description, "other")[0].data_hash == benchmark.data_hash


@pytest.mark.parametrize("suffix", [".csv", ".trc", ".c3d", ".mat", ".npz"])
def test_each_format_previews_the_same_motion(tmp_path, suffix):
    capture = create_capture(tmp_path, 0, seconds=3)
    write_capture(tmp_path / f"take{suffix}", capture)
    description = propose_description(tmp_path).description
    if suffix in (".mat", ".npz"):
        description["recordings"]["frame_rate"] = 60
    expected = capture.positions[None, ::2][..., [0, 2, 1]] * (0.01, -0.01, 0.01)
    expected -= expected.mean(axis=(0, 1, 2)) * (1, 1, 0)
    preview = read_preview(tmp_path, description, "take")
    np.testing.assert_allclose(preview.positions, expected, atol=1e-5)
    with pytest.raises(NotFound):
        read_preview(tmp_path, description, "../take")


def test_resampled_motion_matches_a_recording_at_that_rate(tmp_path):
    for rate in 30, 100:
        write_bvh(tmp_path / f"at_{rate}.bvh", 0, seconds=3, frame_rate=rate)
    description = propose_description(tmp_path).description
    expected, resampled = (read_preview(tmp_path, description, f"at_{r}") for r in (30, 100))
    np.testing.assert_allclose(resampled.positions, expected.positions, atol=2e-4)


@pytest.mark.parametrize(
    ("gap", "expected_starts", "expected_note"),
    [
        (slice(20, 26), [0, 90, 180], "Filled gaps of up to 100 ms by linear interpolation: 1 in"),
        # The last observed frame of the first window would be interpolated from its future.
        (slice(58, 62), [2, 92], "Filled gaps"),
        (slice(20, 27), [14, 104], "take.csv lacks 4 of 240 frames (most often Head)"),
        (slice(0, 1), [1, 91], "lacks 1 of 240 frames"),
    ],
)
def test_test_windows_avoid_long_gaps(tmp_path, gap, expected_starts, expected_note):
    capture = create_capture(tmp_path, 0)
    capture.positions[gap, 3] = np.nan
    write_capture(tmp_path / "take.csv", capture)
    starts, notes = list_test_starts(tmp_path, propose_description(tmp_path).description)
    assert starts == expected_starts
    assert expected_note in notes


@pytest.mark.parametrize("protocol", ["single-person", "stochastic"])
def test_stored_windows_have_no_gap(tmp_path, protocol):
    for seed in range(4):
        capture = create_capture(tmp_path, seed)
        capture.positions[10:12, 5] = capture.positions[200:230, 3] = np.nan
        write_capture(tmp_path / f"take_{seed}.npz", capture)
    description = propose_description(tmp_path).description | {"protocol": protocol}
    if protocol == "stochastic":
        del description["windows"]["horizons_ms"]
    benchmark, _ = import_description(tmp_path, description)
    arrays = list(benchmark.directory.rglob("*.npy"))
    assert arrays
    assert all(np.isfinite(np.load(path)).all() for path in arrays)


def test_prefixes_become_persons_and_joints_are_chosen_by_name(tmp_path):
    first, second = (create_capture(tmp_path, seed, seconds=3) for seed in (0, 1))
    names = [f"{person}:{name}" for person in "AB" for name in first.joints]
    positions = np.hstack([first.positions, second.positions + np.array([150, 0, 0])])
    write_capture(tmp_path / "duet.trc", replace(first, joints=names, positions=positions))
    description = propose_description(tmp_path).description
    assert description["protocol"] == "multi-person"
    description["skeleton"] = {"joints": ["Head", "Hips"], "parents": ["Hips", ""], "root": "Hips"}
    heights = read_preview(tmp_path, description, "duet").positions[:, 0, :, 2]
    np.testing.assert_allclose(heights, [[1.58, 0.94]] * 2, atol=0.02)
    description["skeleton"]["joints"][0] = "Hed"
    with pytest.raises(MotionboardError, match=r"Hed, which duet\.trc .* Did you mean Head\?"):
        read_preview(tmp_path, description, "duet")


@pytest.mark.parametrize("person_count", [1, 2])
def test_each_bvh_root_is_a_person_without_its_reference_node(tmp_path, person_count):
    path = write_bvh(tmp_path / "take.bvh", 0, seconds=3)
    hierarchy, motion = path.read_text().removeprefix("HIERARCHY\nROOT").split("MOTION\n")
    person = f"ROOT Reference\n{{\nOFFSET 0 0 0\nJOINT{hierarchy}}}\n"
    lines = motion.splitlines()
    frames = [" ".join([line] * person_count) for line in lines[2:]]
    path.write_text("\n".join(["HIERARCHY", person * person_count, "MOTION", *lines[:2], *frames]))
    preview = read_preview(tmp_path, propose_description(tmp_path).description, "take")
    assert preview.positions.shape == (person_count, 90, 19, 3)
    assert preview.skeleton.joints[preview.skeleton.root].name == "Hips"


def test_calibration_pose_is_left_out(tmp_path):
    path = write_bvh(tmp_path / "take.bvh", 0, seconds=3)
    header, frames = path.read_text().split("0.0166667\n")
    path.write_text(f"{header}0.0166667\n{'0 ' * len(frames.splitlines()[0].split())}\n{frames}")
    _, notes = list_test_starts(tmp_path, propose_description(tmp_path).description)
    assert "a calibration pose from which the motion jumps: take.bvh" in notes
