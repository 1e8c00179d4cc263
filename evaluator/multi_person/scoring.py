"""Scores deterministic predictions, which are small enough to validate in memory."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from motionboard.evaluator.allocator import allocate_floats, raise_mmap_threshold
from motionboard.evaluator.benchmark import Benchmark, add_overall_mean
from motionboard.evaluator.cpu_limits import get_scoring_thread_count
from motionboard.evaluator.errors import format_list
from motionboard.evaluator.formats.npy import StoredArray
from motionboard.evaluator.leaks.screen import LeakScreen, get_reference
from motionboard.evaluator.multi_person import metrics
from motionboard.evaluator.multi_person.alignment import align_predictions
from motionboard.evaluator.multi_person.anchoring import check_anchoring, prepare_truth
from motionboard.evaluator.multi_person.layout import group_arrays_by_scene
from motionboard.evaluator.multi_person.spectra import get_spectra_path, load_spectra
from motionboard.evaluator.multi_person.window_matching import (
    compute_expected_start,
    is_start_displaced,
)
from motionboard.evaluator.protocol import Floats, ProgressCallback, Protocol, Values
from motionboard.evaluator.results import CUT_OBSERVED, IGNORED, Batch, Result, score_partitions
from motionboard.evaluator.scenes import Scene

STARTS_FAR_AWAY = (
    "The predictions start away from where the inputs end, and were scored as they are"
)
_CENTRING_ADVICE = (
    "If they are centred differently, include their observed frames as SCENE.observed"
)


@dataclass(frozen=True)
class _MeasuredScene:
    scene: Scene
    predicted: Floats
    """The predictions for all windows of `scene`, in both partitions."""
    values: Values
    """The values of each group of `scene`."""
    errors: dict[str, Floats]
    """Each metric's errors, in the order of the inputs."""


def check_headers(benchmark: Benchmark, arrays: Sequence[StoredArray]) -> None:
    group_arrays_by_scene(benchmark, arrays)


def warm_caches(benchmark: Benchmark) -> None:
    """Load what scoring needs of the ground truth. No prediction is checked, so none is refused."""
    for scene in benchmark.scenes.values():
        get_reference(scene)
        prepare_truth(scene)
        compute_expected_start(scene)
        if metrics.list_spectrum_metrics(benchmark.protocol):
            for partition in benchmark.partitions:
                load_spectra(scene, partition.suffix)


def score_arrays(
    benchmark: Benchmark, arrays: Sequence[StoredArray], progress: ProgressCallback
) -> Result:
    layout = group_arrays_by_scene(benchmark, arrays)
    scenes_by_note: dict[str, list[str]] = {}
    is_centring_stated = True

    def align_scenes() -> Iterator[tuple[Scene, Floats]]:
        nonlocal is_centring_stated
        for index, scene_arrays in enumerate(layout.scenes):
            progress(index, len(layout.scenes))
            scene = scene_arrays.predicted.scene
            predicted, notes = align_predictions(benchmark, scene_arrays)
            has_prefix = any(note.startswith(CUT_OBSERVED) for note in notes)
            is_centring_stated &= has_prefix or scene_arrays.observed is not None
            protocol, frames = scene.protocol, predicted.shape[2]
            if metrics.list_spectrum_metrics(protocol) and frames < 2 * protocol.rate:
                notes.append(f"With {frames} future frames there are no ultra-long-term scores")
            for note in notes:
                scenes_by_note.setdefault(note, []).append(scene.name)
            yield scene, predicted

    measured = _screen_and_measure(benchmark, align_scenes(), screened=True)
    if layout.ignored:
        scenes_by_note[IGNORED] = layout.ignored

    def build_result(partition: Benchmark) -> Result:
        displaced = [
            each.scene.name
            for each in measured[partition]
            if is_start_displaced(
                each.scene, each.predicted[:, :, 0], partition.partition_rows[each.scene]
            )
        ]
        has_advice = benchmark.protocol.family.has_persons_axis and not is_centring_stated
        note = f"{STARTS_FAR_AWAY}. {_CENTRING_ADVICE}" if has_advice else STARTS_FAR_AWAY
        distance_note = {note: displaced} if displaced else {}
        return _build_result(partition, measured[partition], scenes_by_note | distance_note)

    return score_partitions(benchmark, build_result)


def score_batches(benchmark: Benchmark, batches: Iterable[Batch], *, screened: bool) -> Result:
    collected: dict[Scene, Floats] = {}
    for scene, indices, predicted in batches:
        if scene not in collected:
            collected[scene] = allocate_floats((len(scene), *predicted.shape[1:]))
        collected[scene][indices] = predicted
    scenes = [(s, collected[s]) for s in benchmark.scenes.values() if s in collected]
    measured = _screen_and_measure(benchmark, scenes, screened=screened)
    return score_partitions(
        benchmark, lambda partition: _build_result(partition, measured[partition], {})
    )


def compute_joint_errors_mm(predicted: Floats, future: Floats, protocol: Protocol) -> Floats:
    """Return each joint's distance, averaged over persons and horizons: (windows, joints)."""
    frames, future = protocol.horizon_frames, protocol.to_full_skeleton(future)
    offsets = predicted[:, :, frames].astype(np.float64) - future[:, :, frames]
    errors: Floats = 1000 * np.sqrt(np.einsum("...c,...c", offsets, offsets)).mean(axis=(1, 2))
    return errors


def compute_validation_errors_mm(predicted: Floats, future: Floats, protocol: Protocol) -> Floats:
    metric = protocol.ranking.metric
    errors = metrics.compute_pose_errors(
        protocol.to_full_skeleton(predicted), protocol.to_full_skeleton(future), protocol
    )
    means: Floats = errors[metric.name].mean(axis=1) * metrics.MILLIMETRES_PER_UNIT[metric.unit]
    return means


def find_best_sample(predicted: Floats, future: Floats) -> None:
    return None


def list_reference_files(benchmark: Benchmark) -> list[Path]:
    return [
        get_spectra_path(scene.file, partition.suffix)
        for partition in benchmark.partitions
        for scene in benchmark.scenes.values()
        if metrics.list_spectrum_metrics(benchmark.protocol)
    ]


def _screen_and_measure(
    benchmark: Benchmark, scenes: Iterable[tuple[Scene, Floats]], *, screened: bool
) -> dict[Benchmark, list[_MeasuredScene]]:
    """Return the measurements of each partition, or raise `LeakRefusal`.

    Other threads screen each of `scenes` while the next one is produced, and then compute the
    metrics while this thread tests the screen's statistics.
    """
    raise_mmap_threshold()
    # Validation futures are given to everyone, so there is nothing to screen for.
    screen = LeakScreen(benchmark) if screened and benchmark.split == "test" else None
    predictions, screenings = {}, []
    with ThreadPoolExecutor(get_scoring_thread_count()) as pool:
        for scene, predicted in scenes:
            predictions[scene] = predicted
            if screen:
                screenings.append(pool.submit(screen.add, scene, np.arange(len(scene)), predicted))
        pending = {
            partition: [pool.submit(_measure_scene, partition, *i) for i in predictions.items()]
            for partition in benchmark.partitions
        }
        if screen:
            check_anchoring(predictions)
            for screening in screenings:
                screening.result()
            screen.check()
    return {partition: [f.result() for f in futures] for partition, futures in pending.items()}


def _build_result(
    benchmark: Benchmark, measured: list[_MeasuredScene], scenes_by_note: dict[str, list[str]]
) -> Result:
    values: Values = {}
    window_errors: dict[str, Floats] = {}
    viewer_predictions: dict[Scene, Floats] = {}
    for each in measured:
        scene = each.scene
        values |= each.values
        window_errors |= {f"{scene.name}.{metric}": rows for metric, rows in each.errors.items()}
        viewer_predictions[scene] = each.predicted[benchmark.get_viewer_rows(scene)]
    if missing := [name for name, s in benchmark.scenes.items() if s not in viewer_predictions]:
        scenes_by_note["There is no overall score, since some scenes have no predictions"] = missing
    notes = [f"{note} ({format_list(names)})." for note, names in scenes_by_note.items()]
    values = add_overall_mean(values, len(benchmark.groups))
    return Result(benchmark, values, window_errors, notes, viewer_predictions)


def _measure_scene(benchmark: Benchmark, scene: Scene, all_predicted: Floats) -> _MeasuredScene:
    """Measure the windows of `all_predicted` that are in the partition `benchmark`."""
    predicted = all_predicted[benchmark.partition_rows[scene]]
    protocol = benchmark.protocol
    errors = metrics.compute_pose_errors(
        predicted, scene.future_by_person[benchmark.partition_rows[scene]], protocol
    )
    # A validation window near the end of its recording has no ultra-long-term ground truth.
    errors = {
        name: benchmark.scatter_to_input_order(scene, rows)
        for name, rows in errors.items()
        if not np.isnan(rows).all(axis=0).any()
    }
    has_full_future = scene.has_full_future[benchmark.partition_rows[scene]]
    values = {
        name: {
            column.key: float(mean)
            for metric in protocol.metrics
            if metric.name in errors
            for column, mean in zip(
                metric.list_columns(),
                np.nanmean(errors[metric.name][group.windows], 0),
                strict=True,
            )
        }
        for name, group in benchmark.groups.items()
        if group.scene is scene
    }
    second = metrics.select_ultra_long_frames(predicted, protocol)
    if second is not None and has_full_future.any():
        second = second if has_full_future.all() else second[has_full_future]
        reference = load_spectra(scene, benchmark.suffix)
        values[scene.name] |= metrics.compute_spectrum_scores(second, reference, protocol)
    return _MeasuredScene(scene, all_predicted, values, errors)
