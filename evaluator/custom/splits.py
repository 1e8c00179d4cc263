"""Assigns each recording of a custom dataset to a scene and a split, by its name."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from motionboard.evaluator.benchmark import Split
from motionboard.evaluator.custom.config import Config, ConfigError, suggest_name
from motionboard.evaluator.custom.sources import SUFFIXES
from motionboard.evaluator.errors import format_list
from motionboard.evaluator.formats.array_names import get_array_role
from motionboard.evaluator.partitions import match_names
from motionboard.evaluator.protocol import OVERALL
from motionboard.evaluator.stochastic import MULTIMODAL

_SCENE_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,39}")
_SUFFIXES = tuple(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)
_MAX_SCENES = 100
_DEFAULT_SCENE = "motion"
# The last three are arguments of numpy.savez, with which predictions are saved by scene.
_RESERVED_SCENE_NAMES = (OVERALL, "overall", MULTIMODAL, "file", "args", "allowpickle")
_EXPECTED_PATTERNS = (
    'a list of recordings, directories or patterns, such as ["hall/walk_1", "yard/*"]'
)


@dataclass(frozen=True)
class SplitAssignment:
    scenes: dict[str, list[str]]
    """The recordings of each scene, in the order of the file."""
    splits: dict[str, Split]
    private: set[str]


def read_split_assignment(config: Config, names: Collection[str]) -> SplitAssignment:
    def match_key(key: str) -> set[str]:
        raw_value = config.get_raw_value(key)
        return set() if raw_value in (None, []) else _match_recordings(key, raw_value, names)

    ignored = match_key("split.ignore")
    used = [name for name in names if name not in ignored]
    private = match_key("split.private") - ignored
    test = _match_recordings("split.test", config.get_raw_value("split.test"), names)
    members = {
        "train": match_key("split.train"),
        "validation": match_key("split.validation"),
        "test": test - private,
        "private": private,
    }
    _check_unique_assignment("split", members, used)
    scenes = {_DEFAULT_SCENE: set(used)}
    if "scenes" in config:
        value = config.get_value("scenes", dict, "a table, [scenes], with each scene's recordings")
        _check_scene_names(value)
        scenes = {
            name: _match_recordings(f"scenes.{name}", patterns, names)
            for name, patterns in value.items()
        }
        _check_unique_assignment("scenes", scenes, used)
    splits: dict[str, Split] = dict.fromkeys(members["train"], "train")
    splits |= dict.fromkeys(members["validation"], "validation")
    splits |= dict.fromkeys(test | private, "test")
    by_scene = {s: [n for n in used if n in recordings] for s, recordings in scenes.items()}
    return SplitAssignment(by_scene, splits, private)


def _match_recordings(key: str, value: object, names: Collection[str]) -> set[str]:
    patterns = [value] if isinstance(value, str) else value
    if not (isinstance(patterns, list) and patterns and all(isinstance(p, str) for p in patterns)):
        raise ConfigError(
            f"{key} {'is missing' if value is None else 'is wrong'}. Expected {_EXPECTED_PATTERNS}."
        )
    selected: set[str] = set()
    for pattern in patterns:
        normalized = re.sub(r"(?i)^\./|/$|\.np[yz]$", "", pattern.replace("\\", "/"))
        if not match_names(normalized, names) and normalized.lower().endswith(_SUFFIXES):
            normalized = normalized.rpartition(".")[0]
        if not (matches := match_names(normalized, names) or match_names(f"{normalized}/*", names)):
            raise ConfigError(
                f"{key} has {pattern[:100]!r}, which names no recording. "
                f"{suggest_name(normalized, names)}"
            )
        selected.update(matches)
    return selected


def _check_unique_assignment(
    table: str, members: Mapping[str, set[str]], names: Iterable[str]
) -> None:
    assignments = {
        name: [f"{table}.{key}" for key, recordings in members.items() if name in recordings]
        for name in names
    }
    if duplicate := next((name for name, keys in assignments.items() if keys[1:]), None):
        duplicates = (name for name, keys in assignments.items() if keys == assignments[duplicate])
        raise ConfigError(
            f"{' and '.join(assignments[duplicate])} share {format_list(duplicates)}. "
            "Assign each recording to only one."
        )
    if unassigned := [name for name, keys in assignments.items() if not keys]:
        raise ConfigError(
            f"{table} does not assign {format_list(unassigned)}. Assign every recording, or list "
            "it under split.ignore."
        )


def _check_scene_names(names: Collection[str]) -> None:
    if len(names) > _MAX_SCENES:
        raise ConfigError(f"scenes has {len(names)} scenes. Expected at most {_MAX_SCENES}.")
    seen: dict[str, str] = {}
    for name in names:
        if not _SCENE_NAME.fullmatch(name):
            raise ConfigError(
                f"scenes has {name[:60]!r}. Expected names of up to 40 letters, digits and _, "
                "which begin with a letter."
            )
        # URLs match scene names regardless of case and underscores.
        normalized = name.lower().replace("_", "")
        if normalized in _RESERVED_SCENE_NAMES or get_array_role(name) != "predicted":
            raise ConfigError(
                f"scenes.{name} has a name with another meaning on a board or in a file of "
                "predictions. Choose another."
            )
        if seen.setdefault(normalized, name) != name:
            raise ConfigError(
                f"scenes.{name} differs from scenes.{seen[normalized]} only in case or _."
            )
