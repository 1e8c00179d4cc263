"""Converts the SMPL poses of AMASS and 3DPW to clips of one fixed skeleton."""

from collections.abc import Callable, Iterator

import numpy as np

from motionboard.evaluator.benchmark import Split
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.npy import NamedFile, StoredArray
from motionboard.evaluator.importing.clip_preset import ImportContext
from motionboard.evaluator.importing.clips import Clip
from motionboard.evaluator.importing.notes import report_skipped
from motionboard.evaluator.importing.writer import select_validation_recordings
from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.single_person.kinematics import KinematicTree
from motionboard.evaluator.single_person.protocols import AMASS

_PARENTS = AMASS.skeleton.parents
# The rest pose of the mean body shape that Mao et al. (2020) use, in metres with y up.
_REST_POSITIONS = np.array(
    [
        (0, 0, 0),
        (0.0725557, -0.090371, -0.0049508),
        (-0.0709917, -0.0899107, -0.0042638),
        (-0.0029258, 0.1081509, -0.0279611),
        (0.1106568, -0.4789349, -0.0071666),
        (-0.1137622, -0.483914, -0.0115301),
        (0.0035846, 0.2472555, -0.0251132),
        (0.0983953, -0.8878694, -0.0505759),
        (-0.0995917, -0.8920816, -0.0540028),
        (0.0053301, 0.3033044, -0.0001398),
        (0.1312538, -0.9463487, 0.0701073),
        (-0.1292043, -0.9418134, 0.0712059),
        (0.0024758, 0.5250588, -0.0378854),
        (0.086329, 0.4287272, -0.0344152),
        (-0.0777935, 0.4238526, -0.0403949),
        (0.0081987, 0.5969621, 0.0186698),
        (0.1792331, 0.4625075, -0.0439232),
        (-0.1738914, 0.4584568, -0.0500476),
        (0.4470806, 0.4471849, -0.0723086),
        (-0.4325556, 0.4432031, -0.0731622),
        (0.7052047, 0.4586716, -0.0727299),
        (-0.6936914, 0.4523733, -0.0774528),
    ]
)
_TREE = KinematicTree(_PARENTS, _REST_POSITIONS - _REST_POSITIONS[_PARENTS], range(len(_PARENTS)))
_COLUMN_COUNT = 3 * len(_PARENTS)
_NOMINAL_RATE = 25
_TRAINING_STRIDE = 5


def cut_recordings(
    recordings: dict[str, tuple[Split, NamedFile]],
    read_file: Callable[[NamedFile], dict[str, Floats]],
    context: ImportContext,
    *,
    test_stride: int,
) -> Iterator[Clip]:
    """Yield the clips of `recordings`, which has each name's split and file.

    `read_file` returns the positions of each person in a file, by a suffix for the name.
    """
    splits = {name: split for name, (split, _) in recordings.items()}
    if "validation" not in splits.values():
        training_names = [name for name, split in splits.items() if split == "train"]
        splits |= dict.fromkeys(select_validation_recordings(training_names), "validation")
    too_short = []
    for name in context.track_progress(sorted(splits, key=lambda name: splits[name] != "test")):
        stride = test_stride if splits[name] == "test" else _TRAINING_STRIDE
        for suffix, motion in read_file(recordings[name][1]).items():
            if starts := context.list_starts(len(motion), stride):
                yield Clip(name + suffix, splits[name], motion, starts)
            else:
                too_short.append(name + suffix)
    report_skipped(context.note, "too short for a window", too_short)


def read_positions(poses: StoredArray, frame_rate: float) -> Floats:
    """Return the positions, (frames, 22, 3) in metres with z up, of axis-angle `poses`.

    The frame step is rounded down, as in the papers, so 60 and 120 fps become 30 fps.
    """
    if len(poses.shape) != 2 or poses.shape[1] < _COLUMN_COUNT or poses.dtype.kind != "f":
        raise Refusal.from_mismatch(
            f"{poses.name} holds {poses.dtype} of shape {poses.shape}",
            expected=f"floats of shape (frames, {_COLUMN_COUNT} or more)",
            fix="Import the files as they were released",
        )
    if not _NOMINAL_RATE <= frame_rate < 10**4:
        raise Refusal.from_mismatch(
            f"{poses.name} has a frame rate of {frame_rate:g}",
            expected=f"{_NOMINAL_RATE} to 10,000 frames a second",
            fix="Import the files as they were released",
        )
    values = poses.load()[:: int(frame_rate // _NOMINAL_RATE), :_COLUMN_COUNT]
    rotations = values.T.reshape(len(_PARENTS), 3, -1)[_TREE.rotating_joints]
    # `import_clips` refuses positions that are not finite.
    with np.errstate(all="ignore"):
        return _TREE.compute_positions(np.ascontiguousarray(rotations, np.float64))
