"""Imports Human3.6M or HumanEva-I: splits recordings, cuts windows and finds their neighbours."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from motionboard.evaluator.benchmark import Benchmark, Origin, Split
from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.importing import sealing, writer
from motionboard.evaluator.importing.duplicates import DuplicateFinder
from motionboard.evaluator.importing.notes import Note
from motionboard.evaluator.partitions import Partitions, select_private_recordings
from motionboard.evaluator.protocol import OVERALL, Floats, Indices, ProgressCallback, Protocol
from motionboard.evaluator.stochastic import MULTIMODAL, neighbours
from motionboard.evaluator.stochastic.presets import VideoPose3dPreset
from motionboard.evaluator.stochastic.recordings import PoseRecording, load_recordings
from motionboard.evaluator.stochastic.training_recordings import save_training_recordings


def import_videopose3d(
    dataset: VideoPose3dPreset,
    path: Path,
    home: Path,
    name: str,
    *,
    origin: Origin = "own",
    sealed: bool | None = None,
    private: Collection[str] = (),
    progress: ProgressCallback = lambda done, total: None,
    note: Note = lambda text: None,
) -> Benchmark:
    writer.check_name(name)
    protocol, recordings = dataset.protocol, load_recordings(dataset, path, note)
    test = [recording for recording in recordings if recording.subject in dataset.test_subjects]
    mismatches = _list_official_mismatches(dataset, recordings)
    if origin == "official" and mismatches:
        expected_counts = (
            f"{count:,} from {name}" for name, count in dataset.test_subjects.items()
        )
        raise Refusal.from_mismatch(
            f"This is not the whole official {protocol.dataset}: {format_list(mismatches)}",
            expected=f"every subject, and test windows of {format_list(expected_counts)}",
            fix="Complete the archive, or leave out --official to import it as your own data",
        )
    if origin == "own" and not mismatches:
        sealing.suggest_official(protocol, note)
    sealed = sealing.resolve_sealed(sealed, origin=origin, has_private=bool(private), note=note)
    if not test:
        raise Refusal.from_mismatch(
            f"{path.name} gives no test window",
            expected=f"a test recording of over {protocol.observed + protocol.future} frames",
            fix="Check that the archive is complete",
        )
    remaining = [recording for recording in recordings if recording not in test]
    finder = DuplicateFinder(protocol)
    for recording in *test, *remaining:
        finder.add_recording(
            recording.name, recording.poses[None].astype(np.float64), is_test=recording in test
        )
    finder.report_duplicates(origin, note, fix="Remove one recording of each pair from the archive")
    validation = writer.select_validation_recordings(remaining)
    train = [recording for recording in remaining if recording not in validation]
    stride = sealing.compute_sealed_stride(protocol) if sealed else protocol.observed
    splits: dict[Split, list[writer.Window]] = {
        "test": _list_windows(protocol, test, stride),
        "train": _list_windows(protocol, train, protocol.observed),
        "validation": _list_windows(protocol, validation, protocol.observed),
    }
    if sealed:
        splits["test"] = writer.anonymize_windows(
            splits["test"], (recording.poses for recording in test)
        )
    actions = {recording.name: recording.action for recording in test}
    by_action = {
        action: [r.name for r in test if r.action == action] for action in actions.values()
    }
    private_names = select_private_recordings(private, by_action)
    # The published speeds are those of the whole test split.
    speeds = dataset.published_speeds_mm if origin == "official" and not private_names else {}
    return writer.write_benchmark(
        home,
        name,
        protocol,
        [writer.SceneWindows(OVERALL, OVERALL, 1, splits)],
        partial(
            prepare_directory,
            protocol,
            [actions[w.recording] for w in splits["test"]],
            speeds,
            train,
        ),
        origin=origin,
        sealed=sealed,
        private=private_names,
        progress=progress,
    )


def _list_official_mismatches(
    dataset: VideoPose3dPreset, recordings: Sequence[PoseRecording]
) -> list[str]:
    protocol, counts = dataset.protocol, Counter[str]()
    for recording in recordings:
        counts[recording.subject] += len(_list_windows(protocol, [recording], protocol.observed))
    mismatches = [f"{name} is missing" for name in dataset.training_subjects if not counts[name]]
    mismatches += [
        f"{name} gives {counts[name]:,} windows"
        for name, expected in dataset.test_subjects.items()
        if counts[name] != expected
    ]
    actions = {
        recording.action for recording in recordings if recording.subject in dataset.test_subjects
    }
    unknown = actions - set(dataset.published_speeds_mm or actions)
    return mismatches + [f"it has the action {action}" for action in sorted(unknown)]


def _list_windows(
    protocol: Protocol, recordings: Sequence[PoseRecording], stride: int
) -> list[writer.Window]:
    length = protocol.observed + protocol.future
    return [
        writer.Window(
            f"{recording.name}:{start}", recording.name, start, partial(_cut_windows, recording)
        )
        for recording in recordings
        for start in range(0, len(recording.poses) - length, stride)
    ]


def _cut_windows(recording: PoseRecording, starts: Indices, frames: Indices) -> Floats:
    return recording.poses[np.add.outer(starts, frames)]


def prepare_directory(
    protocol: Protocol,
    actions: list[str],
    published_speeds_mm: dict[str, float],
    train: Sequence[PoseRecording],
    directory: Path,
    partitions: Partitions,
) -> dict[str, dict[str, Any]]:
    """Write the files that scoring and training read, and return each partition's manifest keys."""
    save_training_recordings(directory, train)
    windows = np.load(file := directory / "windows" / f"{OVERALL}.npy", mmap_mode="r")
    by_partition, manifests = {}, {}
    for suffix, partition in partitions.items():
        rows = partition[OVERALL]
        row_actions = np.array(actions)[rows]
        by_action = {name: np.flatnonzero(row_actions == name) for name in sorted(set(actions))}
        observed, future = np.split(windows[rows], [protocol.observed], axis=1)
        partition_references = neighbours.find_references(observed, future, by_action)
        by_partition[suffix] = rows, partition_references
        manifests[suffix] = _build_groups(rows, by_action, partition_references.diversity)
    references = neighbours.merge_references(by_partition)
    references.speeds.update({name: mm / 1000 for name, mm in published_speeds_mm.items()})
    neighbours.save_references(file, references)
    return manifests


def _build_groups(
    windows: Indices, by_action: dict[str, Indices], diversity: Floats
) -> dict[str, Any]:
    """Return one partition's manifest keys. `by_action` and `diversity` index into `windows`."""
    has_neighbours = np.isfinite(diversity)
    overlapping = {MULTIMODAL: np.flatnonzero(has_neighbours), OVERALL: np.arange(len(windows))}
    groups = {name: rows for name, rows in (overlapping | by_action).items() if len(rows)}
    return {
        "groups": {
            name: {
                "scene": OVERALL,
                "windows": windows[rows].tolist(),
                "is_part": name in by_action,
            }
            for name, rows in groups.items()
        },
        "true_motion": {
            name: {"apd@mean": float(np.nanmean(diversity[rows]))}
            if has_neighbours[rows].any()
            else {}
            for name, rows in groups.items()
        },
    }
