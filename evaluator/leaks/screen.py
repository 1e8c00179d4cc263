"""Screens one submission, file or model, for answers taken from other inputs or the dataset."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.leaks import contrast, detail, next_frame
from motionboard.evaluator.leaks.disk_cache import load_or_build
from motionboard.evaluator.leaks.segments import (
    Rows,
    ScreenedWindows,
    flatten_poses,
    get_segment_length,
    select_windows,
    split_segments,
)
from motionboard.evaluator.protocol import Flags, Floats, Indices, Protocol
from motionboard.evaluator.scenes import Scene


class LeakRefusal(Refusal):
    """The predictions contain answers that their observed frames do not determine."""


# A statistic indicates a leak if its effect and its z-score both exceed their thresholds.
MIN_EFFECTS = {
    "ground truth": 0.8,
    "exact frame": 0.24,
    "noisy ground truth": 0.24,
    "detail": 0.12,
    "next frame": 0.14,
    "similarity": 0.15,
    "gain": 0.15,
    "similarity tail": 0.35,
    "gain tail": 0.5,
}
MIN_Z_SCORE = 5.25
_TESTS_AT_MIN_Z_SCORE = 50
_MIN_CONTROLS_IN_SUBGROUP = 4
# An honest gain varies widely between windows, whereas an honest similarity stays near zero.
_MIN_CONTROLS_FOR_TAIL = {"similarity tail": 4, "gain tail": 12}
# From this count, the tail has at least three windows.
_MIN_EXPOSED_FOR_TAIL = 8
_SIMILARITY_PRIOR_SD = 0.08
_GAIN_PRIOR_SD = 0.3
_MIN_GAIN_OVER_ZERO_VELOCITY = 0.05
_EXACT_M = 1e-4
_MIN_EXTRAPOLATION_ERROR_M = 0.002
_MIN_RIDGE_ERROR_M = 0.06
_ROUNDING_M = 0.002
_MAX_ERROR_M = 1e6
# Small enough that the offsets from the truth stay in the CPU cache.
_CHUNK_WINDOWS = 8
_EXPECTED = "each window predicted from its own observed frames alone"
# Any change to this package invalidates the stored reference data.
_CODE_VERSION = [zlib.crc32(p.read_bytes()) for p in sorted(Path(__file__).parent.glob("*.py"))]


class Statistic(NamedTuple):
    """One statistic of a group of windows, for each candidate sample, segment and lag."""

    name: str
    effect: Floats
    z_score: Floats

    @property
    def margin(self) -> float:
        """The largest multiple of both thresholds that is reached. Above 1, it is a leak."""
        # The bound on a tail probability, exp(-z² / 2), is shared among the array's tests.
        effect = MIN_EFFECTS[self.name]
        multiplicity = max(1, self.z_score.size / _TESTS_AT_MIN_Z_SCORE)
        z_score = np.sqrt(MIN_Z_SCORE**2 + 2 * np.log(multiplicity))
        return float(np.minimum(self.effect / effect, self.z_score / z_score).max())


@dataclass(frozen=True)
class _Reference:
    """What the screen needs of one scene. It depends only on the benchmark, and is cached."""

    windows: ScreenedWindows
    detail_basis: detail.DetailBasis
    similarity_basis: contrast.SimilarityBasis
    ridge_errors: Floats
    ridge_centroid_errors: Floats
    true_centroids: Floats
    frame_weights: Floats
    """(segments, frames of a segment, 2): the ranked frames, and the last frame alone."""
    is_loop: Flags
    is_unpredictable: Flags
    """(windows, persons, frames): whether zero and constant velocity both miss that frame."""
    next_indices: Indices
    """The abutting window after each one, or `NO_WINDOW` if the next-frame statistic omits it."""
    zero_velocity_gain: Floats
    """(windows, parts of the answer, segments)."""


class _Measurements(NamedTuple):
    """Each array has one row per screened window."""

    indices: Indices
    recordings: Indices
    is_control: Flags
    is_exposed: Flags
    detail_sums: Floats
    smooth: Floats
    """Polynomial coefficients in a batch, and their similarity once a scene is merged."""
    gain: Floats
    """(windows, parts of the answer, segments)."""
    zero_velocity_gain: Floats
    exact_counts: Indices
    """(windows, 2, frames): the persons who are exact in a frame, and those who could show it."""
    copy_counts: Indices
    """(windows, 2, 1): the same for persons whose whole future is the truth plus noise."""

    def select(self, rows: Indices | Flags) -> _Measurements:
        return _Measurements(*(array[rows] for array in self))  # type: ignore[arg-type]


_REFERENCES: WeakKeyDictionary[Scene, _Reference] = WeakKeyDictionary()


class LeakScreen:
    """Collects measurements of a submission's windows, in any order, and tests them together."""

    def __init__(self, benchmark: Benchmark) -> None:
        self._benchmark = benchmark
        self._references = {scene: get_reference(scene) for scene in benchmark.scenes.values()}
        self._batches: dict[Scene, list[_Measurements]] = {scene: [] for scene in self._references}
        self._last_frames: dict[Scene, dict[int, Floats]] = {scene: {} for scene in self._batches}

    def add(
        self, scene: Scene, indices: Indices, predicted: Floats, distances: Floats | None = None
    ) -> None:
        """Measure the windows of `scene` at `indices`. Several threads may call this at once.

        `predicted` is (windows, persons or samples, frames, joints, 3). `distances`, its pose
        distances from the truth as (windows, persons or samples, frames), is computed if omitted.
        """
        reference, protocol = self._references[scene], scene.protocol
        windows = reference.windows
        is_screened = np.isin(indices, windows.indices)
        if not is_screened.any():
            return
        selected = slice(None) if is_screened.all() else is_screened
        indices, poses = indices[selected], flatten_poses(predicted[selected])
        rows, frame_count = _find_rows(windows, indices), poses.shape[2]
        # The arrays below have both a persons axis and a samples axis.
        missing_axis = 1 if protocol.family.has_sample_axis else 2
        with np.errstate(over="ignore", invalid="ignore"):
            if distances is None:
                errors = _compute_errors(scene, indices, poses)
            else:
                errors = distances[selected] / np.sqrt(protocol.joints)
            errors = np.expand_dims(np.fmin(errors, _MAX_ERROR_M), missing_axis)
            nearest_errors, length = errors.min(axis=2), get_segment_length(protocol)
            segments = split_segments(np.expand_dims(poses, missing_axis), length)
            ridge_errors = reference.ridge_errors[rows]
            # Only the contrasts read these two, and they do not apply to a sealed benchmark.
            smooth: Floats = np.empty((len(indices), 0), np.float32)
            gain = smooth
            if not self._benchmark.sealed:
                smooth = contrast.fit_polynomials(segments)
                gain = _measure_gain(reference, protocol, rows, poses, errors)
            measurements = _Measurements(
                indices,
                windows.recordings[rows],
                windows.is_control[rows],
                windows.is_exposed[rows],
                detail.measure_detail(reference.detail_basis, rows, segments),
                smooth,
                gain,
                reference.zero_velocity_gain[rows],
                _count_exact(nearest_errors, reference.is_unpredictable[rows, :, :frame_count]),
                _count_copies(errors, ridge_errors[..., :frame_count], reference.is_loop[rows]),
            )
        self._batches[scene].append(measurements)
        if frame_count == protocol.future and not self._benchmark.sealed:
            for row in np.flatnonzero(reference.next_indices[rows] != next_frame.NO_WINDOW):
                last_frames = poses[row, :, -next_frame.MAX_PREDICTED_FRAMES :]
                self._last_frames[scene][int(indices[row])] = last_frames.copy()

    def check(self) -> None:
        """Raise `LeakRefusal` if any statistic exceeds its thresholds.

        The message names no scene, window, statistic or value, so it gives one bit to a probe.
        """
        leaks = {each.name for each in self.compute_statistics() if each.margin > 1}
        if leaks & {"ground truth", "exact frame", "noisy ground truth"}:
            raise LeakRefusal.from_mismatch(
                "The predictions contain the ground truth itself, in some or all frames",
                expected=_EXPECTED,
                fix="Check that the model's output is saved and not its target, that no true "
                "frame is fed back, and that the model was trained on the training split alone",
            )
        if "detail" in leaks and self._benchmark.sealed:
            raise LeakRefusal.from_mismatch(
                "The predictions contain part of the true future that their observed frames do not "
                "determine",
                expected=_EXPECTED,
                fix="Check that no target reaches the model's output, and that the model was "
                "trained on the training split alone",
            )
        if leaks:
            raise LeakRefusal.from_mismatch(
                "The predictions contain part of the true future that their observed frames do not "
                "determine: the test windows overlap or abut, so later inputs show earlier answers",
                expected=_EXPECTED,
                fix="Check that nothing passes between the windows of a batch or a recording, and "
                "that the model was trained on the training split alone",
            )

    def compute_statistics(self) -> Iterator[Statistic]:
        """Yield each group's statistics. The contrasts do not apply to a sealed benchmark."""
        groups, family = self._list_groups(), self._benchmark.protocol.family
        for group in groups:
            sums = group.detail_sums
            # A leak may be in one segment or in all of them.
            extended = np.concatenate([sums, sums.sum(3, keepdims=True)], 3)
            yield Statistic("ground truth", *detail.estimate_share(extended))
            share, z_score = detail.estimate_clustered_share(extended, group.recordings)
            yield Statistic("detail", share / family.detail_threshold_scale, z_score)
            # True frames among predicted ones come from a wrong split or teacher forcing.
            yield _compute_fraction("exact frame", group.exact_counts)
            # Added noise masks the detail, whereas a precise model clearly lacks it.
            if not detail.is_detail_absent(sums):
                yield _compute_fraction("noisy ground truth", group.copy_counts)
            # A small group's contrasts are unreliable, and the last group includes its windows.
            if not self._benchmark.sealed and (
                group is groups[-1] or group.is_control.sum() >= _MIN_CONTROLS_IN_SUBGROUP
            ):
                yield from _compare_with_controls(group)
        for scene, by_index in self._last_frames.items():
            if len(by_index) >= next_frame.MIN_WINDOWS:
                reference, indices = self._references[scene], np.array(sorted(by_index))
                next_indices = reference.next_indices[_find_rows(reference.windows, indices)]
                poses = np.array([by_index[index] for index in indices.tolist()])
                estimates = next_frame.estimate_share(scene, indices, next_indices, poses)
                yield Statistic("next frame", *estimates)

    def _merge_scenes(self) -> dict[Scene, _Measurements]:
        """Return each scene's measurements. Of a window that was added twice, the last counts."""
        scenes = {}
        for scene, batches in self._batches.items():
            if not batches:
                continue
            merged, reference = _merge(batches[::-1]), self._references[scene]
            unique_rows = np.unique(merged.indices, return_index=True)[1]
            if len(unique_rows) < len(merged.indices):
                merged = merged.select(unique_rows)
            if not self._benchmark.sealed:
                rows = _find_rows(reference.windows, merged.indices)
                basis = reference.similarity_basis
                merged = merged._replace(
                    smooth=contrast.measure_similarity(basis, rows, merged.smooth)
                )
            scenes[scene] = merged
        return scenes

    def _list_groups(self) -> list[_Measurements]:
        """Return each scene or action that has predictions, and all of them together."""
        scenes = self._merge_scenes()
        groups = []
        for name, part in self._benchmark.disjoint_groups.items():
            if measured := scenes.get(part.scene):
                windows = np.concatenate(
                    [h.disjoint_groups[name].windows for h in self._benchmark.partitions]
                )
                is_member = np.isin(measured.indices, windows, kind="table")
                groups.append(measured if is_member.all() else measured.select(is_member))
        if len(groups) > 1:
            # Recording numbers are per scene, so they are made distinct.
            groups.append(
                _merge(
                    [
                        each._replace(recordings=each.recordings * len(scenes) + number)
                        for number, each in enumerate(scenes.values())
                    ]
                )
            )
        return groups


def _find_rows(windows: ScreenedWindows, indices: Indices) -> Rows:
    """Return the rows of `indices` in `windows`. All rows are a slice, which copies nothing."""
    if np.array_equal(windows.indices, indices):
        return slice(None)
    return np.searchsorted(windows.indices, indices)


def _compute_errors(scene: Scene, indices: Indices, poses: Floats) -> Floats:
    """Return the joint RMS error of `poses`, the flattened windows of `scene` at `indices`."""
    errors, frame_count = [], poses.shape[2]
    for start in range(0, len(indices), _CHUNK_WINDOWS):
        chunk = slice(start, start + _CHUNK_WINDOWS)
        offsets = poses[chunk] - flatten_poses(
            scene.future[indices[chunk], ..., :frame_count, :, :]
        )
        errors.append(contrast.compute_joint_rms(offsets))
    return np.concatenate(errors)


def _compare_with_controls(group: _Measurements) -> Iterator[Statistic]:
    """Yield the contrasts and tail gaps of each segment that some input shows."""
    for segment in np.flatnonzero(group.is_exposed[:, : group.gain.shape[2]].any(axis=0)):
        is_exposed = group.is_exposed[:, segment]
        similarity, gain = group.smooth[..., segment], group.gain[..., segment]
        counts = similarity.shape[1], gain.shape[1]
        effects, z_scores = contrast.estimate_contrast(
            np.concatenate([similarity, gain], axis=1),
            group.recordings,
            group.is_control,
            is_exposed,
            np.repeat([_SIMILARITY_PRIOR_SD, _GAIN_PRIOR_SD], counts),
        )
        yield Statistic("similarity", effects[: counts[0]], z_scores[: counts[0]])
        # A prediction has gained nothing unless it beats the ridge regression and zero velocity.
        excess = (gain - group.zero_velocity_gain[..., segment])[is_exposed].mean(axis=0)
        is_better = (gain[is_exposed].sum(axis=0) > 0) & (excess > _MIN_GAIN_OVER_ZERO_VELOCITY)
        yield Statistic("gain", effects[counts[0] :] * is_better, z_scores[counts[0] :])
        tails = {"similarity tail": similarity, "gain tail": gain * (excess > 0)}
        for name, values in tails.items():
            has_controls = group.is_control.sum() >= _MIN_CONTROLS_FOR_TAIL[name]
            if has_controls and is_exposed.sum() >= _MIN_EXPOSED_FOR_TAIL:
                gap = contrast.estimate_tail_gap(values, group.is_control, is_exposed)
                yield Statistic(name, gap, np.full_like(gap, np.inf))


def get_reference(scene: Scene) -> _Reference:
    """Return the cached reference data of `scene`, which the first call loads or computes."""
    if scene not in _REFERENCES:
        _REFERENCES[scene] = _load_reference(scene)
    return _REFERENCES[scene]


def get_reference_path(scene: Scene) -> Path:
    """Return the cache file of `scene`. It is hidden, so backups and buckets omit it."""
    return scene.file.parent.with_name(f".{scene.file.stem}.leak-screen")


def _load_reference(scene: Scene) -> _Reference:
    """Key the cache by the motion itself, so data from a damaged file does not outlive a repair."""
    protocol, windows, motion_crc = scene.protocol, select_windows(scene), 0
    for index in windows.indices:
        motion_crc = zlib.crc32(scene.windows[index].tobytes(), motion_crc)
    key = (
        (_CODE_VERSION, np.__version__),
        (protocol.family.name, protocol.observed, protocol.step, protocol.horizon_frames),
        (scene.windows.shape, scene.recordings, scene.starts, windows.indices.tolist(), motion_crc),
    )
    build = partial(_build_reference, scene, windows)
    return load_or_build(get_reference_path(scene), repr(key), _Reference, build)


def _build_reference(scene: Scene, windows: ScreenedWindows) -> _Reference:
    protocol = scene.protocol
    length = get_segment_length(protocol)
    motion = flatten_poses(scene.windows[windows.indices])
    observed, future = np.split(motion, [protocol.observed], axis=2)
    truth = split_segments(future, length)
    # The gain is measured at the ranked horizons, in the segments that have any.
    is_ranked = np.isin(np.arange(truth.shape[2] * length), protocol.horizon_frames)
    ranked_weights = is_ranked.reshape(-1, length) + np.float32(1e-6)
    frame_weights = np.zeros((*ranked_weights.shape, 2), np.float32)
    frame_weights[..., 0] = ranked_weights / ranked_weights.sum(axis=1, keepdims=True)
    frame_weights[:, -1, 1] = 1
    moves, velocity = future - observed[:, :, -1:], np.diff(observed[:, :, -2:], axis=2)
    extrapolated = velocity * np.arange(1, protocol.future + 1, dtype=np.float32)[:, None]
    misses = np.minimum(*map(contrast.compute_joint_rms, (moves, moves - extrapolated)))
    ridge_offsets = contrast.compute_ridge_offsets(observed, future)
    is_loop = detail.find_loops(observed, future)
    has_next_frame = ~is_loop.any(axis=1) & (not protocol.family.has_sample_axis)
    next_indices = next_frame.find_next_windows(scene)[windows.indices]
    reference = _Reference(
        windows,
        detail.build_detail_basis(truth, is_loop),
        contrast.build_similarity_basis(observed, truth),
        contrast.compute_joint_rms(ridge_offsets),
        contrast.compute_joint_rms(contrast.compute_centroids(ridge_offsets)),
        contrast.compute_centroids(future),
        frame_weights,
        is_loop,
        (misses > _MIN_EXTRAPOLATION_ERROR_M) & ~is_loop[..., None],
        np.where(has_next_frame, next_indices, next_frame.NO_WINDOW),
        zero_velocity_gain=np.empty(0),
    )
    last_poses = np.broadcast_to(observed[:, :, -1:], future.shape)
    errors = contrast.compute_joint_rms(moves)[:, :, None]
    gain = _measure_gain(reference, protocol, slice(None), last_poses, errors)
    return replace(reference, zero_velocity_gain=gain)


def _measure_gain(
    reference: _Reference, protocol: Protocol, rows: Rows, poses: Floats, errors: Floats
) -> Floats:
    """Return the gain of `poses`, whose `errors` are (windows, persons, samples, frames)."""
    gain = contrast.measure_gain(errors, reference.ridge_errors[rows], reference.frame_weights)
    if not protocol.family.has_persons_axis:
        return gain
    return np.concatenate([gain, _measure_trajectory_gain(reference, rows, poses)], axis=1)


def _measure_trajectory_gain(reference: _Reference, rows: Rows, poses: Floats) -> Floats:
    """Return the gain of the persons' centroids alone, which errors of pose would dilute."""
    truth = reference.true_centroids[rows, :, : poses.shape[2]]
    errors = contrast.compute_joint_rms(contrast.compute_centroids(poses) - truth)
    return contrast.measure_gain(
        np.fmin(errors, _MAX_ERROR_M)[:, :, None],
        reference.ridge_centroid_errors[rows],
        reference.frame_weights[..., :1],
    )


def _merge(batches: list[_Measurements]) -> _Measurements:
    """Concatenate `batches`, keeping the frames and segments that all of them have."""
    if len(batches) == 1:
        return batches[0]
    merged = []
    for arrays in zip(*batches, strict=True):
        shared = tuple(map(slice, np.min([array.shape[1:] for array in arrays], axis=0)))
        merged.append(np.concatenate([array[:, *shared] for array in arrays]))
    return _Measurements(*merged)


def _count_exact(errors: Floats, is_unpredictable: Flags) -> Indices:
    """Count the persons whose error is zero in a frame and not in an adjacent one."""
    padded = np.concatenate([errors[..., :1], errors, errors[..., -1:]], axis=-1)
    adjacent = np.maximum(padded[..., :-2], padded[..., 2:])
    is_exact = (errors < np.minimum(adjacent / 1000, _EXACT_M)) & is_unpredictable
    counts: Indices = np.stack([is_exact, is_unpredictable], axis=1).sum(axis=2)
    return counts


def _count_copies(errors: Floats, ridge_errors: Floats, is_loop: Flags) -> Indices:
    """Count the persons with a sample whose error is small and does not grow with the horizon."""
    late, ridge_late = errors[..., -3:].mean(axis=-1), ridge_errors[..., -3:].mean(axis=-1)
    is_level = errors.max(axis=-1) < 1.5 * errors[..., :3].mean(axis=-1) + _ROUNDING_M
    is_unpredictable = (ridge_late > _MIN_RIDGE_ERROR_M) & ~is_loop
    is_copy = (is_level & (4 * late < ridge_late[..., None])).any(axis=2) & is_unpredictable
    counts: Indices = np.stack([is_copy, is_unpredictable], axis=1).sum(axis=2, keepdims=True)
    return counts


def _compute_fraction(name: str, counts: Indices) -> Statistic:
    """Return the fraction of persons who were counted. It is significant from three persons."""
    found, possible = counts.sum(axis=0)
    return Statistic(name, found / possible.clip(1), np.where(found > 2, np.inf, 0))
