"""Lists the windows of a custom dataset whose files each hold one recording."""

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from motionboard.evaluator.benchmark import SPLITS, Split
from motionboard.evaluator.custom.config import Config, ConfigError
from motionboard.evaluator.custom.coverage import Coverage, measure_coverage, report_coverage
from motionboard.evaluator.custom.dataset import (
    DatasetFiles,
    DatasetWindows,
    check_persons,
    check_test_window_count,
    resolve_private_recordings,
)
from motionboard.evaluator.custom.gaps import list_runs, select_starts
from motionboard.evaluator.custom.recordings import Recording, build_recording
from motionboard.evaluator.custom.sources import read_source
from motionboard.evaluator.custom.validation import MotionChecker
from motionboard.evaluator.custom.window_cutting import cut_windows, to_input_axes
from motionboard.evaluator.errors import format_list
from motionboard.evaluator.importing import writer
from motionboard.evaluator.importing.duplicates import DuplicateFinder
from motionboard.evaluator.importing.notes import Note, report_skipped
from motionboard.evaluator.importing.sealing import compute_sealed_stride
from motionboard.evaluator.protocol import Floats, Indices, Protocol

_MAX_STRIDE = 10**6


def read_recordings(dataset: DatasetFiles, private: Collection[str], note: Note) -> DatasetWindows:
    protocol = dataset.protocol
    test_stride, training_stride = _read_strides(dataset.config, protocol, dataset.sealed)
    scenes, coverages, too_short = _read_scenes(dataset, note)
    test, train = ([r for s in scenes.values() for r in s[split]] for split in SPLITS[:2])
    by_key = dataset.assignment.private
    private_names = resolve_private_recordings(
        {scene: [recording.name for recording in s["test"]] for scene, s in scenes.items()},
        [*sorted(by_key - too_short or by_key), *private],
    )

    def list_starts(recording: Recording, split: Split) -> list[int]:
        stride = test_stride if split == "test" else training_stride
        return _list_starts(protocol, coverages[recording], split, stride)

    count = sum(len(list_starts(recording, "test")) for recording in test)
    check_test_window_count(protocol, count, key="windows.test_stride", fix="increase it")

    @lru_cache(maxsize=1)
    def load_motion(recording: Recording) -> Floats:
        return to_input_axes(protocol, recording.load_positions())

    def gather_frames(recording: Recording, starts: Indices, frames: Indices) -> Floats:
        motion = load_motion(recording).take(np.add.outer(starts, frames), axis=-3)
        return np.moveaxis(motion, -4, 0)

    def list_windows(recordings: Sequence[Recording], split: Split) -> list[writer.Window]:
        cutters = {r: partial(cut_windows, protocol, partial(gather_frames, r)) for r in recordings}
        return [
            writer.Window(f"{r.name}:{start}", r.name, start, cutters[r])
            for r in recordings
            for start in list_starts(r, split)
        ]

    def iter_segments(recording: Recording) -> Iterator[Floats]:
        for start, stop in list_runs(coverages[recording].is_complete):
            if stop - start >= _get_window_length(protocol, "train"):
                yield load_motion(recording)[..., start:stop, :, :]

    def iter_hidden_motion(windows: Sequence[writer.Window]) -> Iterator[Floats]:
        names = {window.recording for window in windows}
        return (motion for r in test if r.name in names for motion in iter_segments(r))

    first_poses = [
        np.concatenate(recording.load_positions()[:, list_starts(recording, "test")])
        for recording in test
        if recording.name not in private_names
    ]
    return DatasetWindows(
        {scene: {s: list_windows(r[s], s) for s in SPLITS} for scene, r in scenes.items()},
        persons={scene: splits["test"][0].persons for scene, splits in scenes.items()},
        private=private_names,
        first_poses=np.concatenate(first_poses),
        iter_hidden_motion=iter_hidden_motion,
        training_motion=((r.name, motion) for r in train for motion in iter_segments(r)),
    )


def _read_scenes(
    dataset: DatasetFiles, note: Note
) -> tuple[dict[str, dict[Split, list[Recording]]], dict[Recording, Coverage], set[str]]:
    """Return each scene's recordings by split, their coverage, and the names without a window."""
    protocol, layout, assignment = dataset.protocol, dataset.format, dataset.assignment
    recordings, too_short = {}, set()
    for scene, names in assignment.scenes.items():
        for name in names:
            source = read_source(name, dataset.files[name], layout.array, layout.axes)
            length = _get_window_length(protocol, assignment.splits[name])
            if recording := build_recording(source, layout, protocol, length):
                recordings[name] = recording
            else:
                too_short.add(name)
        members = [recordings[name] for name in names if name in recordings]
        members.sort(key=lambda recording: assignment.splits[recording.name] != "test")
        _check_test_recordings(dataset, scene, members)
        check_persons(protocol, scene, members)
    report_skipped(note, "too short for a window", (dataset.files[n].name for n in too_short))
    coverages = _check_recordings(dataset, list(recordings.values()), note)
    scenes: dict[str, dict[Split, list[Recording]]] = {}
    for scene, names in assignment.scenes.items():
        members = [recordings[name] for name in names if recordings.get(name) in coverages]
        _check_test_recordings(dataset, scene, members)
        splits = scenes[scene] = {
            split: [r for r in members if assignment.splits[r.name] == split] for split in SPLITS
        }
        if "split.validation" not in dataset.config:
            splits["validation"] = list(writer.select_validation_recordings(splits["train"]))
            splits["train"] = [r for r in splits["train"] if r not in splits["validation"]]
    return scenes, coverages, too_short | {n for n, r in recordings.items() if r not in coverages}


def _check_test_recordings(dataset: DatasetFiles, scene: str, members: Sequence[Recording]) -> None:
    if not any(dataset.assignment.splits[recording.name] == "test" for recording in members):
        raise ConfigError(
            f"split.test gives the scene {scene} no window. Expected a test recording of at "
            f"least {_get_window_length(dataset.protocol, 'test')} frames "
            "(windows.observed + windows.future) without a gap over recordings.max_gap_ms."
        )


def _check_recordings(
    dataset: DatasetFiles, recordings: Sequence[Recording], note: Note
) -> dict[Recording, Coverage]:
    """Validate `recordings`, and return the coverage of those that have a window."""
    protocol, splits = dataset.protocol, dataset.assignment.splits
    checker, finder = MotionChecker(protocol, dataset.format), DuplicateFinder(protocol)
    coverages, incomplete = {}, {}
    for recording in sorted(recordings, key=lambda recording: splits[recording.name] != "test"):
        motion, split = recording.load_stored_frames(), splits[recording.name]
        coverage, indices = measure_coverage(recording, motion, protocol.skeleton)
        if not _list_starts(protocol, coverage, split, _MAX_STRIDE):
            incomplete[recording] = coverage
            continue
        coverages[recording] = coverage
        if len(indices) < motion.shape[1]:
            motion = motion[:, indices]
        file = recording.source.file.name
        checker.check_recording(file, motion, layout=recording.format, frame_indices=indices)
        poses = motion - motion[:, :, protocol.skeleton.root, None]
        finder.add_recording(recording.name, poses, is_test=split == "test")
    skipped = [f"{r.source.file.name}{c.describe_worst_joint()}" for r, c in incomplete.items()]
    if not any(splits[recording.name] == "test" for recording in coverages):
        raise ConfigError(
            f"Every window of split.test has a gap over recordings.max_gap_ms: "
            f"{format_list(skipped)}. Leave such joints out of skeleton.joints."
        )
    finder.refuse_duplicates(fix="List one of each pair under split.ignore")
    checker.report_orientation(note)
    report_skipped(note, "every window has a gap", skipped)
    report_coverage(coverages, protocol, note)
    return coverages


def _list_starts(protocol: Protocol, coverage: Coverage, split: Split, stride: int) -> list[int]:
    # An interpolated last observed frame would reveal the future from which it is computed.
    is_allowed = coverage.is_causal[protocol.observed - 1 :] | (split != "test")
    length = _get_window_length(protocol, split)
    return select_starts(coverage.is_complete, length, stride, is_allowed)


def _get_window_length(protocol: Protocol, split: Split) -> int:
    return protocol.observed + (protocol.future if split == "test" else protocol.step)


def _read_strides(config: Config, protocol: Protocol, sealed: bool) -> tuple[int, int]:
    sealed_stride = compute_sealed_stride(protocol)
    default = sealed_stride if sealed else protocol.observed
    test = config.get_frame_count("windows.test_stride", 1, _MAX_STRIDE, default=default)
    if sealed and test < sealed_stride:
        raise config.build_error(
            "windows.test_stride",
            f"at least {sealed_stride}, which leaves a future's length between windows, or "
            "sealed = false with no private recordings",
        )
    default = protocol.family.get_training_stride(protocol)
    return test, config.get_frame_count("windows.training_stride", 1, _MAX_STRIDE, default=default)
