"""Divides a benchmark's test recordings into public and private ones."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.benchmark import PRIVATE_SUFFIX
from motionboard.evaluator.errors import MotionboardError, format_list
from motionboard.evaluator.protocol import OVERALL, Indices

Partitions = dict[str, dict[str, Indices]]
"""Maps a partition's suffix and a scene's name to the indices of its windows."""


def match_names(pattern: str, names: Collection[str]) -> list[str]:
    """Return the `names` that match the glob `pattern`, or only `pattern` if it is one of them."""
    return [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]


def select_private_recordings(
    patterns: Iterable[str], scenes: Mapping[str, Collection[str]]
) -> set[str]:
    """Return the test recordings that match `patterns`. `scenes` lists those of each scene."""
    test_names = sorted({name for names in scenes.values() for name in names})
    selected: set[str] = set()
    for pattern in patterns:
        if not (matches := match_names(pattern, test_names)):
            raise MotionboardError(
                f"{pattern!r} cannot be private: it names no recording that gives a test window. "
                f"Those are {format_list(test_names, max_items=30)}."
            )
        selected.update(matches)
    for scene, names in scenes.items() if selected else ():
        if len({name in selected for name in names}) < 2:
            raise MotionboardError(
                f"The scene {scene} would have no {'public' if selected & {*names} else 'private'} "
                "test recording, and every scene needs one of each kind. Its test recordings are "
                f"{format_list(sorted({*names}), max_items=30)}."
            )
    return selected


def build_partitions(
    recordings: Mapping[str, Sequence[str]], private: Collection[str]
) -> Partitions:
    """Partition the windows, where `recordings` has the recording of each window by scene."""
    return {
        (PRIVATE_SUFFIX if is_private else ""): {
            scene: np.flatnonzero([(name in private) == is_private for name in names])
            for scene, names in recordings.items()
        }
        for is_private in ((False, True) if private else (False,))
    }


def build_group_manifests(
    scene_by_group: Mapping[str, str],
    window_groups: Mapping[str, NDArray[np.str_]],
    partitions: Partitions,
) -> dict[str, dict[str, Any]]:
    """Return each partition's manifest keys. `window_groups` has each window's group, by scene."""
    return {
        suffix: {
            "groups": {
                group: {
                    "scene": scene,
                    "windows": rows[scene][window_groups[scene][rows[scene]] == group].tolist(),
                    "is_part": True,
                }
                for group, scene in scene_by_group.items()
            },
            "true_motion": {group: {} for group in (*scene_by_group, OVERALL)},
        }
        for suffix, rows in partitions.items()
    }
