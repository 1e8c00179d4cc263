"""Reads a custom dataset's recordings as metres with z up, at the benchmark's frame rate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.custom.config import Config, ConfigError, suggest_name
from motionboard.evaluator.custom.gaps import count_samples, fill_gaps, resample_motion
from motionboard.evaluator.custom.sources import AXES, RecordingSource, group_joints
from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.mocap.capture import METRES_PER_UNIT
from motionboard.evaluator.protocol import Floats, Protocol

# Each is a rotation, so left stays left.
UP_AXIS_ROTATIONS = {
    "z": ((0, 1, 2), (1, 1, 1)),
    "y": ((0, 2, 1), (1, -1, 1)),
    "x": ((1, 2, 0), (1, 1, 1)),
    "-z": ((0, 1, 2), (1, -1, -1)),
    "-y": ((0, 2, 1), (1, 1, -1)),
    "-x": ((1, 2, 0), (1, -1, -1)),
}

MAX_PERSONS = 64
_DEFAULT_MAX_GAP_MS = 100
_MAX_UPSAMPLING = 10
_EXPECTED_UNITS = ", or the metres in one unit"


@dataclass(frozen=True)
class RecordingFormat:
    """The units, axes and frame rate of the recording files."""

    metres_per_unit: float
    up: str
    first_axis: str | None
    frame_rate: float
    frame_step: float
    """The number of stored frames for each frame of the benchmark."""
    stated_keys: frozenset[str]
    """Which of `units` and `frame_rate` the TOML file sets. They override the files' own."""
    array: str | None
    axes: list[str] | None
    max_gap_ms: float
    keep_joints: list[int] | None
    has_rigid_bones: bool
    is_ready_cut: bool
    """Whether each file holds windows on its first axis, and not one recording."""

    @property
    def frame_stride(self) -> int:
        """The `frame_step` of ready-cut windows, which is an integer."""
        return round(self.frame_step)

    def convert_motion(self, motion: NDArray[Any]) -> Floats:
        """Return the kept joints of `motion`, (..., joints, 3), as float64 metres with z up."""
        order, signs = UP_AXIS_ROTATIONS[self.up]
        selected = motion[..., self.keep_joints or slice(None), :][..., order]
        with np.errstate(over="ignore", invalid="ignore"):
            metres: Floats = np.multiply(
                selected, np.multiply(signs, self.metres_per_unit), order="C"
            )
        return metres


@dataclass(frozen=True, eq=False)
class Recording:
    source: RecordingSource
    format: RecordingFormat
    frames_first: bool
    persons: int
    frames: int
    """The number of frames at the benchmark's frame rate."""

    @property
    def name(self) -> str:
        return self.source.name

    def load_stored_frames(self) -> Floats:
        """Return float64 metres with shape (persons, stored frames, joints, 3), and NaN in gaps."""
        stored = self.source.load()
        if self.frames_first:
            motion = stored.reshape(len(stored), self.persons, -1, 3).swapaxes(0, 1)
        else:
            motion = stored.reshape(*stored.shape[:2], -1, 3)
        return self.format.convert_motion(motion)

    def fill_gaps(self, motion: Floats) -> int:
        """Fill the short gaps in a result of `load_stored_frames`, and return their number."""
        return fill_gaps(motion, int(self.format.max_gap_ms * self.format.frame_rate / 1000 + 0.01))

    def load_positions(self) -> Floats:
        """Return the motion at the benchmark's frame rate, with NaN only in long gaps."""
        self.fill_gaps(motion := self.load_stored_frames())
        return resample_motion(motion, self.format.frame_step)


def read_format(config: Config, protocol: Protocol, format_name: str | None) -> RecordingFormat:
    """Read the `recordings` keys, for files of `format_name`, a key of `SUFFIXES`."""
    if type(config.get_raw_value("recordings.units")) in (int, float):
        unit = config.get_number("recordings.units", 1e-9, 1000)
    elif "recordings.units" in config or format_name not in ("c3d", "trc", "csv"):
        unit = METRES_PER_UNIT[
            config.get_choice("recordings.units", METRES_PER_UNIT, _EXPECTED_UNITS)
        ]
    else:
        unit = np.nan
    min_rate = protocol.rate / _MAX_UPSAMPLING
    rate = config.get_number("recordings.frame_rate", min_rate, 10_000, default=protocol.rate)
    step = _compute_frame_step(rate, protocol)
    is_ready_cut = config.get_value("recordings.ready_cut", bool, "true or false", default=False)
    if is_ready_cut and not step.is_integer():
        raise config.build_error(
            "recordings.frame_rate",
            f"a multiple of frame_rate, {protocol.rate:g}, since recordings.ready_cut is true",
        )
    if is_ready_cut and (format_name != "numpy" or "recordings.axes" in config):
        raise ConfigError("recordings.ready_cut needs .npy or .npz files, and no recordings.axes.")
    array = None
    if "recordings.array" in config:
        array = config.get_value("recordings.array", str, "the key of an array in each file")
    key, joints_key = "recordings.first_axis", "recordings.keep_joints"
    count = len(protocol.skeleton.joints)
    expected = f"a different position, counted from 0, for each of the {count} skeleton.joints"
    positions = config.get_list(joints_key, (int,), expected) if joints_key in config else None
    if positions and not (len(positions) == len(set(positions)) == count and min(positions) >= 0):
        raise config.build_error(joints_key, expected)
    return RecordingFormat(
        metres_per_unit=unit,
        up=config.get_choice("recordings.up", UP_AXIS_ROTATIONS),
        first_axis=config.get_choice(key, ("persons", "frames")) if key in config else None,
        frame_rate=rate,
        frame_step=step,
        stated_keys=frozenset(k for k in ("units", "frame_rate") if f"recordings.{k}" in config),
        array=array,
        axes=_read_axes(config),
        max_gap_ms=config.get_number("recordings.max_gap_ms", 0, 1000, _DEFAULT_MAX_GAP_MS),
        keep_joints=positions,
        has_rigid_bones=config.get_value(
            "recordings.rigid_bones", bool, "true or false", default=True
        ),
        is_ready_cut=is_ready_cut,
    )


def _read_axes(config: Config) -> list[str] | None:
    if "recordings.axes" not in config:
        return None
    expected = 'the order of "frames", "joints", "xyz" and, if there is such an axis, "persons"'
    axes = config.get_list("recordings.axes", (str,), expected)
    if sorted(axes) not in (sorted(AXES), sorted(AXES[1:])):
        raise config.build_error("recordings.axes", expected)
    return axes


def _compute_frame_step(rate: float, protocol: Protocol) -> float:
    step = rate / protocol.rate
    return float(round(step)) if abs(step - round(step)) <= 1e-4 else step


def _apply_file_format(
    source: RecordingSource, layout: RecordingFormat, protocol: Protocol
) -> RecordingFormat:
    """Return `layout` with the frame rate and units of `source`, unless the TOML file sets them."""
    if (rate := source.frame_rate) and "frame_rate" not in layout.stated_keys:
        if rate * _MAX_UPSAMPLING < protocol.rate:
            raise ConfigError(
                f"frame_rate is {protocol.rate:g}, but {source.file.name} has {rate:g} frames a "
                "second. If that is wrong, set recordings.frame_rate."
            )
        layout = replace(layout, frame_rate=rate, frame_step=_compute_frame_step(rate, protocol))
    if "units" in layout.stated_keys:
        return layout
    if not source.units:
        raise ConfigError(
            f"recordings.units is missing, and {source.file.name} does not state its units. "
            f"Expected {format_list(METRES_PER_UNIT)}{_EXPECTED_UNITS}."
        )
    return replace(layout, metres_per_unit=METRES_PER_UNIT[source.units])


def _select_joints(source: RecordingSource, names: Sequence[str]) -> RecordingSource:
    """Return `source` as (frames, persons, joints, 3), with the joints `names` of each person."""
    stored = source.joints or ()
    groups = [*group_joints(stored), {name: index for index, name in enumerate(stored)}]
    persons = {tuple(g[name] for name in names): None for g in groups if g.keys() >= set(names)}
    if not persons:
        closest = max(groups, key=lambda group: len(group.keys() & names))
        missing = [name for name in names if name not in closest]
        raise ConfigError(
            f"skeleton.joints has {format_list(missing)}, which {source.file.name} does not have. "
            f"{suggest_name(missing[0], closest)} To choose joints by index, set "
            "recordings.keep_joints."
        )
    shape = source.shape[0], len(persons), len(names), 3
    return replace(source, shape=shape, load=lambda: source.load()[:, np.array(list(persons))])


def build_recording(
    source: RecordingSource, layout: RecordingFormat, protocol: Protocol, length: int
) -> Recording | None:
    """Return the recording of `source`, or None if it has fewer than `length` frames."""
    layout = _apply_file_format(source, layout, protocol)
    if source.joints and not layout.keep_joints:
        source = _select_joints(source, [joint.name for joint in protocol.skeleton.joints])
    if source.joints or layout.axes:
        layout = replace(layout, first_axis="frames")
    leading = get_leading_axes(source, layout, len(protocol.skeleton.joints))
    shapes = {"frames": (leading[1] if leading[1:] else 1, leading[0])}
    if leading[1:]:
        shapes["persons"] = leading[0], leading[1]
        if layout.first_axis:
            shapes = {layout.first_axis: shapes[layout.first_axis]}
    candidates = [
        Recording(
            source, layout, axis == "frames", persons, count_samples(frames, layout.frame_step)
        )
        for axis, (persons, frames) in shapes.items()
        if 0 < persons <= MAX_PERSONS
    ]
    long_enough = [recording for recording in candidates if recording.frames >= length]
    if not candidates or long_enough[1:]:
        actual = repr(layout.first_axis) if layout.first_axis else "missing"
        raise ConfigError(
            f"recordings.first_axis is {actual}, "
            f'and {source.file.name} has shape {source.shape}. Expected "persons" or "frames", '
            f"whichever comes first, and 1 to {MAX_PERSONS} persons. If it holds windows, set "
            "recordings.ready_cut = true."
        )
    return long_enough[0] if long_enough else None


def get_leading_axes(
    source: RecordingSource, layout: RecordingFormat, joints: int
) -> tuple[int, ...]:
    """Return the lengths of the persons and frames axes of a recording or a ready-cut window."""
    shape, windows = source.shape, "windows, " * layout.is_ready_cut
    leading, pose = (shape[:-2], shape[-2:]) if shape[-1:] == (3,) else (shape[:-1], shape[-1:])
    leading = leading[layout.is_ready_cut :]
    is_numeric = source.dtype.kind in "fiu" and source.dtype.itemsize <= 8
    if not is_numeric or len(leading) not in (1, 2) or np.prod(pose) % 3:
        raise Refusal.from_mismatch(
            f"{source.file.name} holds {source.dtype} of shape {shape}",
            expected=f"positions of shape ({windows}persons, frames, {joints}, 3) or "
            f"({windows}frames, {joints}, 3)",
            fix="Save it in that shape, or list it under split.ignore. recordings.ready_cut = true "
            "states that files hold windows, and recordings.axes states another order of axes",
        )
    stored = int(np.prod(pose)) // 3
    problem = f"{source.file.name}, of shape {shape}, has {stored} joints"
    if layout.keep_joints and max(layout.keep_joints) >= stored:
        raise ConfigError(f"recordings.keep_joints goes beyond the last joint: {problem}.")
    if not layout.keep_joints and stored != joints:
        raise ConfigError(
            f"skeleton.joints has {joints} names, but {problem}. Name them all, or choose some "
            "with recordings.keep_joints."
        )
    return leading
