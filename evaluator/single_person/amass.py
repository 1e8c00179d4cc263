"""Reads AMASS's SMPL+H recordings, SET/SUBJECT/NAME_poses.npz."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from motionboard.evaluator.benchmark import Split
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.archives import open_arrays
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.importing.clip_preset import ImportContext
from motionboard.evaluator.importing.clips import Clip
from motionboard.evaluator.importing.source_files import find_source_files
from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.single_person import smpl

_TEST_SET = "BMLrub"
_OFFICIAL_TEST_RECORDINGS = 3061
_SETS: dict[str, Split] = {
    _TEST_SET: "test",
    **dict.fromkeys(("ACCAD", "CMU", "EKUT", "EyesJapanDataset", "KIT"), "train"),
    **dict.fromkeys(("PosePrior", "TCDHands", "TotalCapture"), "train"),
    **dict.fromkeys(("HDM05", "HumanEva", "MoSh", "SFU"), "validation"),
}
# These sets' archives unpack to a directory with an older name.
_SET_BY_DIRECTORY = {name.lower(): name for name in _SETS} | {
    "biomotionlab_ntroje": "BMLrub",
    "eyes_japan_dataset": "EyesJapanDataset",
    "mpi_limits": "PosePrior",
    "tcd_handmocap": "TCDHands",
    "mpi_hdm05": "HDM05",
    "mpi_mosh": "MoSh",
}
_MAX_FILE_BYTES = 2**31
_EXPECTED_LAYOUT = "AMASS's sets, with files such as BioMotionLab_NTroje/rub001/NAME_poses.npz"


def read_clips(directory: Path, context: ImportContext) -> Iterator[Clip]:
    """Yield one clip for each recording, which is named SET/SUBJECT/NAME."""
    files = find_source_files(directory, _parse_name, expected=_EXPECTED_LAYOUT, note=context.note)
    counts = Counter(set_name for set_name, _ in files)
    if not counts[_TEST_SET]:
        raise Refusal.from_mismatch(
            f"{directory} lacks the test set",
            expected=f"a directory {_TEST_SET} or BioMotionLab_NTroje",
            fix="Download it, and unpack it beside the other sets",
        )
    mismatches = [f"{name} is missing" for name in _SETS if not counts[name]]
    if counts[_TEST_SET] != _OFFICIAL_TEST_RECORDINGS:
        mismatches.append(
            f"{_TEST_SET} has {counts[_TEST_SET]:,} of {_OFFICIAL_TEST_RECORDINGS:,} recordings"
        )
    context.check_completeness(mismatches)
    recordings = {"/".join(key): (_SETS[key[0]], file) for key, file in sorted(files.items())}
    yield from smpl.cut_recordings(recordings, _read_recording, context, test_stride=5)


def _parse_name(path: str) -> tuple[str, str] | None:
    """Return the set and SUBJECT/NAME of a recording. A subject's shape.npz has no motion."""
    directory, subject, file = f"//{path}".split("/")[-3:]
    set_name, is_npz = _SET_BY_DIRECTORY.get(directory.lower()), file.lower().endswith(".npz")
    if not (set_name and is_npz) or file.lower() == "shape.npz":
        return None
    return set_name, f"{subject}/{file[:-4].removesuffix('_poses')}"


def _read_recording(file: NamedFile) -> dict[str, Floats]:
    with open_arrays([file], _MAX_FILE_BYTES) as arrays:
        by_key = {array.name.rpartition("/")[2].removesuffix(".npy"): array for array in arrays}
        poses, rate = by_key.get("poses"), by_key.get("mocap_framerate")
        if not (poses and rate and rate.shape in ((), (1,)) and rate.dtype.kind in "fiu"):
            raise Refusal.from_mismatch(
                f"{file.name} lacks the array poses or the number mocap_framerate",
                expected="a recording of AMASS's SMPL+H release, not of its SMPL-X release",
                fix='Download the sets as "SMPL+H G", or remove the file',
            )
        return {"": smpl.read_positions(poses, rate.load().item())}
