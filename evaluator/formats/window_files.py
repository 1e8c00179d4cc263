"""Joins predictions that were saved as one array per window, named by id or numbered."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.formats.array_names import find_scene_by_name, get_array_role
from motionboard.evaluator.formats.npy import CONTAINER_SUFFIX, StoredArray, wrap_array
from motionboard.evaluator.scenes import Scene

# The last number in a name, and the text before and after it.
_NUMBERED_NAME = re.compile(r"(.*?)(?<!\d)(\d{1,9})(\.npz/arr_0\.npy|\D*)", re.DOTALL)


class MissingWindowsError(Refusal):
    """Some windows have no array. The rest of an upload in progress may still supply them."""


def join_window_arrays(scenes: Sequence[Scene], arrays: Sequence[StoredArray]) -> list[StoredArray]:
    """Replace the arrays that are named by window ids with `SCENE` and `SCENE.ids` arrays.

    Arrays that are numbered instead, one for each window of a scene, become `SCENE` alone.
    """
    joined = []
    windows: dict[Scene, dict[int, StoredArray]] = defaultdict(dict)
    for array in arrays:
        if (match := _find_window(scenes, array)) is None:
            joined.append(array)
        elif (duplicate := windows[match[0]].setdefault(match[1], array)) is not array:
            raise Refusal.from_mismatch(
                f"Both {duplicate.name} and {array.name} are for window {match[0].ids[match[1]]}",
                expected="one array for each window",
                fix="Leave one of them out",
            )
    joined = _join_numbered_arrays(scenes, joined)
    for scene, by_index in windows.items():
        joined += [
            _stack_windows(scene, by_index),
            wrap_array(f"{scene.name}.ids", np.array(scene.ids)),
        ]
    return joined


def is_numbered_window(scenes: Sequence[Scene], array: StoredArray) -> bool:
    """Return whether `array` has a number in its name, and could be one window of its scene."""
    return _find_numbered_window(scenes, array) is not None


def _find_numbered_window(
    scenes: Sequence[Scene], array: StoredArray
) -> tuple[Scene, str, int] | None:
    """Return the scene, the name without its number, and the number of a single window."""
    match = _NUMBERED_NAME.fullmatch(array.name)
    if not match or not _is_predicted_motion(array):
        return None
    series_name = f"{match[1]}*{match[3]}"
    scene = find_scene_by_name(series_name, scenes) if scenes[1:] else scenes[0]
    if scene is None or array.shape[0] == len(scene) != scene.prediction_shape[1]:
        return None
    protocol = scene.protocol
    pose_count = protocol.count_predicted_bodies(scene.persons) * (
        protocol.observed + protocol.future
    )
    fits = math.prod(array.shape) <= pose_count * len(protocol.skeleton.joints) * 3
    return (scene, series_name, int(match[2])) if fits else None


def _join_numbered_arrays(scenes: Sequence[Scene], arrays: list[StoredArray]) -> list[StoredArray]:
    """Stack each series of windows, such as `park/0.npy`, `park/1.npy`, by number."""
    series: dict[tuple[Scene, str], list[tuple[int, StoredArray]]] = defaultdict(list)
    for array in arrays if arrays[1:] else ():
        if match := _find_numbered_window(scenes, array):
            series[match[:2]].append((match[2], array))
    joined, window_names = [], set()
    for (scene, name), members in series.items():
        # Beside other arrays, a series of matrices is metadata.
        if len(members) < 2 or (len(members[0][1].shape) == 2 and len(members) < len(arrays)):
            continue
        numbers = sorted(number for number, _ in members)
        first = min(numbers[0], 1)
        if numbers != list(range(first, first + len(scene))):
            raise Refusal.from_mismatch(
                f"{name} is a series of {len(numbers)} arrays, from {numbers[0]} to {numbers[-1]}",
                expected=f"one array, or one for each of the {len(scene)} windows of {scene.name}, "
                "numbered consecutively from 0 or 1",
                fix="Save every window, or join batches with numpy.concatenate",
            )
        joined.append(_stack_windows(scene, {n - first: array for n, array in members}))
        window_names |= {array.name for _, array in members}
    return [*(array for array in arrays if array.name not in window_names), *joined]


def _is_predicted_motion(array: StoredArray) -> bool:
    return len(array.shape) >= 2 and get_array_role(array.name) == "predicted"


def _normalize_id(name: str) -> str:
    """Replace punctuation by `_`, since scripts replace an id's `:` and `/` in file names."""
    return re.sub(r"[\W_]", "_", name)


@cache
def _index_ids(scene: Scene) -> dict[str, int]:
    return {_normalize_id(window_id): index for index, window_id in enumerate(scene.ids)}


def _find_window(scenes: Sequence[Scene], array: StoredArray) -> tuple[Scene, int] | None:
    """Return the window whose id names `array`, or the file that holds `array`."""
    # Indexing the ids of a large scene is slow, and a whole scene's array needs none.
    if any(len(scene) > 1 and array.shape == scene.prediction_shape for scene in scenes):
        return None
    file_name = array.name.rpartition("/")[0]
    if (match := _match_window_id(scenes, array.name)) or not _is_predicted_motion(array):
        return match
    return _match_window_id(scenes, file_name) if CONTAINER_SUFFIX.search(file_name) else None


def _match_window_id(scenes: Sequence[Scene], name: str) -> tuple[Scene, int] | None:
    parts = CONTAINER_SUFFIX.sub("", name).split("/")[-8:]
    for start in range(len(parts)):
        key = _normalize_id("/".join(parts[start:]))
        if matches := [scene for scene in scenes if key in _index_ids(scene)]:
            scene = find_scene_by_name(name, matches) if matches[1:] else matches[0]
            return (scene, _index_ids(scene)[key]) if scene else None
    return None


def _stack_windows(scene: Scene, by_index: dict[int, StoredArray]) -> StoredArray:
    if missing := [name for index, name in enumerate(scene.ids) if index not in by_index]:
        raise MissingWindowsError.from_mismatch(
            f"{scene.name} has no array for the windows {format_list(missing)}",
            expected=f"one for each of its {len(scene)} windows",
            fix="Predict every window of this benchmark's test inputs",
        )
    arrays = [by_index[index] for index in range(len(scene))]
    first = arrays[0]
    for array in arrays:
        if (array.shape, array.dtype) != (first.shape, first.dtype):
            raise Refusal.from_mismatch(
                f"{array.name} is {array.dtype} of shape {array.shape}",
                expected=f"{first.dtype} of shape {first.shape}, like {first.name}",
                fix="Save every window in the same form",
            )

    def load_rows(start: int, row_count: int) -> NDArray[Any]:
        # One array is loaded at a time, since each memory map holds a file descriptor.
        rows = arrays[start : start + row_count]
        block = np.empty((len(rows), *first.shape), first.dtype)
        for index, array in enumerate(rows):
            block[index] = array.load()
        return block

    def read_blocks(row_count: int) -> Iterator[NDArray[Any]]:
        return (load_rows(start, row_count) for start in range(0, len(arrays), row_count))

    shape = (len(scene), *first.shape)
    return StoredArray(
        scene.name, shape, first.dtype, lambda: load_rows(0, len(scene)), read_blocks
    )
