"""Lists the windows of a custom dataset whose files hold windows and not recordings."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.benchmark import SPLITS, Split
from motionboard.evaluator.custom.config import ConfigError
from motionboard.evaluator.custom.dataset import (
    DatasetFiles,
    DatasetWindows,
    check_persons,
    check_test_window_count,
    resolve_private_recordings,
)
from motionboard.evaluator.custom.sources import RecordingSource, read_source
from motionboard.evaluator.custom.validation import MotionChecker
from motionboard.evaluator.custom.window_cutting import cut_windows, to_input_axes
from motionboard.evaluator.custom.window_files import WindowFile, read_window_file
from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.importing import window_overlaps, writer
from motionboard.evaluator.importing.duplicates import hash_poses
from motionboard.evaluator.importing.notes import Note
from motionboard.evaluator.importing.sealing import compute_sealed_stride
from motionboard.evaluator.protocol import Flags, Floats, Indices, Protocol

# A window continues another if its first pose is within this many steps of the other's last pose,
# or within this share of the mean distance between that pose and the others of its future.
_CONTINUATION_STEPS, _CONTINUATION_SHARE = 3, 0.5


@dataclass(frozen=True, eq=False)
class _LocatedFile:
    file: WindowFile
    split: Split
    hashes: Indices
    """The hash of each pose: (windows, persons, stored frames)."""
    recordings: list[str]
    starts: list[int]
    """The first frame of each window in its recording, at the protocol's frame rate."""


def read_ready_cut(dataset: DatasetFiles, private: Collection[str], note: Note) -> DatasetWindows:
    config, protocol, assignment = dataset.config, dataset.protocol, dataset.assignment
    for key in "windows.test_stride", "windows.training_stride":
        if key in config:
            raise ConfigError(f"{key} does not apply, since recordings.ready_cut is true.")
    load_array = lru_cache(maxsize=1)(_load_source)
    scenes: dict[str, list[WindowFile]] = {}
    for scene, names in assignment.scenes.items():
        sources = (read_source(name, dataset.files[name], dataset.format.array) for name in names)
        files = [read_window_file(s, dataset.format, protocol, load_array, note) for s in sources]
        test = [file for file in files if assignment.splits[file.source.name] == "test"]
        if not test:
            raise ConfigError(f"split.test gives the scene {scene} no file. Expected one or more.")
        check_persons(protocol, scene, [*test, *files])
        _check_stated_recordings(test, files)
        scenes[scene] = files
    checker = MotionChecker(protocol, dataset.format)
    hashes = {f: _check_and_hash(checker, f) for files in scenes.values() for f in files}
    checker.report_orientation(note)
    located = {
        file: _locate_windows(protocol, file, assignment.splits[file.source.name], values)
        for file, values in hashes.items()
    }
    test_files = [item for item in located.values() if item.split == "test"]
    _check_test_duplicates(test_files)
    _check_training_duplicates(test_files, [i for i in located.values() if i.split != "test"])
    selected = _select_sealed_windows(protocol, test_files, note) if dataset.sealed else {}

    windows: dict[str, dict[Split, list[writer.Window]]] = {}
    file_by_recording = {name: item.file for item in located.values() for name in item.recordings}
    for scene, files in scenes.items():
        splits = windows[scene] = {split: [] for split in SPLITS}
        for item in map(located.__getitem__, files):
            splits[item.split] += _list_windows(protocol, item, selected.get(item.file.source.name))
        if not splits["test"]:
            raise Refusal(
                f"Every test window of the scene {scene} repeats motion of another scene, so it "
                "cannot be sealed. Remove the scene, or import with --no-sealed."
            )
        if "split.validation" not in config:
            recordings = list(dict.fromkeys(window.recording for window in splits["train"]))
            held_out = set(writer.select_validation_recordings(recordings))
            splits["validation"] = [w for w in splits["train"] if w.recording in held_out]
            splits["train"] = [w for w in splits["train"] if w.recording not in held_out]
    test_names = {s: [w.recording for w in splits["test"]] for s, splits in windows.items()}
    count = sum(map(len, test_names.values()))
    check_test_window_count(protocol, count, key="split.test", fix="save fewer")
    by_key = {
        name
        for names in test_names.values()
        for name in names
        if file_by_recording[name].source.name in assignment.private
    }
    private_names = resolve_private_recordings(test_names, [*sorted(by_key), *private])

    def iter_motion(items: Sequence[writer.Window]) -> Iterator[tuple[str, Floats]]:
        for window in items:
            motion = _load_rows(file_by_recording[window.recording], np.array([window.row]))
            yield window.id, motion[0]

    def list_all(split: Split) -> list[writer.Window]:
        return [window for splits in windows.values() for window in splits[split]]

    public = [window for window in list_all("test") if window.recording not in private_names]
    return DatasetWindows(
        windows,
        persons={scene: files[0].persons for scene, files in scenes.items()},
        private=private_names,
        first_poses=np.concatenate([motion[:, 0].copy() for _, motion in iter_motion(public)]),
        iter_hidden_motion=lambda items: (motion for _, motion in iter_motion(items)),
        training_motion=(
            (name, to_input_axes(protocol, motion))
            for name, motion in iter_motion(list_all("train"))
        ),
    )


def _load_source(source: RecordingSource) -> NDArray[Any]:
    return source.load()


def _check_stated_recordings(test: Sequence[WindowFile], files: Sequence[WindowFile]) -> None:
    """Refuse a test recording that two of a scene's `files` name."""
    names = {f: set(f.recordings.tolist()) for f in files if f.recordings is not None}
    for file in (file for file in test if file in names):
        for other in (other for other in names if other is not file):
            if shared := sorted(names[file] & names[other]):
                raise Refusal.from_mismatch(
                    f"{file.source.file.name} and {other.source.file.name} both have windows of "
                    f"the recording {format_list(shared)}",
                    expected="all windows of a test recording in one file",
                    fix="Split the data by recording, or give different recordings different names",
                )


def _check_and_hash(checker: MotionChecker, file: WindowFile) -> Indices:
    hashes = []
    for rows, windows in file.iter_blocks():
        checker.check_windows(file.source.file.name, windows, int(rows[0]))
        hashes.append(hash_poses(windows))
    return np.concatenate(hashes)


def _locate_windows(
    protocol: Protocol, file: WindowFile, split: Split, hashes: Indices
) -> _LocatedFile:
    """Find the recording and start of each window, where `file` does not state them."""
    name, stride = file.source.name, file.format.frame_stride
    sealed_stride = compute_sealed_stride(protocol)
    stated = np.zeros(len(file), int) if file.recordings is None else file.recordings
    chains, starts = np.arange(len(file)), np.zeros(len(file), np.intp)
    if file.starts is not None:
        starts = file.starts
    elif split == "test" or file.recordings is None:
        for rows in map(np.flatnonzero, (stated == value for value in np.unique(stated))):
            chains[rows], starts[rows] = _chain_rows(protocol, file, rows, hashes[rows], split)
    if file.recordings is not None:
        recordings = [f"{name}/{recording}" for recording in file.recordings.tolist()]
    else:
        # Test windows that nothing links may still share a recording, so they count as one.
        sizes = np.bincount(chains)
        is_named = (sizes[chains] > 1) | (split != "test")
        recordings = [f"{name}/{c}" if n else name for c, n in zip(chains, is_named, strict=True)]
    if split != "test":
        # With these starts, no reader of the split joins windows, which may be rotated apart.
        starts = np.arange(len(file)) * sealed_stride * stride
    elif file.starts is None:
        starts = _separate_chains(recordings, chains, starts, sealed_stride * stride)
    return _LocatedFile(file, split, hashes, recordings, (starts // stride).tolist())


def _chain_rows(
    protocol: Protocol, file: WindowFile, rows: Indices, hashes: Indices, split: Split
) -> tuple[Indices, Indices]:
    """Return the chain and the stored start in it of each of `rows`, whose poses have `hashes`."""
    links = window_overlaps.find_overlaps(window_overlaps.hash_runs(hashes.sum(axis=1)))
    chains, starts = window_overlaps.chain_windows(len(rows), links)
    if split == "test":
        order = np.lexsort((starts, chains))
        bounds = np.flatnonzero(np.diff(chains[order], prepend=-1, append=-1))
        heads, tails = order[bounds[:-1]], order[bounds[1:] - 1]
        first_poses = np.array([_load_poses(protocol, file, row)[0].copy() for row in rows[heads]])
        last_poses, limits = np.empty_like(first_poses), np.empty(len(tails))
        for index, row in enumerate(rows[tails]):
            future = _load_poses(protocol, file, row)[protocol.observed :]
            distances, last_poses[index] = np.linalg.norm(future - future[-1], axis=1), future[-1]
            limits[index] = max(
                _CONTINUATION_STEPS * distances[-2], _CONTINUATION_SHARE * distances.mean()
            )
        pairs = window_overlaps.find_continuations(last_poses, first_poses, limits)
        links += [(int(tails[first]), int(heads[second]), file.frames) for first, second in pairs]
        chains, starts = window_overlaps.chain_windows(len(rows), links)
    return rows[chains], starts


def _load_poses(protocol: Protocol, file: WindowFile, row: int) -> Floats:
    """Return the root-relative poses of one window, with shape (frames, coordinates)."""
    motion = _load_rows(file, np.array([row]))[0].swapaxes(0, 1)
    return np.reshape(motion - motion[:, :, protocol.skeleton.root, None], (len(motion), -1))


def _separate_chains(
    recordings: Sequence[str], chains: Indices, starts: Indices, stride: int
) -> Indices:
    """Shift `starts`, so that a recording's chains begin `stride` after the previous last start."""
    last_starts, shifts = np.zeros_like(starts), np.zeros_like(starts)
    np.maximum.at(last_starts, chains, starts)
    next_starts = Counter[str]()
    for chain in np.unique(chains).tolist():
        shifts[chain] = next_starts[recordings[chain]]
        next_starts[recordings[chain]] += last_starts[chain] + stride
    return starts + shifts[chains]


def _check_test_duplicates(files: Sequence[_LocatedFile]) -> None:
    """Refuse motion of all persons that two test recordings share, and so both would score."""
    names, owners = np.unique([r for item in files for r in item.recordings], return_inverse=True)
    frame_count = min(item.file.frames for item in files)
    frame_hashes = np.concatenate([item.hashes.sum(axis=1)[:, :frame_count] for item in files])
    runs = window_overlaps.hash_runs(frame_hashes)
    labels = [f"window {n} of {i.file.source.file.name}" for i in files for n in range(len(i.file))]
    for first, second, _ in window_overlaps.find_overlaps(runs):
        if owners[first] != owners[second]:
            raise Refusal.from_mismatch(
                f"The same motion is in {labels[first]} and in {labels[second]}, which are of the "
                f"recordings {names[owners[first]]} and {names[owners[second]]}",
                expected="each test motion in one recording",
                fix="Put overlapping windows in one file, under one recording's name",
            )


def _check_training_duplicates(
    test: Sequence[_LocatedFile], others: Sequence[_LocatedFile]
) -> None:
    """Refuse a training or validation window in which any person repeats test motion."""
    for item in test:
        runs = np.setdiff1d(window_overlaps.hash_runs(item.hashes), window_overlaps.STATIC_RUN)
        for other in others:
            is_shared = np.isin(window_overlaps.hash_runs(other.hashes), runs).any(axis=(1, 2))
            if len(rows := np.flatnonzero(is_shared)):
                raise Refusal.from_mismatch(
                    f"{other.file.source.file.name} repeats test motion of "
                    f"{item.file.source.file.name}, perhaps turned or mirrored, in the windows "
                    f"{format_list(map(str, rows))} (counted from 0)",
                    expected="no test motion in another split",
                    fix="Remove those windows, or split the data by recording",
                )


def _select_sealed_windows(
    protocol: Protocol, files: Sequence[_LocatedFile], note: Note
) -> dict[str, Flags]:
    """Return, by file, whether each window is kept. No two kept windows are within a future."""
    stride, is_separate = compute_sealed_stride(protocol), {}
    by_name = {item.file.source.name: item for item in files}
    for name, item in by_name.items():
        is_separate[name], next_starts = np.zeros(len(item.file), bool), Counter[str]()
        for row in np.argsort(item.starts, kind="stable"):
            if item.starts[row] >= next_starts[item.recordings[row]]:
                is_separate[name][row] = True
                next_starts[item.recordings[row]] = item.starts[row] + stride
    # One person's motion may also recur beside other persons.
    selected = window_overlaps.select_disjoint_windows(
        {name: item.hashes for name, item in by_name.items()},
        is_separate,
        dict.fromkeys(by_name, protocol.future * files[0].file.format.frame_stride),
    )
    for name, flags in selected.items():
        if not flags.all():
            note(
                f"Sealing keeps {flags.sum():,} of the {len(flags):,} windows of "
                f"{by_name[name].file.source.file.name}. The others overlap those or follow them "
                "closely. --no-sealed keeps all."
            )
    return selected


def _list_windows(
    protocol: Protocol, item: _LocatedFile, is_selected: Flags | None
) -> list[writer.Window]:
    def gather_frames(rows: Indices, frames: Indices) -> Floats:
        return to_input_axes(protocol, _load_rows(item.file, rows)[:, :, frames])

    cut_frames = partial(cut_windows, protocol, gather_frames)
    ids = writer.list_window_ids(zip(item.recordings, item.starts, strict=True))
    return [
        writer.Window(ids[row], item.recordings[row], item.starts[row], cut_frames, row)
        for row in range(len(ids))
        if is_selected is None or is_selected[row]
    ]


def _load_rows(file: WindowFile, rows: Indices) -> Floats:
    """Return (windows, persons, frames, joints, 3) at the protocol's frame rate."""
    return file.load_windows(rows)[:, :, :: file.format.frame_stride]
