"""The readers of BVH, C3D, TRC, CSV and MATLAB files."""

import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest

from benchmarks.mocap_files import format_table, write_bvh, write_capture, write_hdf5_matlab
from motionboard.evaluator.errors import MotionboardError, Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.mocap.bvh import read_bvh
from motionboard.evaluator.mocap.c3d import read_c3d
from motionboard.evaluator.mocap.isolation import read_in_child
from motionboard.evaluator.mocap.matlab import read_matlab
from motionboard.evaluator.mocap.table import read_table

BVH = """HIERARCHY
ROOT hips {
  OFFSET 0 0 0
  CHANNELS 6 Xposition Yposition Zposition Zrotation Xrotation Yrotation
  End Site
  {
    OFFSET 0 2 0
  }
}
MOTION
Frames: 3
Frame Time: 0.0083333
1 2 3 0 0 0
0 0 0 90 0 0
0 0 0 90 90 0
"""


def name_file(path):
    return NamedFile(path.name, path)


def write_text(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return name_file(path)


def join_cells(rows, delimiter=",", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def map_cells(rows, function):
    return [[function(cell) for cell in row] for row in rows]


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    path = write_bvh(tmp_path_factory.mktemp("bvh") / "take.bvh", 0, seconds=0.5)
    result = read_bvh(name_file(path))
    result.positions[3, 2] = np.nan
    return result


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("Zrotation Xrotation", [[1, 4, 3], [-2, 0, 0], [0, 0, 2]]),
        ("Xrotation Zrotation", [[1, 4, 3], [0, 0, 2], [-2, 0, 0]]),
    ],
)
def test_bvh_rotations_compose_in_channel_order(tmp_path, order, expected):
    result = read_bvh(write_text(tmp_path / "a.bvh", BVH.replace("Zrotation Xrotation", order)))
    assert (result.joints, result.parents) == (("hips", "hips_end"), (-1, 0))
    assert result.frame_rate == 120
    np.testing.assert_allclose(result.positions[:, 1], expected, atol=1e-12)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Frames: 3", "Frames: 30", "ends after 3 frames. Expected 30"),
        ("90 90 0", "90 90", "line 15. Expected 6 numbers"),
        ("Yrotation", "Wrotation", "line 4"),
        ("0.0083333", "0", "line 12. .*Frame Time"),
        ("}\nMOTION", "MOTION", "line 9"),
    ],
)
def test_damaged_bvh_is_refused_with_its_line(tmp_path, old, new, message):
    with pytest.raises(Refusal, match=message):
        read_bvh(write_text(tmp_path / "a.bvh", BVH.replace(old, new)))


def use_decimal_commas(rows):
    return map_cells(rows, lambda cell: cell.replace(".", ","))


def split_header(rows):
    names = [cell.removesuffix("_x") if cell.endswith("_x") else "" for cell in rows[0]]
    axes = ["Time (s)", *(cell[-1].upper() for cell in rows[0][1:])]
    return [["Walking trial"], names, axes, ["", *["cm"] * (len(axes) - 1)], *rows[1:]]


SPREADSHEETS = {
    "plain": join_cells,
    "semicolons": lambda rows: "sep=;\n" + join_cells(use_decimal_commas(rows), ";", "\r\n"),
    "quoted": lambda rows: join_cells(map_cells(use_decimal_commas(rows), '"{}"'.format)),
    "tabs": lambda rows: join_cells(rows, "\t", "\r"),
    "blank lines and trailing commas": lambda rows: join_cells(rows, ", ", ",,\n\n,,,\n"),
    "frame column": lambda rows: join_cells([str(i or "Frame"), *r] for i, r in enumerate(rows)),
    "several header rows": lambda rows: join_cells(split_header(rows)),
    "error cells": lambda rows: join_cells(map_cells(rows, lambda cell: cell or "#N/A")),
    "zeros": lambda rows: join_cells(map_cells(rows, lambda cell: cell or "0")),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("style", SPREADSHEETS)
def test_spreadsheet_csv_reads_like_a_clean_one(tmp_path, capture, style, encoding):
    text = SPREADSHEETS[style](format_table(capture))
    result = read_table(write_text(tmp_path / "a.csv", text, encoding))
    assert (result.joints, result.frame_rate) == (capture.joints, 60)
    np.testing.assert_allclose(result.positions, capture.positions, atol=1e-4)


def test_optitrack_csv_gives_measured_positions_only(tmp_path):
    rows = [
        ["Format Version", "1.23", "Export Frame Rate", "120.000000", "Length Units", "Meters"],
        ["", "Type", *["Bone"] * 7, *["Bone Marker"] * 3, *["Marker"] * 3],
        ["", "Name", *["Ann:Hip"] * 7, *["Ann:Heel"] * 6],
        ["", "ID", *"1111111222333"],
        ["", "", *["Rotation"] * 4, *["Position"] * 9],
        ["Frame", "Time (Seconds)", *"XYZWXYZXYZXYZ"],
        ["0", "0.0", *"0001123999456"],
    ]
    result = read_table(write_text(tmp_path / "a.csv", join_cells(rows)))
    assert (result.joints, result.frame_rate, result.units) == (("Ann:Hip", "Ann:Heel"), 120, "m")
    assert result.positions.tolist() == [[[1, 2, 3], [4, 5, 6]]]


def test_csv_without_header_keeps_skipped_frames_as_gaps(tmp_path, capture):
    rows = format_table(capture)[1:]
    result = read_table(write_text(tmp_path / "a.csv", join_cells(rows[:7] + rows[9:])))
    expected = capture.positions.copy()
    expected[7:9] = np.nan
    np.testing.assert_allclose(result.positions, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (use_decimal_commas, "cells in line 2.*decimal commas"),
        (lambda rows: [*rows, ["9", "#REF!"]], "'#REF!' in line 32, column 2"),
        (lambda rows: [*rows, ["9", '"1,234.5"']], "thousands separators"),
        (lambda rows: rows + rows[1:], "0 after 0.4833 in column 1"),
        (lambda rows: rows[:1], "no frames"),
        (lambda rows: [["frame", "joint", "x", "y", "z"], list("00123")], "pivot"),
        (lambda rows: [["a_x", "a_y", "b_x", "b_y"], list("1234")], "only the columns x and y"),
        (lambda rows: [["PK\x03\x04"]], "workbook"),
    ],
)
def test_csv_refusal_names_the_cause(tmp_path, capture, edit, message):
    with pytest.raises(Refusal, match=message):
        read_table(write_text(tmp_path / "a.csv", join_cells(edit(format_table(capture)))))


@pytest.mark.parametrize(("suffix", "read"), [(".trc", read_table), (".c3d", read_c3d)])
def test_marker_file_states_names_rate_units_and_gaps(tmp_path, capture, suffix, read):
    stored, expected = capture.positions.copy(), capture.positions.copy()
    stored[5, 4], expected[5, 4] = 0, np.nan
    path = write_capture(tmp_path / f"a{suffix}", replace(capture, positions=stored))
    result = read(name_file(path))
    assert (result.joints, result.frame_rate, result.units) == (capture.joints, 60, "cm")
    np.testing.assert_allclose(result.positions, expected, atol=1e-4)


def test_truncated_c3d_is_refused(tmp_path, capture):
    path = write_capture(tmp_path / "a.c3d", capture)
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(Refusal, match=r"ends after .* Expected 30"):
        read_c3d(name_file(path))


@pytest.mark.parametrize("write", [write_capture, write_hdf5_matlab])
def test_matlab_versions_give_the_same_array(tmp_path, capture, write):
    arrays = read_matlab(name_file(write(tmp_path / "a.mat", capture)))
    np.testing.assert_array_equal(arrays["trial.markers"], capture.positions.transpose(1, 2, 0))


def test_matlab_file_cannot_refer_to_another_file(tmp_path, capture):
    (other := tmp_path / "other").write_bytes(bytes(8))
    with h5py.File(path := write_hdf5_matlab(tmp_path / "a.mat", capture), "r+") as content:
        content.create_dataset("linked", (8,), "u1", external=[(other, 0, 8)])
    with pytest.raises(Refusal, match="does not contain the data of 'linked'"):
        read_matlab(name_file(path))


def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ezc3d", None)
    with pytest.raises(MotionboardError, match=r"needs the package ezc3d.*motionboard\[mocap\]"):
        read_c3d(name_file(tmp_path / "a.c3d"))


def test_reader_that_exits_its_process_gives_a_refusal(tmp_path):
    file = write_text(tmp_path / "a.c3d", "text")
    with pytest.raises(Refusal, match="does not begin as a C3D file"):
        read_in_child(read_c3d, file)
    with pytest.raises(Refusal, match=r"a\.c3d is damaged: its reader crashed"):
        read_in_child(sys.exit, file)
