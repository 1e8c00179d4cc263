"""Builds a custom protocol from its keys. A stored definition is validated by the same rules."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from motionboard.evaluator.custom.config import Config, ConfigError, suggest_name
from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.protocol import Protocol
from motionboard.evaluator.registry import FAMILIES
from motionboard.evaluator.skeleton import NO_JOINT, Joint, Skeleton

Layout2d = Sequence[Sequence[float]]

_JOINT_COUNTS = range(2, 201)
_MAX_NAME_BYTES = 64
# Computing jerk needs three frames.
MIN_FRAMES, _MAX_FRAMES = 3, 2000


def read_protocol(config: Config, layout_2d: Layout2d = ()) -> Protocol:
    family = FAMILIES[config.get_choice("protocol", FAMILIES)]
    rate, skeleton = config.get_number("frame_rate", 2, 500), _read_skeleton(config, layout_2d)
    observed, future = (
        config.get_frame_count(f"windows.{key}", MIN_FRAMES, _MAX_FRAMES)
        for key in ("observed", "future")
    )
    protocol = family.read_protocol(config, skeleton, rate=rate, observed=observed, future=future)
    return replace(protocol, key="custom", dataset="Custom")


def serialize_protocol(protocol: Protocol, layout_2d: Layout2d = ()) -> str:
    """Return canonical JSON, which does not depend on how the keys were written."""
    skeleton = protocol.skeleton
    named = {"head": skeleton.head} if skeleton.head != NO_JOINT else {}
    parts = {"feet": sorted(skeleton.feet), "trunk": sorted(skeleton.trunk)}
    weights = {"joint_weights": skeleton.joint_weights, "total_weight": 1}
    windows: dict[str, Any] = {"observed": protocol.observed, "future": protocol.future}
    windows |= protocol.family.serialize_window_keys(protocol)
    definition = {
        "protocol": protocol.name,
        "frame_rate": protocol.rate,
        "skeleton": {
            "joints": [joint.name for joint in skeleton.joints],
            "parents": skeleton.parents,
            "root": skeleton.root,
            **named,
            **{name: joints for name, joints in parts.items() if joints},
            **(weights if skeleton.joint_weights else {}),
        },
        "windows": windows,
        "sketch": layout_2d,
    }
    if protocol.chosen_metric_names:
        definition["metrics"] = protocol.chosen_metric_names
    return json.dumps(definition, ensure_ascii=False)


@cache
def parse_protocol_definition(definition: str) -> Protocol:
    try:
        document = json.loads(definition)
        layout_2d = [(float(right), float(up)) for right, up in document.pop("sketch")]
        return replace(read_protocol(Config(document), layout_2d), definition=definition)
    except ConfigError, ValueError, TypeError, LookupError, OverflowError, RecursionError:
        raise Refusal(
            "The protocol that this file names is damaged, or is a newer Motionboard's."
        ) from None


def _read_skeleton(config: Config, layout_2d: Layout2d) -> Skeleton:
    names = _read_joint_names(config)

    def resolve_joint(key: str, value: object) -> int:
        if isinstance(value, str):
            if value not in names:
                raise ConfigError(
                    f"{key} names {value[:60]!r}, which is not a joint. "
                    f"{suggest_name(value, names)}"
                )
            return names.index(value)
        if type(value) is not int or not 0 <= value < len(names):
            raise config.build_error(
                key, f"joints by name, or by position from 0 to {len(names) - 1}"
            )
        return value

    def resolve_joints(key: str) -> tuple[int, ...]:
        value = config.get_list(key, (str, int), "a list of joints") if key in config else []
        return tuple(dict.fromkeys(resolve_joint(key, item) for item in value))

    expected = (
        f'the parent of each of the {len(names)} joints, and "" or -1 for the one that has none'
    )
    value = config.get_list("skeleton.parents", (str, int), expected)
    if len(value) != len(names):
        raise ConfigError(f"skeleton.parents has {len(value)} items. Expected {expected}.")
    parents = [
        NO_JOINT if p in ("", NO_JOINT) else resolve_joint("skeleton.parents", p) for p in value
    ]
    _check_tree(names, parents)
    positions = [(right, up) for right, up in layout_2d] or [(0, 0)] * len(names)
    head = config.get_raw_value("skeleton.head")
    skeleton = Skeleton(
        joints=tuple(Joint(*item) for item in zip(names, parents, positions, strict=True)),
        root=resolve_joint("skeleton.root", config.get_raw_value("skeleton.root")),
        head=NO_JOINT if head is None else resolve_joint("skeleton.head", head),
        feet=resolve_joints("skeleton.feet"),
        trunk=resolve_joints("skeleton.trunk"),
    )
    if len(skeleton.feet) == 1:
        raise config.build_error("skeleton.feet", "a joint of each foot")
    return skeleton


def _read_joint_names(config: Config) -> list[str]:
    expected = (
        f"a list of {_JOINT_COUNTS[0]} to {_JOINT_COUNTS[-1]} names, in the recordings' order"
    )
    names: list[str] = config.get_list("skeleton.joints", (str,), expected)
    if len(names) not in _JOINT_COUNTS:
        raise config.build_error("skeleton.joints", expected)
    for name in names:
        if not (name.strip() and name.isprintable() and len(name.encode()) <= _MAX_NAME_BYTES):
            raise ConfigError(
                f"skeleton.joints has {name[:80]!r}. Expected names of 1 to "
                f"{_MAX_NAME_BYTES} printable characters."
            )
        if names.count(name) > 1:
            raise ConfigError(f"skeleton.joints has {name!r} twice. Give each joint its own name.")
    return names


def _check_tree(names: list[str], parents: list[int]) -> None:
    roots = [name for name, parent in zip(names, parents, strict=True) if parent == NO_JOINT]
    if len(roots) != 1:
        raise ConfigError(
            f"skeleton.parents leaves {format_list(roots) or 'no joint'} without a parent. "
            'Expected exactly one joint with "" or -1.'
        )
    reached = {NO_JOINT}
    for _ in names:
        reached |= {joint for joint, parent in enumerate(parents) if parent in reached}
    if unreachable := [name for joint, name in enumerate(names) if joint not in reached]:
        raise ConfigError(
            f"skeleton.parents has a loop: {format_list(unreachable)} never lead to {roots[0]}."
        )
