"""The metrics of deterministic predictions, as pure array functions. Motion is in metres."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from motionboard.evaluator.metric_registry import MetricRegistry
from motionboard.evaluator.protocol import Column, Floats, Metric, Protocol
from motionboard.evaluator.skeleton import NO_JOINT, Skeleton

CURVE_MS = (1200, 1400, 1600, 1800, 2000)
_CURVE_SUFFIX = "_curve"
_POWER_FLOOR = 1e-8
MILLIMETRES_PER_UNIT = {"mm": 1, "cm": 10}
# Small enough that the float64 intermediates stay in the CPU cache.
_CHUNK_PERSONS = 48


@dataclass(frozen=True)
class PoseErrors:
    skeleton: Skeleton
    offsets: Floats
    """Predicted minus true positions in metres: (joints, 3, windows, persons, horizons)."""

    @cached_property
    def distances(self) -> Floats:
        return _compute_lengths(self.offsets)


class Spectra(NamedTuple):
    """Normalised power spectra, with shape (segments, bins, coordinates)."""

    predicted: Floats
    true: Floats


POSE_METRICS = MetricRegistry[PoseErrors, Floats](per_window=True)
"""Each function returns metres, with shape (windows, persons, horizons)."""
ULTRA_LONG_METRICS = MetricRegistry[PoseErrors, Floats](per_window=True)
"""The same, for protocols that also score the frames from 1 s to 2 s."""
NAMED_METRICS = MetricRegistry[PoseErrors, Floats](per_window=True)
"""The same, for protocols that choose them by name."""
RUNNING_METRICS = MetricRegistry[PoseErrors, Floats](per_window=True)
"""Also chosen by name. Each is computed at every frame, and averaged up to each horizon."""
SPECTRUM_METRICS = MetricRegistry[Spectra, Floats]()
"""Each function returns terms of the spectra's shape, which are summed over bins."""
_build_pose_metric = partial(Metric, unit="mm")
_build_spectrum_metric = partial(Metric, unit="nat", horizons_ms=(2000,))


@NAMED_METRICS.register(_build_pose_metric("jpe", "JPE", "Mean distance of the {joints} joints"))
@POSE_METRICS.register(_build_pose_metric("gjpe", "GJPE", "Mean distance of the {joints} joints"))
@ULTRA_LONG_METRICS.register(
    _build_pose_metric(
        "gjpe_2s",
        "GJPE",
        "Mean distance of the joints after two seconds, which ranks the ultra-long term",
        horizons_ms=(2000,),
        since_version=2,
    )
)
def compute_gjpe(errors: PoseErrors) -> Floats:
    return np.asarray(errors.distances.mean(axis=0))


@NAMED_METRICS.register(
    _build_pose_metric("ape", "APE", "Mean joint distance with the {root} aligned")
)
@POSE_METRICS.register(
    _build_pose_metric("ajpe", "AJPE", "Mean joint distance with the {root} aligned")
)
def compute_ajpe(errors: PoseErrors) -> Floats:
    aligned = errors.offsets - errors.offsets[errors.skeleton.root]
    return np.asarray(_compute_lengths(aligned).mean(axis=0))


@NAMED_METRICS.register(_build_pose_metric("fde", "FDE", "Distance of the {root}"))
@POSE_METRICS.register(_build_pose_metric("rfde", "RFDE", "Distance of the {root}"))
def compute_rfde(errors: PoseErrors) -> Floats:
    return errors.distances[errors.skeleton.root, ...]


@POSE_METRICS.register(
    _build_pose_metric("rfde_head", "RFDE (head)", "Distance of the head{head_note}"),
    requires=lambda skeleton: skeleton.head != NO_JOINT,
)
def compute_head_rfde(errors: PoseErrors) -> Floats:
    return errors.distances[errors.skeleton.head, ...]


@NAMED_METRICS.register(_build_pose_metric("mpjpe", "MPJPE", "Mean joint distance at the frame"))
@RUNNING_METRICS.register(
    _build_pose_metric(
        "mpjpe_running", "Running MPJPE", "MPJPE averaged over every frame up to the horizon"
    )
)
def compute_mpjpe(errors: PoseErrors) -> Floats:
    if weights := errors.skeleton.joint_weights:
        return np.tensordot(weights, errors.distances, 1)
    return compute_gjpe(errors)


@NAMED_METRICS.register(
    Metric("vim", "VIM", "Length of the vector of all {joints} joints' coordinate errors", "cm")
)
def compute_vim(errors: PoseErrors) -> Floats:
    return np.asarray(np.linalg.norm(errors.distances, axis=0))


@SPECTRUM_METRICS.register(
    _build_spectrum_metric(
        "ps_entropy",
        "PS Entropy",
        "Entropy of the power spectrum from 1 s to 2 s; freezing lowers it and noise raises it",
        better="nearer the true motion's",
        number_format=".4f",
    )
)
def compute_entropy_terms(spectra: Spectra) -> Floats:
    return np.asarray(-spectra.predicted * np.log(spectra.predicted))


@SPECTRUM_METRICS.register(
    _build_spectrum_metric(
        "ps_kld",
        "PS KLD",
        "Symmetric KL divergence between the predicted and the true power spectrum",
        number_format=".5f",
    )
)
def compute_divergence_terms(spectra: Spectra) -> Floats:
    predicted, true = spectra
    return np.asarray((predicted - true) * (np.log(predicted) - np.log(true)) / 2)


def list_metric_names(skeleton: Skeleton) -> list[str]:
    """Return the names that `build_named_metrics` accepts for `skeleton`."""
    return list(_build_selectable_metrics(skeleton, ()))


def build_named_metrics(
    names: Sequence[str], skeleton: Skeleton, horizons_ms: tuple[int, ...]
) -> tuple[Metric, ...]:
    selectable = _build_selectable_metrics(skeleton, horizons_ms)
    return tuple(selectable[name] for name in names)


def _build_selectable_metrics(
    skeleton: Skeleton, horizons_ms: tuple[int, ...]
) -> dict[str, Metric]:
    return {
        metric.name: metric
        for registry in (POSE_METRICS, NAMED_METRICS, RUNNING_METRICS)
        for metric in registry.build_metrics(skeleton, horizons_ms, head_note="")
    }


def compute_pose_errors(predicted: Floats, future: Floats, protocol: Protocol) -> dict[str, Floats]:
    """Return each pose metric by name, in its unit and averaged over persons: (windows, horizons).

    Both arrays are (windows, persons, frames, joints, 3). The ultra-long-term metrics are included
    if `protocol` has them and `predicted` is long enough.
    """
    if predicted.shape[:2] != future.shape[:2] or predicted.shape[3:] != future.shape[3:]:
        raise ValueError(f"cannot compare shapes {predicted.shape} and {future.shape}")
    registries = [POSE_METRICS, NAMED_METRICS, RUNNING_METRICS]
    if select_ultra_long_frames(predicted, protocol) is not None:
        registries.append(ULTRA_LONG_METRICS)
    step = max(1, 2 * _CHUNK_PERSONS // future.shape[1])
    chunks: dict[str, list[Floats]] = {}
    for registry in registries:
        metrics = [metric for metric in protocol.metrics if metric.name in registry.entries]
        if not metrics:
            continue
        horizons = [protocol.get_frame_index(ms) for ms in metrics[0].horizons_ms]
        is_running = registry is RUNNING_METRICS
        frames = slice(max(horizons) + 1) if is_running else horizons
        for start in range(0, len(future), step):
            offsets = predicted[start : start + step, :, frames].astype(np.float64)
            offsets -= future[start : start + step, :, frames]
            # With joints and coordinates first, every sum runs over long contiguous rows.
            offsets = np.ascontiguousarray(offsets.transpose(3, 4, 0, 1, 2))
            errors = PoseErrors(protocol.skeleton, offsets)
            for name, values in registry.compute(metrics, errors).items():
                if is_running:
                    values = values.cumsum(axis=-1)[..., horizons] / np.add(horizons, 1)
                chunks.setdefault(name, []).append(values)
    return {
        metric.name: np.concatenate(chunks[metric.name]).mean(axis=1)
        * (1000 // MILLIMETRES_PER_UNIT[metric.unit])
        for metric in protocol.metrics
        if metric.name in chunks
    }


def _compute_lengths(offsets: Floats) -> Floats:
    lengths: Floats = np.sqrt(np.einsum("jc...,jc...->j...", offsets, offsets))
    return lengths


def build_spectrum_metrics(skeleton: Skeleton, rate: float, future: int) -> tuple[Metric, ...]:
    """Return the spectrum metrics of the frames from 1 s to 2 s, if `future` includes those.

    Their curves follow if a second divides into five segments of at least two frames.
    """
    if rate % 1 or future < 2 * rate:
        return ()
    metrics = SPECTRUM_METRICS.build_metrics(skeleton)
    segment_frames, remainder = divmod(int(rate), len(CURVE_MS))
    curves = tuple(
        replace(
            metric,
            name=metric.name + _CURVE_SUFFIX,
            title=f"{metric.title} curve",
            description=f"{metric.title} of the {segment_frames} frames that end at each horizon",
            horizons_ms=CURVE_MS,
            number_format=f".{int(metric.number_format[1:-1]) + 1}f",
        )
        for metric in metrics
    )
    return metrics + curves if segment_frames > 1 and not remainder else metrics


def list_spectrum_metrics(protocol: Protocol) -> list[Metric]:
    return [metric for metric in protocol.metrics if not metric.per_window]


def select_ultra_long_frames(future: Floats, protocol: Protocol) -> Floats | None:
    """Return the frames from 1 s to 2 s, if `future` has them and `protocol` scores them."""
    length = round(protocol.rate)
    is_scored = list_spectrum_metrics(protocol) and future.shape[2] >= 2 * length
    return future[:, :, length : 2 * length] if is_scored else None


def compute_reference_spectra(windows: Floats, protocol: Protocol) -> dict[int, Floats]:
    """Return the normalised spectra of all whole seconds of `windows`, by segment count."""
    length = round(protocol.rate)
    starts = range(protocol.observed % length, windows.shape[2] - length + 1, length)
    seconds = [_compute_spectra(windows[:, :, i : i + length], protocol) for i in starts]
    return {
        count: _normalise_power(np.concatenate([power[count] for power in seconds]).sum(axis=0))
        for count in seconds[0]
    }


def compute_spectrum_scores(
    second: Floats, reference: dict[int, Floats], protocol: Protocol
) -> dict[str, float]:
    """Return the spectrum metrics of one `second` of predicted frames, by column key."""
    power, scores = _compute_spectra(second, protocol), {}
    for metric in list_spectrum_metrics(protocol):
        count = len(metric.horizons_ms)
        entry = SPECTRUM_METRICS.entries[metric.name.removesuffix(_CURVE_SUFFIX)]
        terms = entry.compute(Spectra(_normalise_power(power[count]), reference[count]))
        for ms, value in zip(metric.horizons_ms, terms.sum(axis=1).mean(axis=1), strict=True):
            scores[Column(metric, ms).key] = float(value)
    return scores


def _compute_spectra(second: Floats, protocol: Protocol) -> dict[int, Floats]:
    """Return |FFT|² of `second`, (windows, persons, frames, joints, 3), summed over all persons.

    For each segment count that a metric uses, the result has shape (segments, bins, coordinates).
    """
    frames, coordinates = second.shape[2], 3 * protocol.joints
    counts = sorted({len(metric.horizons_ms) for metric in list_spectrum_metrics(protocol)})
    squares = {count: np.zeros((count, frames // count, coordinates)) for count in counts}
    step = max(1, _CHUNK_PERSONS // second.shape[1])
    for start in range(0, len(second), step):
        # With frames first, one product transforms a segment of all persons.
        chunk = second[start : start + step].transpose(2, 0, 1, 3, 4).astype(np.float64, order="C")
        for count, total in squares.items():
            length = frames // count
            coefficients = _build_hartley_matrix(length) @ chunk.reshape(count, length, -1)
            coefficients = coefficients.reshape(count, length, -1, coordinates)
            total += np.einsum("sbnc,sbnc->sbc", coefficients, coefficients)
    return {count: _compute_power(total) for count, total in squares.items()}


@cache
def _build_hartley_matrix(length: int) -> Floats:
    """At these lengths, a product with this real matrix is faster than an FFT."""
    angle = 2 * np.pi * np.outer(np.arange(length), np.arange(length)) / length
    matrix: Floats = np.cos(angle) + np.sin(angle)
    return matrix


def _compute_power(hartley_squares: Floats) -> Floats:
    """Return |FFT[k]|², which is (H[k]² + H[-k]²) / 2 for the Hartley transform H."""
    mirrored = hartley_squares[:, -np.arange(hartley_squares.shape[1])]
    power: Floats = (hartley_squares + mirrored) / 2
    return power


def _normalise_power(power: Floats) -> Floats:
    floored = power + _POWER_FLOOR
    normalised: Floats = floored / floored.sum(axis=-2, keepdims=True)
    return normalised
