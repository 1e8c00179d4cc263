"""Reads Human3.6M's exponential maps, S1/directions_1.txt to S11/walkingtogether_2.txt."""

import re
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from motionboard.evaluator.benchmark import Split
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.importing.clip_preset import ImportContext
from motionboard.evaluator.importing.clips import Clip
from motionboard.evaluator.importing.notes import report_skipped
from motionboard.evaluator.importing.source_files import find_source_files
from motionboard.evaluator.importing.writer import select_validation_recordings
from motionboard.evaluator.protocol import Floats, Indices
from motionboard.evaluator.single_person.kinematics import KinematicTree
from motionboard.evaluator.single_person.protocols import H36M_JOINTS
from motionboard.evaluator.single_person.text_tables import read_columns

# Each joint's parent, and its offset from it in millimetres. All subjects share this skeleton.
_JOINTS = (
    (-1, 0, 0, 0),
    (0, -132.948591, 0, 0),
    (1, 0, -442.894612, 0),
    (2, 0, -454.206447, 0),
    (3, 0, 0, 162.767078),
    (4, 0, 0, 74.999437),
    (0, 132.948826, 0, 0),
    (6, 0, -442.894413, 0),
    (7, 0, -454.20659, 0),
    (8, 0, 0, 162.767426),
    (9, 0, 0, 74.999948),
    (0, 0, 0.1, 0),
    (11, 0, 233.383263, 0),
    (12, 0, 257.077681, 0),
    (13, 0, 121.134938, 0),
    (14, 0, 115.002227, 0),
    (12, 0, 257.077681, 0),
    (16, 0, 151.034226, 0),
    (17, 0, 278.882773, 0),
    (18, 0, 251.733451, 0),
    (19, 0, 0, 0),
    (20, 0, 0, 99.999627),
    (19, 0, 100.000188, 0),
    (22, 0, 0, 0),
    (12, 0, 257.077681, 0),
    (24, 0, 151.031437, 0),
    (25, 0, 278.892924, 0),
    (26, 0, 251.72868, 0),
    (27, 0, 0, 0),
    (28, 0, 0, 99.999888),
    (27, 0, 137.499922, 0),
    (30, 0, 0, 0),
)
_TREE = KinematicTree(
    [int(joint[0]) for joint in _JOINTS], np.array(_JOINTS)[:, 1:] / 1000, H36M_JOINTS
)
# A row has the translation, and then the rotation of each joint.
_COLUMN_COUNT = 3 + 3 * len(_JOINTS)
_ROTATION_COLUMNS = np.arange(3, _COLUMN_COUNT).reshape(-1, 3)[_TREE.rotating_joints].ravel()

# The frame counts at 25 fps of each action's two test takes, where they are known.
_ACTIONS = {
    "directions": None,
    "discussion": None,
    "eating": (1638, 1166),
    "greeting": (737, 1600),
    "phoning": (1639, 1043),
    "posing": (1123, 943),
    "purchases": (1240, 1562),
    "sitting": (1969, 1939),
    "sittingdown": None,
    "smoking": (1601, 1711),
    "takingphoto": (1663, 1391),
    "waiting": None,
    "walking": (1500, 1261),
    "walkingdog": (969, 1068),
    "walkingtogether": (1508, 1492),
}
_TEST_SUBJECT, _VALIDATION_SUBJECT, _TRAINING_SUBJECTS = 5, 11, (1, 6, 7, 8, 9)
_SUBJECTS = (_TEST_SUBJECT, *_TRAINING_SUBJECTS, _VALIDATION_SUBJECT)
_VALIDATION_STRIDE = 10
_DRAW_SEED = 1234567890
_MIN_DRAW, _DRAW_END_MARGIN = 16, 150
_FILE_NAME = re.compile(r"/s(\d+)/([a-z_ -]+?)[_ -]?([12])\.(?:txt|csv)$")
_EXPECTED_LAYOUT = (
    "the directories S1 to S11, with files such as S5/walking_1.txt (VideoPose3D's "
    "data_3d_h36m.npz is for the preset h36m)"
)


class _Take(NamedTuple):
    subject: int
    action: str
    number: int

    def __str__(self) -> str:
        return f"S{self.subject}/{self.action}_{self.number}"


_TAKES = [_Take(*values) for values in product(_SUBJECTS, _ACTIONS, (1, 2))]


def read_clips(
    directory: Path, context: ImportContext, draws_per_take: int | None
) -> Iterator[Clip]:
    """Yield one clip for each take. An action is tested only if it has both takes."""
    files = find_source_files(directory, _parse_take, expected=_EXPECTED_LAYOUT, note=context.note)
    takes = [take for take in _TAKES if take in files]
    others = [take for take in takes if take.subject != _TEST_SUBJECT]
    motions = ((take, read_positions(files[take])) for take in context.track_progress(takes))
    test = dict(islice(motions, len(takes) - len(others)))
    context.check_completeness(
        [f"{take} is missing" for take in _TAKES if take not in files]
        + [
            f"{take} has {len(motion):,} frames at 25 fps instead of {counts[take.number - 1]:,}"
            for take, motion in test.items()
            if (counts := _ACTIONS[take.action]) and len(motion) != counts[take.number - 1]
        ]
    )
    yield from _list_test_clips(test, context, draws_per_take)
    validation = [take for take in others if take.subject == _VALIDATION_SUBJECT]
    validation = validation or list(select_validation_recordings(others))
    too_short = []
    for take, motion in motions:
        split: Split = "validation" if take in validation else "train"
        starts = context.list_starts(len(motion), 1 if split == "train" else _VALIDATION_STRIDE)
        too_short += [] if starts else [files[take].name]
        yield Clip(str(take), split, motion, starts, group=take.action)
    report_skipped(context.note, "too short for a window", too_short)


def _parse_take(path: str) -> _Take | None:
    if not (match := _FILE_NAME.search(path.lower())):
        return None
    take = _Take(int(match[1]), re.sub("[_ -]", "", match[2]), int(match[3]))
    return take if take in _TAKES else None


def _list_test_clips(
    motions: dict[_Take, Floats], context: ImportContext, draws_per_take: int | None
) -> list[Clip]:
    window_frames = context.protocol.observed + context.protocol.future
    min_frames = _MIN_DRAW + _DRAW_END_MARGIN + 1 if draws_per_take else window_frames
    requirement = f"both takes of S{_TEST_SUBJECT}, each with {min_frames} frames at 25 fps"
    clips, skipped = [], []
    for action in _ACTIONS:
        takes = [_Take(_TEST_SUBJECT, action, number) for number in (1, 2)]
        frame_counts = [len(motions.get(take, ())) for take in takes]
        if min(frame_counts) < min_frames:
            skipped.append(action)
            continue
        all_starts = (
            _draw_starts(frame_counts, draws_per_take)
            if draws_per_take
            else [context.list_starts(count, 1) for count in frame_counts]
        )
        for take, starts in zip(takes, all_starts, strict=True):
            clips.append(Clip(str(take), "test", motions[take], starts, group=action))
    if not clips:
        raise Refusal.from_mismatch(
            "No action can be tested",
            expected=f"{requirement}, for at least one action",
            fix="Check that the directory is complete",
        )
    report_skipped(context.note, f"an action's test windows need {requirement}", skipped)
    return clips


def _draw_starts(frame_counts: list[int], draw_count: int) -> Indices:
    """Return the published starts in an action's takes, (2, draws), which are drawn in turn."""
    generator = np.random.RandomState(_DRAW_SEED)
    limits = np.subtract(frame_counts, _DRAW_END_MARGIN)
    return generator.randint(_MIN_DRAW, limits, (draw_count, len(limits))).T


def read_positions(file: NamedFile) -> Floats:
    """Return every second row of `file` as positions of the 22 joints: metres with z up."""
    values = read_columns(file, _COLUMN_COUNT, _ROTATION_COLUMNS, row_step=2)
    # The files' rotations turn row vectors, so their inverses turn column vectors.
    return _TREE.compute_positions(-values.reshape(-1, 3, values.shape[1]))
