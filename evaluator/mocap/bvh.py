"""Reads a BVH file, and computes its joint positions by forward kinematics."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import batched

import numpy as np

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.mocap.capture import Capture, compute_frame_rate, open_text
from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.skeleton import NO_JOINT

_CHANNELS = [axis + kind for kind in ("position", "rotation") for axis in "xyz"]
_MAX_JOINTS = 2000
_MAX_JOINTS_PER_CHANNEL = 10
_BLOCK_FRAMES = 1024

_Lines = Iterator[tuple[int, str]]


@dataclass
class _Joint:
    name: str
    parent: int
    person: int
    offset: Sequence[float] = (0, 0, 0)
    channels: list[tuple[int, int]] = field(default_factory=list)
    """Each channel's column in a frame, and its index in `_CHANNELS`."""


def read_bvh(file: NamedFile) -> Capture:
    """Return the joints of `file`. An End Site is `PARENT_end`, and each ROOT is a person."""
    with open_text(file) as stream:
        lines = ((number, line) for number, line in enumerate(stream, 1) if line.strip())
        joints = _read_hierarchy(file, lines)
        frame_count, frame_rate = _read_timing(file, lines)
        width = sum(len(joint.channels) for joint in joints)
        blocks = [
            _compute_positions(joints, _parse_frames(file, block, width))
            for block in batched(lines, _BLOCK_FRAMES, strict=False)
        ]
    # Some exporters state one frame too many.
    if (found := sum(map(len, blocks))) < max(1, frame_count - 1):
        raise Refusal.from_mismatch(
            f"{file.name} ends after {found:,} frames",
            expected=f"{frame_count:,}, as its line Frames: states" if frame_count else "motion",
            fix="Copy or export it again",
        )
    names = [f"{j.person}:{j.name}" if joints[-1].person > 1 else j.name for j in joints]
    parents = tuple(joint.parent for joint in joints)
    return Capture(np.concatenate(blocks), tuple(names), parents, frame_rate)


def _build_line_error(file: NamedFile, number: int, line: str, expected: str) -> Refusal:
    return Refusal(f"{file.name} has {line.strip()[:60]!r} in line {number}. Expected {expected}.")


def _read_hierarchy(file: NamedFile, lines: _Lines) -> list[_Joint]:
    """Read `lines` up to and including MOTION."""
    joints: list[_Joint] = []
    ancestors: list[int] = []
    name_counts, width, person = Counter[tuple[int, str]](), 0, 0
    for number, line in lines:
        keyword, *words = line.replace("{", " ").replace("}", " ").split() or [""]
        try:
            match keyword.upper():
                case "ROOT" | "JOINT" | "END" as kind if (kind == "ROOT") != bool(ancestors):
                    parent = ancestors[-1] if ancestors else NO_JOINT
                    person += kind == "ROOT"
                    name = f"{joints[parent].name}_end" if kind == "END" else " ".join(words)
                    name_counts[person, name] += 1
                    suffix = f"_{count}" if (count := name_counts[person, name]) > 1 else ""
                    joints.append(_Joint(name + suffix, parent, person))
                case "OFFSET":
                    x, y, z = map(float, words)
                    joints[ancestors[-1]].offset = x, y, z
                case "CHANNELS" if int(words[0]) == len(words) - 1:
                    indices = [_CHANNELS.index(word.lower()) for word in words[1:]]
                    joints[ancestors[-1]].channels += enumerate(indices, width)
                    width += len(indices)
                case "MOTION" if not ancestors and width:
                    if len(joints) > min(_MAX_JOINTS, _MAX_JOINTS_PER_CHANNEL * width):
                        raise Refusal(
                            f"{file.name} has {len(joints):,} joints and {width:,} channels. "
                            f"Expected at most {_MAX_JOINTS:,} joints, and "
                            f"{_MAX_JOINTS_PER_CHANNEL} for each channel."
                        )
                    return joints
                case "HIERARCHY" | "":
                    pass
                case _:
                    raise ValueError(keyword)
            if "{" in line:
                ancestors.append(range(len(joints))[-1])
            for _ in range(line.count("}")):
                ancestors.pop()
        except ValueError, IndexError:
            expected = "a BVH hierarchy of ROOT, JOINT, End Site, OFFSET and CHANNELS in braces"
            raise _build_line_error(file, number, line, expected) from None
    raise Refusal(f"{file.name} has no line MOTION. Expected a whole BVH file.")


def _read_timing(file: NamedFile, lines: _Lines) -> tuple[int, float]:
    """Return the stated frame count and the frame rate."""
    number, line = next(lines, (0, ""))
    try:
        frame_count = int(line.partition(":")[2])
        number, line = next(lines, (number + 1, ""))
        interval = Decimal(line.partition(":")[2])
        if not 1e-5 <= interval <= 10:
            raise ValueError(interval)
    except ValueError, ArithmeticError:
        expected = "Frames: COUNT and then Frame Time: SECONDS, above 0, after MOTION"
        raise _build_line_error(file, number, line, expected) from None
    last_digit = 10.0 ** int(interval.as_tuple().exponent)
    return frame_count, compute_frame_rate(float(interval), max(last_digit, 1e-8))


def _parse_frames(file: NamedFile, lines: Sequence[tuple[int, str]], width: int) -> Floats:
    frames = []
    for number, line in lines:
        try:
            frames.append(np.array(line.split(), float).reshape(width))
        except ValueError:
            expected = f"{width} numbers, one for each channel, but found {len(line.split())} items"
            raise _build_line_error(file, number, line, expected) from None
    return np.stack(frames)


@np.errstate(all="ignore")
def _compute_positions(joints: Sequence[_Joint], frames: Floats) -> Floats:
    """Return (frames, joints, 3) from `frames`, (frames, channels) with angles in degrees."""
    positions = np.empty((len(frames), len(joints), 3))
    rotations = {NO_JOINT: np.tile(np.eye(3), (len(frames), 1, 1))}
    for index, joint in enumerate(joints):
        translation = np.tile(np.array(joint.offset, float), (len(frames), 1))
        rotation = rotations[index] = rotations[joint.parent].copy()
        for column, channel in joint.channels:
            if channel < 3:
                # A position channel replaces the offset, which is only the rest pose's.
                translation[:, channel] = frames[:, column]
                continue
            angle = np.radians(frames[:, column, None])
            cosine, sine = np.cos(angle), np.sin(angle)
            first, second = rotation[:, :, (channel + 1) % 3], rotation[:, :, (channel + 2) % 3]
            first[:], second[:] = cosine * first + sine * second, cosine * second - sine * first
        origin = 0 if joint.parent == NO_JOINT else positions[:, joint.parent]
        positions[:, index] = origin + np.vecdot(rotations[joint.parent], translation[:, None])
    return positions
