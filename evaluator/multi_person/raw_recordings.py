"""Finds and checks the files of MI-Motion's raw layout, S0/S0_0.npy to S4/S4_15.npy."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.formats.npy import NamedFile, StoredArray, is_metadata_file, read_npy
from motionboard.evaluator.importing.notes import Note, format_relative_path, report_skipped
from motionboard.evaluator.protocol import Floats

SCENES = {
    "S0": "park",
    "S1": "street",
    "S2": "indoor",
    "S3": "special_locations",
    "S4": "complex_crowd",
}
METRES_PER_UNIT = 1.8 / 90
RAW_JOINTS = 20

_EXPECTED_LAYOUT = "the raw directories S0, S1, S2, S3 and S4, with files such as S0/S0_27.npy"
_VALID_SIZE_RANGE_M = (0.3, 4.0)


@dataclass(frozen=True, eq=False)
class Recording:
    code: str
    number: int
    array: StoredArray

    @property
    def name(self) -> str:
        return f"{self.code}_{self.number}"

    @property
    def persons(self) -> int:
        return self.array.shape[0]

    @property
    def frames(self) -> int:
        return self.array.shape[1]

    def load_positions(self) -> Floats:
        """Return float64 metres with shape (persons, frames, 20, 3)."""
        motion: Floats = np.multiply(
            self.array.load(), METRES_PER_UNIT, dtype=np.float64, order="C"
        )
        if not np.isfinite(motion).all():
            person, frame = np.argwhere(~np.isfinite(motion))[0, :2]
            raise Refusal.from_mismatch(
                f"{self.array.name} has NaN or infinity, first at person {person}, frame {frame}",
                expected="finite coordinates",
                fix="Repair or remove that recording",
            )
        size = float(np.ptp(motion[:, 0], axis=1).max())
        if not _VALID_SIZE_RANGE_M[0] < size < _VALID_SIZE_RANGE_M[1]:
            raise Refusal.from_mismatch(
                f"The people in {self.array.name} would be {size:.3g} m tall",
                expected="MI-Motion's raw units, in which 90 units are 1.8 m",
                fix="Import the files as they were released, or multiply metres by 50",
            )
        return motion


def find_recordings(path: Path, note: Note) -> dict[str, list[Recording]]:
    """Return the recordings by scene code, sorted by number."""
    root = _find_dataset_root(path)
    if missing := [code for code in SCENES if not (root / code).is_dir()]:
        raise Refusal.from_mismatch(
            f"{root} has no directory {format_list(missing)}",
            expected=_EXPECTED_LAYOUT,
            fix="Pass the directory that contains all five",
        )
    directories = {path, root, *(root / code for code in SCENES)}
    skipped = [
        format_relative_path(entry, path)
        for directory in directories
        for entry in directory.iterdir()
        if entry not in directories and (directory in (path, root) or not _is_recording(entry))
    ]
    report_skipped(note, "not an .npy recording directly in S0 to S4", skipped)
    return {code: _list_scene_recordings(root / code, code) for code in SCENES}


def _is_recording(file: Path) -> bool:
    return file.suffix.lower() == ".npy" and not is_metadata_file(file.name)


def _find_dataset_root(path: Path) -> Path:
    if not path.exists():
        raise Refusal.from_mismatch(
            f"{path} does not exist", expected=_EXPECTED_LAYOUT, fix="Check the path"
        )
    if (path / "S0").is_dir():
        return path
    # An unpacked archive usually adds one parent directory.
    nested = [
        match.parent for match in path.glob("*/S0") if not is_metadata_file(f"{match.parent.name}/")
    ]
    if len(nested) == 1:
        return nested[0]
    files = [path] if path.is_file() else [*path.glob("*.npy"), *path.glob("*/*.npy")]
    if preprocessed := sorted(f.name for f in files if re.match("data_(train|test)", f.name)):
        raise Refusal.from_mismatch(
            f"These are the authors' preprocessed files ({format_list(preprocessed)}), which "
            "do not say which recording a window comes from",
            expected=_EXPECTED_LAYOUT,
            fix="Import the raw directories that they were made from",
        )
    return path


def _list_scene_recordings(directory: Path, code: str) -> list[Recording]:
    by_number: dict[int, Recording] = {}
    for file in filter(_is_recording, sorted(directory.iterdir())):
        name = f"{code}/{file.name}"
        match = re.fullmatch(rf"{code}_(\d+)", file.stem, re.IGNORECASE)
        if not match or int(match[1]) in by_number:
            raise Refusal.from_mismatch(
                f"{name} has no recording number of its own, and the number decides its split",
                expected=f"names such as {code}_12.npy, each number once",
                fix="Rename or remove it",
            )
        array = read_npy(NamedFile(name, file))
        if array.shape[2:] != (RAW_JOINTS, 3) or array.dtype.kind != "f" or not array.shape[0]:
            raise Refusal.from_mismatch(
                f"{name} holds {array.dtype} of shape {array.shape}",
                expected="floats of shape (persons, frames, 20, 3)",
                fix="Import the raw recordings as they were released",
            )
        by_number[int(match[1])] = Recording(code, int(match[1]), array)
    recordings = [by_number[number] for number in sorted(by_number)]
    for recording in recordings[1:]:
        if recording.persons != recordings[0].persons:
            raise Refusal.from_mismatch(
                f"{recording.array.name} has {recording.persons} persons",
                expected=f"{recordings[0].persons}, as in {recordings[0].array.name}",
                fix="Keep the same number of persons throughout a scene",
            )
    return recordings
