"""Derives an array's scene and role from its name, and the window order from its ids."""

import re
from collections.abc import Collection
from itertools import combinations
from typing import Literal

import numpy as np

from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.formats.npy import CONTAINER_SUFFIX, StoredArray
from motionboard.evaluator.protocol import Indices
from motionboard.evaluator.scenes import Scene

Role = Literal["predicted", "observed", "ids", "future"]

_MAX_WORDS = 16
_WORD = re.compile(r"[A-Z]?[a-z][a-z\d]*|[A-Z]+(?![a-z])\d*|\d+")


def get_array_role(name: str) -> Role:
    stem = CONTAINER_SUFFIX.sub("", name.rsplit("/", 1)[-1]).lower()
    if re.search(r"(^|(?<!with)(?<!and)[._ -])observed$", stem):
        return "observed"
    if re.search(r"(^|[._ -])ids$", stem):
        return "ids"
    # Only the downloads' suffix `.future` counts, since `park_future.npy` may be a prediction.
    return "future" if stem.endswith(".future") else "predicted"


def find_scene_by_name(name: str, scenes: Collection[Scene]) -> Scene | None:
    """Return the scene in the array's `name`, else in its nearest directory or archive name."""
    stem = CONTAINER_SUFFIX.sub("", name.rsplit("/", 1)[-1]).partition(".")[0].lower()
    # An exact match has priority, since one scene's name may be a substring of another's.
    if exact_matches := [scene for scene in scenes if scene.name.lower() == stem]:
        return exact_matches[0]
    parts = [_split_words(CONTAINER_SUFFIX.sub("", part)) for part in reversed(name.split("/"))]
    for rules in (_has_name, _has_code), (_contains_name, _contains_code):
        for words in parts:
            for rule in rules:
                if matches := [scene for scene in scenes if rule(words, scene)]:
                    return _require_single_match(matches, name)
    return None


def list_named_groups(name: str, groups: Collection[str]) -> list[str]:
    """Return the `groups` whose names are whole words in the array's `name`.

    Of `walking` and `walkingdog`, the name `walking_dog.npy` has only the longer.
    """
    words = _split_words(name).split()[-_MAX_WORDS:]
    phrases = {"".join(words[start:end]) for start, end in combinations(range(len(words) + 1), 2)}
    found = {key: group for group in groups if (key := group.lower().replace("_", "")) in phrases}
    return [group for key, group in found.items() if sum(key in other for other in found) == 1]


def find_order_by_ids(scene: Scene, ids: StoredArray) -> Indices | None:
    """Return the input index of each window, or None if `ids` holds none of the scene's ids."""
    if len(ids.shape) != 1 or ids.dtype.kind not in "US" or not 0 < ids.dtype.itemsize <= 1024:
        return None
    try:
        file_ids = np.strings.decode(ids.load()) if ids.dtype.kind == "S" else ids.load()
    except UnicodeDecodeError:
        return None
    expected_ids = np.array(scene.ids)
    if not (is_listed := np.isin(expected_ids, file_ids)).any():
        return None
    if len(file_ids) != len(expected_ids) or not is_listed.all():
        missing = format_list(expected_ids[~is_listed]) or "none"
        raise Refusal.from_mismatch(
            f"{ids.name} has {len(file_ids)} ids, and lacks {missing}",
            expected=f"each of the {len(expected_ids)} ids of {scene.name} once",
            fix="Save the ids from the same batches as the predictions",
        )
    indices: Indices = np.argsort(expected_ids)[np.argsort(np.argsort(file_ids))]
    return indices


def reject_model_weights(arrays: Collection[StoredArray]) -> None:
    """Raise a `Refusal` if `arrays` are a state_dict, which was packed or converted to NumPy."""
    names = [a.name for a in arrays if re.search(r"\.(weight|bias)(\.npy)?$", a.name)]
    # A batch normalization layer has the lowest share: two of its five tensors.
    if names[1:] and 3 * len(names) > len(arrays):
        raise Refusal.from_mismatch(
            f"These arrays are a model's weights: {format_list(names, 2)}",
            expected="predicted motion, or a torch or safetensors checkpoint that is not packed",
            fix="Unpack the checkpoint, and upload it by itself",
        )


def build_true_futures_error(name: str) -> Refusal:
    return Refusal.from_mismatch(
        f"{name} holds true futures, as a download of training data does",
        expected="predictions for the test inputs under each scene's own name",
        fix="Save what your model predicts, and leave the .future arrays out",
    )


def _require_single_match(matches: list[Scene], name: str) -> Scene:
    if len(matches) > 1:
        raise Refusal.from_mismatch(
            f"{name} is named for several scenes ({format_list(scene.name for scene in matches)})",
            expected="one scene in each name",
            fix=f"Rename it, for instance to {matches[0].name}.npy",
        )
    return matches[0]


def _split_words(text: str) -> str:
    """Return the lower-case words of `text`, split at punctuation and capitals, between spaces."""
    return f" {' '.join(_WORD.findall(text)).lower()} "


def _has_name(words: str, scene: Scene) -> bool:
    return re.search(f" {scene.name.lower().replace('_', ' ?')}s?\\d* ", words) is not None


def _has_code(words: str, scene: Scene) -> bool:
    return f" {scene.code.lower()} " in words


def _contains_name(words: str, scene: Scene) -> bool:
    return scene.name.lower().replace("_", "").removesuffix("s") in words.replace(" ", "")


def _contains_code(words: str, scene: Scene) -> bool:
    return re.search(rf"{scene.code.lower()}(?!\d)", words) is not None
