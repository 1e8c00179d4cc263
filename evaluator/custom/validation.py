"""Validates the motion of a custom dataset: its bones, its size and its axes."""

import numpy as np

from motionboard.evaluator.custom.config import ConfigError
from motionboard.evaluator.custom.recordings import (
    UP_AXIS_ROTATIONS,
    RecordingFormat,
)
from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.importing.bone_lengths import check_bone_lengths
from motionboard.evaluator.importing.notes import Note
from motionboard.evaluator.mocap.capture import METRES_PER_UNIT
from motionboard.evaluator.protocol import Flags, Floats, Indices, Protocol
from motionboard.evaluator.skeleton import NO_JOINT, Skeleton

_TYPICAL_SIZE_RANGE_M = 0.4, 3.5
_VALID_SIZE_RANGE_M = 0.01, 10
_MAX_COORDINATE_M = 1e7
_FLOOR_TOLERANCE_M = 0.05
# The sine of a knee's bend averages about 0.5 in everyday motion, and is never far below 0.
_MIN_KNEE_SINE = -0.1
_BONES_FIX = (
    "Otherwise check skeleton.parents. If it links joints that no bone does, such as a hand to the "
    "pelvis, set recordings.rigid_bones = false"
)


class MotionChecker:
    """Checks motion in metres with z up, file by file, and then the orientation of all of it."""

    def __init__(self, protocol: Protocol, recording_format: RecordingFormat) -> None:
        self._skeleton, self._format = protocol.skeleton, recording_format
        self._extents: list[Floats] = []
        self._uprights: list[Floats] = []
        self._rotated: dict[str, Floats] = {}
        self._mirrored: dict[str, None] = {}

    def check_recording(
        self,
        file: str,
        motion: Floats,
        *,
        part: str = "",
        layout: RecordingFormat | None = None,
        frame_indices: Indices | None = None,
    ) -> None:
        """Check `motion`, (persons, frames, joints, 3). `part` follows `file` in a refusal.

        `layout` is the file's own format, and `frame_indices` the index of each frame in the file.
        """
        skeleton, layout = self._skeleton, layout or self._format
        if layout.has_rigid_bones:
            check_bone_lengths(file + part, motion, skeleton, layout.frame_rate, fix=_BONES_FIX)
        indices = np.arange(motion.shape[1]) if frame_indices is None else frame_indices
        self._extents.append(_measure_body_extent(file + part, layout, motion, indices))
        poses = motion - motion[:, :, skeleton.root, None]
        self._uprights.append(poses[:, :, skeleton.head].mean(axis=(0, 1)))
        if _has_wrong_up_axis(motion, self._uprights[-1]):
            self._rotated[file] = self._uprights[-1]
        if _has_reversed_knees(skeleton, poses):
            self._mirrored[file] = None

    def check_windows(self, file: str, windows: Floats, first_index: int) -> None:
        """Check `windows`, (windows, persons, frames, joints, 3), as the persons of a recording."""
        try:
            self.check_recording(file, np.concatenate(windows))
        except Refusal:
            # One window at a time is slower, but names the faulty one.
            for index, window in enumerate(windows, first_index):
                self.check_recording(file, window, part=f" (window {index})")
            raise

    def report_orientation(self, note: Note) -> None:
        """Refuse a wrong up axis, and pass a doubtful one or mirrored persons to `note`."""
        up, skeleton = self._format.up, self._skeleton
        if skeleton.head not in (NO_JOINT, skeleton.root):
            advice = "Correct it or, if these people are not upright, leave skeleton.head out."
            _check_up_axis(up, np.mean(self._uprights, axis=0), f". {advice}")
            for upright in self._rotated.values():
                names = format_list(self._rotated)
                _check_up_axis(up, upright, f" in {names}. Save every recording the same way up.")
        elif (extent := np.median(self._extents, axis=0)).max() > 2 * extent[2]:
            axis = "xyz"[UP_AXIS_ROTATIONS[up][0][int(extent.argmax())]]
            note(f"recordings.up is {up!r}, but the people are longest along {axis}. Check it.")
        if self._mirrored:
            note(
                f"The people in {format_list(self._mirrored)} are mirror images, as with "
                "left-handed axes: their knees bend backwards. No metric depends on that, but a "
                "model trained on other data may. Negate one horizontal axis, or swap left and "
                "right."
            )


def _measure_body_extent(
    file: str, recording_format: RecordingFormat, motion: Floats, frame_indices: Indices
) -> Floats:
    """Validate the size of the persons, and return their median width, depth and height."""

    def reject_frames(is_invalid: Flags, problem: str) -> None:
        if is_invalid.any():
            person, frame = np.argwhere(is_invalid)[0]
            raise Refusal.from_mismatch(
                f"{file} has {problem}, first at person {person}, frame {frame_indices[frame]} "
                "(counted from 0)",
                expected="a position for every joint in every frame",
                fix="Fill the gap, cut the recording there, or list it under split.ignore",
            )

    reject_frames(
        ~(np.abs(motion).max(axis=(2, 3)) < _MAX_COORDINATE_M), "NaN, infinity or a huge value"
    )
    extents = np.ptp(np.ascontiguousarray(motion.transpose(2, 0, 1, 3)), axis=0)
    sizes = np.linalg.norm(extents, axis=-1)
    reject_frames(sizes == 0, "a person with all joints at one position")
    if not _TYPICAL_SIZE_RANGE_M[0] < (size := float(np.median(sizes))) < _TYPICAL_SIZE_RANGE_M[1]:
        stored = size / recording_format.metres_per_unit
        unit = min(
            METRES_PER_UNIT, key=lambda name: abs(np.log(stored * METRES_PER_UNIT[name] / 1.8))
        )
        fits = _TYPICAL_SIZE_RANGE_M[0] < stored * METRES_PER_UNIT[unit] < _TYPICAL_SIZE_RANGE_M[1]
        raise ConfigError(
            f"recordings.units makes the people in {file} {size:.3g} m tall. "
            + (f'They seem to be in "{unit}".' if fits else "Give the metres in one unit.")
        )
    reject_frames(
        (sizes < _VALID_SIZE_RANGE_M[0]) | (sizes > _VALID_SIZE_RANGE_M[1]),
        "a person of an impossible size",
    )
    extent: Floats = np.median(extents, axis=(0, 1))
    return extent


def _has_reversed_knees(skeleton: Skeleton, poses: Floats) -> bool:
    """Return whether knees bend backwards. False unless joint names identify knees and sides."""
    legs = [
        (skeleton.parents[knee], knee, foot)
        for foot, knee in skeleton.bones
        if "knee" in skeleton.joints[knee].name.lower()
    ]
    if not (legs and skeleton.has_sides):
        return False
    sides = np.array([joint.side for joint in skeleton.joints])
    left, right = (poses[:, :, sides == side].mean(axis=2, keepdims=True) for side in (1, -1))
    hips, knees, feet = (poses[:, :, list(joints)] for joints in zip(*legs, strict=True))
    thighs, shins, leftwards = (
        line / np.linalg.norm(line, axis=-1, keepdims=True).clip(1e-9)
        for line in (knees - hips, feet - knees, left - right)
    )
    return bool(np.vecdot(np.cross(thighs, shins), leftwards).mean() < _MIN_KNEE_SINE)


def _has_wrong_up_axis(motion: Floats, upright: Floats) -> bool:
    """Return whether another axis than z is up. Lying persons pass, as they stay on the floor."""
    axis = int(np.abs(upright).argmax())
    soles = (motion[..., axis] * np.sign(upright[axis])).min(axis=2)
    return bool(motion[..., 2].min(axis=2).std() > 3 * soles.std() + _FLOOR_TOLERANCE_M)


def _check_up_axis(up: str, upright: Floats, advice: str) -> None:
    """Check `up` against `upright`, the mean offset of the head from the root after rotation."""
    axis, (order, signs) = int(np.abs(upright).argmax()), UP_AXIS_ROTATIONS[up]
    detected = ("-" if upright[axis] * signs[axis] < 0 else "") + "xyz"[order[axis]]
    if detected != up:
        raise ConfigError(
            f"recordings.up is {up!r}, but the head lies towards {detected!r} from the root{advice}"
        )
