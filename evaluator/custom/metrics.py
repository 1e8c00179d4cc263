"""Reads the metrics, joint weights and horizons of a custom deterministic protocol."""

import math
from dataclasses import replace
from itertools import pairwise

from motionboard.evaluator.custom.config import Config, ConfigError
from motionboard.evaluator.custom.protocol import MIN_FRAMES
from motionboard.evaluator.errors import format_alternatives, format_list
from motionboard.evaluator.multi_person import build_multi_person_protocol
from motionboard.evaluator.multi_person.family import MultiPersonFamily
from motionboard.evaluator.multi_person.metrics import list_metric_names
from motionboard.evaluator.names import find_name
from motionboard.evaluator.protocol import Protocol
from motionboard.evaluator.skeleton import Skeleton

_MAX_HORIZONS = 16
_MAX_LABEL_MS = 10**6
_MAX_WEIGHT = 10**6
_WEIGHTED_METRICS = "mpjpe", "mpjpe_running"


def read_deterministic_protocol(
    config: Config,
    family: MultiPersonFamily,
    skeleton: Skeleton,
    *,
    rate: float,
    observed: int,
    future: int,
) -> Protocol:
    step = config.get_frame_count("windows.shortest_future", MIN_FRAMES, future, default=future)
    names = _read_metric_names(config, skeleton, family.default_metric_names)
    if "windows.horizon_frames" in config:
        horizons_ms, frames = _read_horizon_labels(config, step, names)
    else:
        horizons_ms, frames = _read_horizons(config, rate, step), ()
    protocol = build_multi_person_protocol(
        replace(skeleton, joint_weights=_read_joint_weights(config, skeleton, names)),
        rate=rate,
        observed=observed,
        future=future,
        step=step,
        horizons_ms=horizons_ms,
        horizon_frames=frames,
        metric_names=names,
        family=family,
    )
    labels = f" Horizons are labels of the future frames {format_list(map(str, frames), 16)}."
    return replace(protocol, summary=protocol.summary + labels * bool(frames))


def _read_metric_names(config: Config, skeleton: Skeleton, defaults: tuple[str, ...]) -> list[str]:
    """Return the chosen names, the ranking metric's first. None stands for MI-Motion's metrics."""
    choices, names = list_metric_names(skeleton), list(defaults)
    expected = f"a list of any of {format_list(choices, len(choices))}"
    if "metrics" in config:
        names = []
        for requested in config.get_list("metrics", (str,), expected):
            if (name := find_name(requested, choices)) is None:
                raise ConfigError(f"metrics has {requested[:60]!r}. Expected {expected}.")
            names.append(name)
    if "ranking_metric" in config:
        if not names:
            raise config.build_error("metrics", f"{expected}, since there is a ranking_metric")
        names.insert(0, config.get_choice("ranking_metric", names, ", as listed in metrics"))
    return list(dict.fromkeys(names))


def _read_joint_weights(config: Config, skeleton: Skeleton, names: list[str]) -> tuple[float, ...]:
    """Return each joint's weight divided by the total weight, or nothing for a plain mean."""
    key, total_key, count = "skeleton.joint_weights", "skeleton.total_weight", len(skeleton.joints)
    if key not in config and total_key not in config:
        return ()
    expected = f"a number from 0 to {_MAX_WEIGHT:,} for each of the {count} joints, and not all 0"
    weights = config.get_list(key, (int, float), expected)
    if len(weights) != count or not any(weights) or not all(0 <= w <= _MAX_WEIGHT for w in weights):
        raise config.build_error(key, expected)
    if not set(names) & set(_WEIGHTED_METRICS):
        raise ConfigError(
            f"{key} has no effect. Add {format_alternatives(_WEIGHTED_METRICS)} to metrics."
        )
    weight_sum = math.fsum(weights)
    # The sum of a stored definition's weights may round to just over its total of 1.
    total = config.get_number(total_key, weight_sum * (1 - 1e-9), 1000 * weight_sum, weight_sum)
    return tuple(weight / total for weight in weights)


def _read_horizon_labels(
    config: Config, step: int, names: list[str]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the labels in milliseconds, and the future frame of each, counted from 1."""

    def read_ascending(key: str, maximum: int) -> tuple[int, ...]:
        expected = f"up to {_MAX_HORIZONS} ascending whole numbers from 1 to {maximum:,}"
        values = config.get_list(key, (int,), expected)
        is_ascending = all(low < high for low, high in pairwise([0, *values, maximum + 1]))
        if len(values) > _MAX_HORIZONS or not is_ascending:
            raise config.build_error(key, expected)
        return tuple(values)

    labels = read_ascending("windows.horizons_ms", _MAX_LABEL_MS)
    frames = read_ascending("windows.horizon_frames", step)
    if len(frames) != len(labels):
        raise config.build_error(
            "windows.horizon_frames", f"a frame for each of the {len(labels)} windows.horizons_ms"
        )
    if not names:
        raise ConfigError(
            "windows.horizon_frames needs the key metrics, because the default metrics are at "
            'true times. Add, for example, metrics = ["mpjpe"] above the first table.'
        )
    return labels, frames


def _read_horizons(config: Config, rate: float, step: int) -> tuple[int, ...]:
    key, frame_ms = "windows.horizons_ms", 1000 / rate
    expected = f"a list of up to {_MAX_HORIZONS} times in milliseconds"
    value = config.get_list(key, (int, float), expected)
    if len(value) > _MAX_HORIZONS:
        raise config.build_error(key, expected)
    for ms in value:
        if not frame_ms - 1 < ms < step * frame_ms + 1:
            raise config.build_error(
                key,
                f"times from {frame_ms:.0f} to {step * frame_ms:.0f} ms, which is the {step} "
                f"frames that every prediction has at {rate:g} frames a second",
            )
        if abs(ms - round(ms / frame_ms) * frame_ms) >= 1:
            before = ms // frame_ms * frame_ms
            raise ConfigError(
                f"{key} has {ms:g}, which falls between two frames at {rate:g} frames a second. "
                f"Take {before:.0f} or {before + frame_ms:.0f}, or add windows.horizon_frames."
            )
    return tuple(sorted({round(round(ms / frame_ms) * frame_ms) for ms in value}))
