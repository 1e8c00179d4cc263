"""Joins predictions that were saved as one array for each group, such as each action."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import SEEDS_ADVICE, Refusal, format_list
from motionboard.evaluator.formats.array_names import Role, get_array_role, list_named_groups
from motionboard.evaluator.formats.npy import StoredArray
from motionboard.evaluator.formats.window_files import MissingWindowsError
from motionboard.evaluator.protocol import Indices


def join_group_arrays(benchmark: Benchmark, arrays: Sequence[StoredArray]) -> list[StoredArray]:
    """Replace the arrays that are named for the groups of a single scene by one for each role.

    An array that has every window is the whole scene, whatever its name.
    """
    if not benchmark.protocol.family.has_single_array or len(benchmark.disjoint_groups) < 2:
        return list(arrays)
    [scene] = benchmark.scenes.values()
    rows = {
        name: np.sort(np.concatenate([p.groups[name].windows for p in benchmark.partitions]))
        for name in benchmark.disjoint_groups
    }
    joined: list[StoredArray] = []
    by_role: dict[Role, dict[str, StoredArray]] = {}
    for array in arrays:
        role, names = get_array_role(array.name), list_named_groups(array.name, rows)
        is_metadata = len(array.shape) < (1 if role == "ids" else 3)
        if len(names) != 1 or is_metadata or len(scene) in array.shape:
            joined.append(array)
        elif (earlier := by_role.setdefault(role, {}).setdefault(names[0], array)) is not array:
            raise Refusal.from_mismatch(
                f"Both {earlier.name} and {array.name} are for {names[0]}",
                expected="one array for each scene",
                fix=f"Leave one of them out. {SEEDS_ADVICE}",
            )
    for array in joined if "predicted" in by_role else ():
        is_motion = get_array_role(array.name) == "predicted" and len(array.shape) >= 3
        if is_motion and len(scene) not in array.shape:
            raise Refusal.from_mismatch(
                f"{array.name} is not named for exactly one scene of this benchmark",
                expected=f"one array for each of {format_list(rows, len(rows))}",
                fix="Rename it, or leave it out",
            )
    return joined + [
        _stack_groups(scene.name if role == "predicted" else f"{scene.name}.{role}", by_group, rows)
        for role, by_group in by_role.items()
    ]


def _stack_groups(
    name: str, by_group: dict[str, StoredArray], rows: dict[str, Indices]
) -> StoredArray:
    first, total = next(iter(by_group.values())), sum(map(len, rows.values()))
    if missing := [group for group in rows if group not in by_group]:
        raise MissingWindowsError.from_mismatch(
            f"There is {first.name}, but no such array for {format_list(missing)}",
            expected=f"one for each of the {len(rows)} scenes, or one of all {total} windows",
            fix="Predict every window of this benchmark's test inputs",
        )
    for group, array in by_group.items():
        shape = (len(rows[group]), *first.shape[1:])
        if (array.shape, array.dtype.kind) != (shape, first.dtype.kind):
            raise Refusal.from_mismatch(
                f"{array.name} is {array.dtype} of shape {array.shape}",
                expected=f"{first.dtype} of shape {shape}, with the windows of {group} first",
                fix="Save every window of each scene, and every scene in the same form",
            )
    dtype = np.result_type(*(array.dtype for array in by_group.values()))

    def load() -> NDArray[Any]:
        stacked = np.empty((total, *first.shape[1:]), dtype)
        for group, array in by_group.items():
            stacked[rows[group]] = array.load()
        return stacked

    return StoredArray(name, (total, *first.shape[1:]), dtype, load)
