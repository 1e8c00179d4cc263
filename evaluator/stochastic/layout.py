"""Finds the predictions among a submission's arrays, and validates their headers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.errors import SEEDS_ADVICE, WINDOW_COUNT_ADVICE, Refusal, format_list
from motionboard.evaluator.formats.array_names import (
    Role,
    build_true_futures_error,
    get_array_role,
    reject_model_weights,
)
from motionboard.evaluator.formats.axis_orders import (
    build_ambiguous_axes_error,
    list_axis_orders,
    prefer_trailing_pose_axes,
    squeeze_shape,
)
from motionboard.evaluator.formats.npy import StoredArray, check_floats
from motionboard.evaluator.formats.window_files import join_window_arrays
from motionboard.evaluator.geometry import find_nearest
from motionboard.evaluator.protocol import Floats, Protocol
from motionboard.evaluator.scenes import Scene

_PROBE_WINDOWS = 8


@dataclass(frozen=True)
class MotionArray:
    """A stored array, and the layout of its windows."""

    array: StoredArray
    samples: int
    frames: int
    joints: int
    root: int
    has_root: bool
    is_root_relative: bool = True
    """Whether the other joints are already relative to the root, regardless of its position."""

    def extract_poses(self, windows: NDArray[Any]) -> Floats:
        """Return `windows` as float32 (windows, samples, frames, joints, 3), without the root."""
        with np.errstate(over="ignore", invalid="ignore"):
            poses = np.ascontiguousarray(windows, np.float32)
            poses = poses.reshape(len(windows), self.samples, self.frames, self.joints, 3)
            if not self.has_root:
                return poses
            # Slicing avoids a copy when the root is the first joint.
            others = np.delete(poses, self.root, axis=3) if self.root else poses[..., 1:, :]
            return others if self.is_root_relative else others - poses[..., self.root, None, :]

    def detect_root_convention(self, scene: Scene) -> Self:
        """Return the interpretation under which the first poses are nearer to the inputs.

        Published data loaders store the root in world coordinates and the other joints relative to
        it. Other files store every joint in world coordinates.
        """
        if not self.has_root:
            return self
        windows = next(self.array.iter_blocks(_PROBE_WINDOWS))
        inputs = np.concatenate([scene.observed[:, 0], scene.observed[:, -1]]).astype(np.float64)

        def compute_distance(candidate: Self) -> float:
            first = np.nan_to_num(candidate.extract_poses(windows)[:, 0, 0]).astype(np.float64)
            return float(np.median(find_nearest(first, inputs).distance))

        return min(self, replace(self, is_root_relative=False), key=compute_distance)


@dataclass(frozen=True)
class Layout:
    predicted: MotionArray
    observed: MotionArray | None
    ids: StoredArray | None
    ignored: list[str]


def read_layout(scene: Scene, arrays: Sequence[StoredArray]) -> Layout:
    reject_model_weights(arrays)
    by_role: dict[Role, StoredArray] = {}
    ignored = []
    for array in join_window_arrays([scene], arrays):
        if (role := get_array_role(array.name)) == "future":
            raise build_true_futures_error(array.name)
        if role != "ids" and len(array.shape) < 3 and len(arrays) > 1:
            ignored.append(array.name)
        elif (earlier := by_role.setdefault(role, array)) is not array:
            raise Refusal.from_mismatch(
                f"Both {earlier.name} and {array.name} could be the {role} array",
                expected="one array with every window",
                fix=f"Leave one of them out, or join the parts with numpy.concatenate. "
                f"{SEEDS_ADVICE}",
            )
    if "predicted" not in by_role:
        only = f", only {format_list(array.name for array in arrays)}" if arrays else ""
        raise Refusal.from_mismatch(
            f"There are no predictions here{only}",
            expected=f"an array of shape {scene.prediction_shape}",
            fix="Save it with numpy.save",
        )
    observed = by_role.get("observed")
    predicted_array = _read_predicted(scene, by_role["predicted"])
    observed_array = _read_observed(scene, observed) if observed else None
    return Layout(predicted_array, observed_array, by_role.get("ids"), ignored)


def _read_predicted(scene: Scene, array: StoredArray) -> MotionArray:
    protocol = scene.protocol
    frame_counts = protocol.future, protocol.observed + protocol.future, protocol.future + 1
    sample_axes = [(protocol.samples,), (1,), ()]
    if motion := _match_motion_shape(scene, array, sample_axes, frame_counts):
        return motion
    raise Refusal.from_mismatch(
        f"{array.name} has shape {array.shape}",
        expected=f"{scene.prediction_shape}: windows, samples, frames, joints, xyz",
        fix=_suggest_shape_fix(scene, array.shape, frame_counts),
    )


def _read_observed(scene: Scene, array: StoredArray) -> MotionArray:
    if motion := _match_motion_shape(scene, array, [()], [scene.protocol.observed]):
        return motion
    raise Refusal.from_mismatch(
        f"{array.name} has shape {array.shape}",
        expected=f"{scene.observed.shape}, like the inputs",
        fix="Save the inputs that the predictions were made from, or leave them out",
    )


def _match_motion_shape(
    scene: Scene,
    array: StoredArray,
    sample_axes: Sequence[tuple[int, ...]],
    frame_counts: Sequence[int],
) -> MotionArray | None:
    check_floats(array)
    poses = _list_pose_shapes(scene.protocol)
    layouts = list(product(sample_axes, frame_counts, poses))
    shapes = [(len(scene), *samples, frames, *pose) for samples, frames, pose in layouts]
    # The documented order has priority, for when two axes have equal lengths.
    if array.shape[:1] != (len(scene),) or squeeze_shape(array.shape) not in map(
        squeeze_shape, shapes
    ):
        if not (orders := list_axis_orders(array.shape, shapes)):
            return None
        orders = prefer_trailing_pose_axes(array.shape, orders)
        if orders[1:]:
            axes = "windows, samples" if any(sample_axes) else "windows"
            expected = f"{shapes[0]}: {axes}, frames, joints, xyz"
            raise build_ambiguous_axes_error(array, orders, expected)
        # A single window's axis has length one, and is therefore last in the order.
        order = orders[0] if len(scene) > 1 else (orders[0][-1], *orders[0][:-1])
        array = array.transpose(order)
    for (samples, frames, pose), shape in zip(layouts, shapes, strict=True):
        if array.shape[0] == len(scene) and squeeze_shape(array.shape) == squeeze_shape(shape):
            has_root = poses[pose] > scene.protocol.joints
            root = scene.protocol.skeleton.root
            return MotionArray(array, max(samples, default=1), frames, poses[pose], root, has_root)
    return None


def _list_pose_shapes(protocol: Protocol) -> dict[tuple[int, ...], int]:
    """Map each accepted shape of a pose to its number of joints."""
    counts = protocol.joints, protocol.joints + 1
    return {shape: joints for joints in counts for shape in ((joints, 3), (3 * joints,))}


def _suggest_shape_fix(scene: Scene, shape: tuple[int, ...], frame_counts: Sequence[int]) -> str:
    protocol, poses = scene.protocol, _list_pose_shapes(scene.protocol)
    pose_axes = next((len(pose) for pose in poses if shape[-len(pose) :] == pose), 0)
    if not pose_axes or len(shape) - pose_axes not in (2, 3):
        location = "in its place" if protocol.skeleton.root else "first"
        root = f"{protocol.skeleton.root_title} {location}"
        return f"Keep the {protocol.joints} joints of the inputs, with or without the {root}"
    windows, *sample_axis, frames = shape[:-pose_axes]
    if windows == len(scene) * protocol.samples:
        return "Windows and samples share an axis, and either may run fastest: give each its own"
    if shape == scene.observed.shape:
        return "This is the shape of the inputs: upload your model's output"
    if frames not in frame_counts:
        return f"It has {frames} frames: predict exactly {protocol.future}"
    if sample_axis not in ([], [1], [protocol.samples]):
        return (
            f"It has {sample_axis[0]} samples a window. The best of more samples is better by "
            f"chance alone, so give exactly {protocol.samples}, or one for a deterministic method"
        )
    return f"{WINDOW_COUNT_ADVICE}. Include the windows with no neighbour"
