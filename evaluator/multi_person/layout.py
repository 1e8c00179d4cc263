"""Groups a submission's arrays by scene, and validates their headers."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import (
    SEEDS_ADVICE,
    WINDOW_COUNT_ADVICE,
    Refusal,
    format_alternatives,
    format_list,
)
from motionboard.evaluator.formats.array_names import (
    Role,
    build_true_futures_error,
    find_scene_by_name,
    get_array_role,
    reject_model_weights,
)
from motionboard.evaluator.formats.axis_orders import (
    Shape,
    build_ambiguous_axes_error,
    list_axis_orders,
    prefer_trailing_pose_axes,
    squeeze_shape,
)
from motionboard.evaluator.formats.npy import StoredArray, check_floats
from motionboard.evaluator.formats.window_files import join_window_arrays
from motionboard.evaluator.geometry import subsample_evenly
from motionboard.evaluator.multi_person.group_arrays import join_group_arrays
from motionboard.evaluator.protocol import Floats, Protocol
from motionboard.evaluator.scenes import Scene

# An axis order is chosen by the data only if every other starts this many times farther away.
_MIN_DISTANCE_RATIO = 4
_MAX_COMPARED_WINDOWS = 16


@dataclass(frozen=True)
class MotionArray:
    """The part of a stored array that belongs to one scene."""

    name: str
    scene: Scene
    frames: int
    load_stored: Callable[[], NDArray[Any]]

    def load(self) -> Floats:
        """Return finite float32 motion of shape (windows, persons, frames, joints, 3)."""
        with np.errstate(over="ignore"):
            motion = np.ascontiguousarray(self.load_stored(), dtype=np.float32)
        motion = motion.reshape(len(self.scene), self.scene.persons, self.frames, -1, 3)
        # NaN and infinity show in the extremes, which need no array of flags.
        if not np.isfinite([motion.min(), motion.max()]).all():
            raise _build_non_finite_error(self, motion)
        return motion


@dataclass(frozen=True)
class SceneArrays:
    predicted: MotionArray
    observed: MotionArray | None
    ids: StoredArray | None


@dataclass(frozen=True)
class Layout:
    scenes: list[SceneArrays]
    ignored: list[str]


def group_arrays_by_scene(benchmark: Benchmark, arrays: Sequence[StoredArray]) -> Layout:
    reject_model_weights(arrays)
    scenes = list(benchmark.scenes.values())
    motions: dict[tuple[str, Role], MotionArray] = {}
    ids: dict[str, StoredArray] = {}
    ignored = []
    for array in join_group_arrays(benchmark, join_window_arrays(scenes, arrays)):
        role = get_array_role(array.name)
        if role == "ids":
            if scene := _find_array_scene(array, scenes):
                ids[scene.name] = array
        elif role == "future":
            raise build_true_futures_error(array.name)
        elif len(array.shape) < 3 and len(arrays) > 1 and not _is_scene_prediction(array, scenes):
            ignored.append(array.name)
        else:
            for motion in _split_into_scenes(array, role, scenes):
                earlier = motions.setdefault((motion.scene.name, role), motion)
                if earlier is not motion:
                    raise Refusal.from_mismatch(
                        f"Both {earlier.name} and {motion.name} are for {motion.scene.name}",
                        expected="one array for each scene",
                        fix=f"Leave one of them out. {SEEDS_ADVICE}",
                    )
    scene_arrays = [
        SceneArrays(motions[name, "predicted"], motions.get((name, "observed")), ids.get(name))
        for name in benchmark.scenes
        if (name, "predicted") in motions
    ]
    if not scene_arrays:
        only = f", only {format_list(array.name for array in arrays)}" if arrays else ""
        raise Refusal.from_mismatch(
            f"There are no predictions here{only}",
            expected=f"an array for at least one of {format_list(benchmark.scenes)}",
            fix="Save them with "
            f"numpy.savez(path, {format_list(f'{s.name}=...' for s in scenes[:2])})",
        )
    return Layout(scene_arrays, ignored)


def _find_array_scene(array: StoredArray, scenes: list[Scene]) -> Scene | None:
    return find_scene_by_name(array.name, scenes) if scenes[1:] else scenes[0]


def _is_scene_prediction(array: StoredArray, scenes: list[Scene]) -> bool:
    """Return whether a flat `array` is a scene's prediction in the wrong shape, not metadata."""
    base_name = array.name.rsplit("/", 1)[-1]
    scene = find_scene_by_name(base_name, scenes)
    if scene is None:
        return False
    is_exact_name = base_name.lower().removesuffix(".npy") in (scene.name, scene.code.lower())
    return is_exact_name or math.prod(array.shape) >= len(scene) * 3 * scene.protocol.joints


def _split_into_scenes(array: StoredArray, role: Role, scenes: list[Scene]) -> list[MotionArray]:
    check_floats(array)
    protocol, example = scenes[0].protocol, scenes[0].name
    lengths = format_alternatives(
        [protocol.observed] if role == "observed" else protocol.frame_counts
    )
    counts = [len(scene) * scene.persons for scene in scenes]
    all_scenes = [(sum(counts),)]
    if not _match_frame_count(protocol, array.shape, all_scenes, role):
        orders = list_axis_orders(array.shape, _list_shapes(protocol, all_scenes, role))
        if scenes[1:] and len(orders) == 1 and not find_scene_by_name(array.name, scenes):
            array = array.transpose(orders[0])
    if scenes[1:] and (frames := _match_frame_count(protocol, array.shape, all_scenes, role)):
        load = cache(array.load)
        ends = np.cumsum(counts).tolist()
        return [
            MotionArray(array.name, scene, frames, partial(_load_rows, load, end - count, end))
            for scene, count, end in zip(scenes, counts, ends, strict=True)
        ]
    scene = _find_array_scene(array, scenes) or _find_positional_scene(array, scenes)
    if scene is None:
        raise Refusal.from_mismatch(
            f"{array.name} has shape {array.shape} and is named for no scene",
            expected=f"a name that contains one of {format_list(map(_format_scene_names, scenes))}"
            ", or all scenes in that order with persons flattened, "
            f"({sum(counts)}, {lengths}, {protocol.joints}, 3)",
            fix=f"Name each array for its scene, as in {example}.npy or "
            f"numpy.savez(path, {example}=...)",
        )
    if motion := _read_motion(array, role, scene):
        return [motion]
    raise Refusal.from_mismatch(
        f"{array.name} has shape {array.shape}",
        expected=_describe_shape(scene, role),
        fix=_suggest_shape_fix(array.shape, scene, scenes),
    )


def _read_motion(array: StoredArray, role: Role, scene: Scene) -> MotionArray | None:
    """Return `array` as the motion of `scene`, or None if no order of its axes fits."""
    protocol, leading = scene.protocol, _list_leading_axes(scene)
    shapes = _list_shapes(protocol, leading, role)
    if frames := shapes.get(squeeze_shape(array.shape)):
        # The stored order comes first. Any others exchange axes of equal length.
        orders = list_axis_orders(array.shape, [array.shape])
        load = partial(_load_in_best_order, array, role, scene, frames, orders, orders[:1])
        return MotionArray(array.name, scene, frames, load)
    orders = list_axis_orders(array.shape, shapes)
    frame_counts = [
        _match_frame_count(protocol, array.transpose(order).shape, leading, role)
        for order in orders
    ]
    if not orders or not (frames := frame_counts[0]):
        return None
    if set(frame_counts) != {frames}:
        raise build_ambiguous_axes_error(array, orders, _describe_shape(scene, role))
    usual = prefer_trailing_pose_axes(array.shape, orders)
    load = partial(_load_in_best_order, array, role, scene, frames, orders, usual)
    return MotionArray(array.name, scene, frames, load)


def _load_in_best_order(
    array: StoredArray,
    role: Role,
    scene: Scene,
    frames: int,
    orders: list[Shape],
    usual: list[Shape],
) -> NDArray[Any]:
    """Return `array` transposed by the only one of `orders` in which it continues the inputs.

    Axes of equal length, such as three persons and xyz, give several orders. If the data favours
    none, `usual` must have exactly one, which is used.
    """
    stored = array.load()
    if len(orders) == 1:
        return stored.transpose(orders[0])
    rows = subsample_evenly(np.arange(len(scene)), _MAX_COMPARED_WINDOWS)
    end_poses = scene.observed_by_person[rows][:, :, [0, -1]].astype(np.float64)

    def compute_start_distance(order: Shape) -> float:
        motion = stored.transpose(order).reshape(len(scene), scene.persons, frames, -1, 3)
        with np.errstate(over="ignore", invalid="ignore"):
            # The array starts with either the first observed frame or the future.
            offsets = np.abs(motion[rows, :, :1] - end_poses)
            return float(np.nan_to_num(offsets.mean(axis=(0, 1, 3, 4)), nan=np.inf).min())

    (best_distance, best_order), (next_distance, _), *_ = sorted(
        (compute_start_distance(order), order) for order in orders
    )
    if _MIN_DISTANCE_RATIO * best_distance < next_distance:
        return stored.transpose(best_order)
    if len(usual) == 1:
        return stored.transpose(usual[0])
    raise build_ambiguous_axes_error(array, usual, _describe_shape(scene, role))


def _describe_shape(scene: Scene, role: Role) -> str:
    protocol = scene.protocol
    lengths = format_alternatives(
        [protocol.observed] if role == "observed" else protocol.frame_counts
    )
    has_axis = protocol.family.has_persons_axis
    return (
        f"({len(scene)}, {f'{scene.persons}, ' * has_axis}{lengths}, {protocol.joints}, 3) for "
        f"{scene.name}: windows, {'persons, ' * has_axis}frames, joints, xyz"
    )


def _find_positional_scene(array: StoredArray, scenes: list[Scene]) -> Scene | None:
    """Return the scene of `arr_N`: the only one whose shape it has, or else the Nth."""
    if not (match := re.search(r"(?:^|/)arr_(\d{1,4})(?:\.npy)?$", array.name)):
        return None
    candidates = [
        scene
        for scene in scenes
        if _match_frame_count(scene.protocol, array.shape, _list_leading_axes(scene), "predicted")
    ] or [scene for scene in scenes if _read_motion(array, "predicted", scene)]
    if len(candidates) < 2:
        return next(iter(candidates), None)
    if (index := int(match[1])) < len(scenes) and scenes[index] in candidates:
        return scenes[index]
    raise Refusal.from_mismatch(
        f"{array.name} has no scene name, and its shape {array.shape} fits several scenes "
        f"({format_list(scene.name for scene in candidates)})",
        expected=f"named arrays, or the order {format_list(scene.name for scene in scenes)}",
        fix=f"Save them with numpy.savez(path, {candidates[0].name}=...)",
    )


def _list_leading_axes(scene: Scene) -> list[Shape]:
    return [(len(scene), scene.persons), (len(scene) * scene.persons,)]


def _list_shapes(protocol: Protocol, leading: Sequence[Shape], role: Role) -> dict[Shape, int]:
    """Map each accepted shape, without its axes of length one, to its number of frames."""
    return {
        squeeze_shape((*leading_axes, frames, *pose)): frames
        for frames in reversed(_list_frame_counts(protocol, role))
        for leading_axes in leading
        for pose in _list_pose_shapes(protocol)
    }


def _format_scene_names(scene: Scene) -> str:
    return scene.name if scene.code == scene.name else f"{scene.name} ({scene.code})"


def _list_frame_counts(protocol: Protocol, role: Role) -> list[int]:
    if role == "observed":
        return [protocol.observed]
    return [
        prefix + frames for prefix in (0, protocol.observed, 1) for frames in protocol.frame_counts
    ]


def _list_pose_shapes(protocol: Protocol) -> list[tuple[int, ...]]:
    return [(protocol.joints, 3), (3 * protocol.joints,)]


def _load_rows(load: Callable[[], NDArray[Any]], start: int, end: int) -> NDArray[Any]:
    return load()[start:end]


def _match_frame_count(
    protocol: Protocol, shape: tuple[int, ...], leading: Sequence[tuple[int, ...]], role: Role
) -> int | None:
    """Return the number of frames in `shape`, or None if it is not an accepted shape."""
    return _list_shapes(protocol, leading, role).get(squeeze_shape(shape))


def _suggest_shape_fix(shape: tuple[int, ...], scene: Scene, scenes: list[Scene]) -> str:
    persons, protocol = scene.persons, scene.protocol
    frame_counts, poses = _list_frame_counts(protocol, "predicted"), _list_pose_shapes(protocol)
    for other in scenes:
        other_axes = (len(other), other.persons)
        if other is not scene and _match_frame_count(protocol, shape, [other_axes], "predicted"):
            return f"This shape fits {other.name}: check that the names are not mixed up"
    for count, advice in protocol.advice_by_joint_count.items():
        if shape[-2:] == (count, 3) or shape[-1:] == (3 * count,):
            return advice
    pose_axes = next((len(pose) for pose in poses if shape[-len(pose) :] == pose), 0)
    if not pose_axes or len(shape) - pose_axes not in (2, 3):
        return "Reshape the model's output to the shape of the inputs"
    *leading_axes, frames = shape[:-pose_axes]
    if frames not in frame_counts:
        return (
            f"It has {frames} frames: keep exactly the first "
            f"{format_alternatives(protocol.frame_counts)} future frames, at {protocol.rate:g} fps"
        )
    if leading_axes[1:] not in ([], [persons]):
        return f"It has {leading_axes[1]} persons a window: predict all {persons}"
    return WINDOW_COUNT_ADVICE


def _build_non_finite_error(source: MotionArray, motion: Floats) -> Refusal:
    is_invalid = ~np.isfinite(motion)
    first = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
    window, person, frame, joint, axis = (int(index) for index in first)
    person_label = f"person {person}, " * source.scene.protocol.family.has_persons_axis
    kind = "NaN" if np.isnan(motion[first]) else "infinity"
    return Refusal.from_mismatch(
        f"{source.name} has {kind} at {source.scene.name} window {window}, {person_label}"
        f"frame {frame}, joint {joint}, {'xyz'[axis]} (counted from 0); values that are not "
        f"finite: {int(is_invalid.sum()):,}, in windows "
        f"{format_list(np.flatnonzero(is_invalid.any((1, 2, 3, 4))))}",
        expected="finite float32 coordinates everywhere",
        fix="Look for a division by zero or an overflow in the model, as half precision can cause",
    )
