"""Imports MI-Motion: splits its recordings and cuts them into windows."""

from collections.abc import Collection, Iterable
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from motionboard.evaluator import multi_person as mp
from motionboard.evaluator.benchmark import Benchmark, Origin, Split
from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.importing import sealing, writer
from motionboard.evaluator.importing.bone_lengths import check_bone_lengths
from motionboard.evaluator.importing.duplicates import DuplicateFinder
from motionboard.evaluator.importing.notes import Note, report_skipped
from motionboard.evaluator.multi_person import raw_recordings
from motionboard.evaluator.multi_person.presets import MI_MOTION, MiMotionPreset
from motionboard.evaluator.multi_person.spectra import save_spectra
from motionboard.evaluator.partitions import select_private_recordings
from motionboard.evaluator.protocol import Floats, Indices, ProgressCallback

_SELECTED_JOINTS = [joint for joint in range(raw_recordings.RAW_JOINTS) if joint not in (2, 6)]
# Lengths and strides are in raw frames, three for each frame of the protocol.
_RAW_PER_FRAME = mp.MULTI_PERSON.stored_per_frame
_TEST_LENGTH = (mp.OBSERVED_FRAMES + mp.FUTURE_FRAMES) * _RAW_PER_FRAME
_TEST_STRIDE = 75
_SEALED_STRIDE = sealing.compute_sealed_stride(mp.MULTI_PERSON) * _RAW_PER_FRAME
_TRAINING_LENGTH = (mp.OBSERVED_FRAMES + mp.FRAMES_PER_SECOND) * _RAW_PER_FRAME
_TRAINING_STRIDE = 10
# The paper gives 210 recordings in its Table 1 and 217 in its text.
_OFFICIAL_RECORDINGS = range(210, 218)


def import_mi_motion(
    path: Path,
    home: Path,
    name: str,
    *,
    preset: MiMotionPreset = MI_MOTION,
    origin: Origin = "own",
    sealed: bool | None = None,
    private: Collection[str] = (),
    progress: ProgressCallback = lambda done, total: None,
    note: Note = lambda text: None,
) -> Benchmark:
    writer.check_name(name)
    recordings = raw_recordings.find_recordings(path, note)
    mismatches = _list_official_mismatches(preset, recordings)
    if origin == "official" and mismatches:
        raise Refusal.from_mismatch(
            f"This is not the whole official MI-Motion: {format_list(mismatches)}",
            expected="210 to 217 recordings with every test recording, of 3 persons (6 in S4)",
            fix="Complete the download, or leave out --official to import it as your own data",
        )
    if origin == "own" and not mismatches:
        sealing.suggest_official(mp.MULTI_PERSON, note)
    sealed = sealing.resolve_sealed(sealed, origin=origin, has_private=bool(private), note=note)
    scenes = [
        _build_scene_windows(preset, code, members, sealed) for code, members in recordings.items()
    ]
    used = {w.recording for scene in scenes for split in scene.splits.values() for w in split}
    all_recordings = [recording for members in recordings.values() for recording in members]
    too_short = [r.array.name for r in all_recordings if r.name not in used]
    report_skipped(note, "too short for a window", too_short)
    test_names = {recording for scene in scenes for recording in scene.test_recordings}
    _check_motion([r for r in all_recordings if r.name in used], test_names, origin, note)
    return writer.write_benchmark(
        home,
        name,
        mp.MULTI_PERSON,
        scenes,
        partial(save_spectra, mp.MULTI_PERSON),
        origin=origin,
        sealed=sealed,
        private=select_private_recordings(private, {s.name: s.test_recordings for s in scenes}),
        progress=progress,
    )


def _check_motion(
    recordings: list[raw_recordings.Recording], test_names: set[str], origin: Origin, note: Note
) -> None:
    """Check the bone lengths of `recordings`, and that none repeats a test recording."""
    finder = DuplicateFinder(mp.MULTI_PERSON)
    for recording in sorted(recordings, key=lambda item: item.name not in test_names):
        selected = recording.array.load().take(_SELECTED_JOINTS, axis=2)
        motion = np.multiply(selected, raw_recordings.METRES_PER_UNIT, dtype=np.float64)
        check_bone_lengths(
            recording.array.name,
            motion,
            mp.SKELETON,
            mp.MULTI_PERSON.rate * _RAW_PER_FRAME,
            fix="Otherwise check the joint order, or use `import custom` for another skeleton",
        )
        # Motion that is not finite is refused when its windows are cut.
        if np.isfinite(motion).all():
            finder.add_recording(recording.name, motion, is_test=recording.name in test_names)
    finder.report_duplicates(origin, note, fix="Remove one file of each pair")


def _list_official_mismatches(
    preset: MiMotionPreset, recordings: dict[str, list[raw_recordings.Recording]]
) -> list[str]:
    mismatches = []
    count = sum(map(len, recordings.values()))
    if count not in _OFFICIAL_RECORDINGS:
        mismatches.append(f"it has {count} recordings")
    for code, members in recordings.items():
        missing = set(preset.test_numbers.get(code, ())) - {
            recording.number for recording in members
        }
        mismatches += [f"{code}_{number} is missing" for number in sorted(missing)]
        if members and members[0].persons != preset.person_counts[code]:
            mismatches.append(f"{code} has {members[0].persons} persons")
    return mismatches


def _build_scene_windows(
    preset: MiMotionPreset, code: str, recordings: list[raw_recordings.Recording], sealed: bool
) -> writer.SceneWindows:
    test_numbers = preset.test_numbers.get(code)
    test = [r for r in recordings if test_numbers is None or r.number in test_numbers]
    remaining = [r for r in recordings if r not in test and r.frames > _TRAINING_LENGTH]
    validation = writer.select_validation_recordings(remaining)
    train = [recording for recording in remaining if recording not in validation]
    splits: dict[Split, list[writer.Window]] = {
        "test": _list_windows(
            test, _TEST_LENGTH, _SEALED_STRIDE if sealed else _TEST_STRIDE, sealed
        ),
        "train": _list_windows(train, _TRAINING_LENGTH, _TRAINING_STRIDE, sealed),
        "validation": _list_windows(validation, _TRAINING_LENGTH, _TRAINING_STRIDE, sealed),
    }
    if not splits["test"]:
        numbers = (
            f" numbered {format_list(preset.test_numbers[code])}"
            if code in preset.test_numbers
            else ""
        )
        raise Refusal.from_mismatch(
            f"{code} gives no test window",
            expected=f"at least one of its recordings{numbers} to exceed {_TEST_LENGTH} frames",
            fix="Check that the directory is complete",
        )
    if sealed:
        splits["test"] = writer.anonymize_windows(
            splits["test"], (recording.load_positions() for recording in test)
        )
    return writer.SceneWindows(raw_recordings.SCENES[code], code, recordings[0].persons, splits)


def _list_windows(
    recordings: Iterable[raw_recordings.Recording], length: int, stride: int, sealed: bool
) -> list[writer.Window]:
    windows = []
    for recording in recordings:
        name, cut = recording.name, partial(_cut_windows, recording, length, sealed)
        starts = range(0, recording.frames - length, stride)
        windows += [writer.Window(f"{name}:{start}", name, start, cut) for start in starts]
    return windows


def _cut_windows(
    recording: raw_recordings.Recording, length: int, sealed: bool, starts: Indices, frames: Indices
) -> Floats:
    selected, means = _load_recording(recording, sealed)
    centred_on = _RAW_PER_FRAME * np.arange(mp.OBSERVED_FRAMES) if sealed else np.arange(length)
    centres = means.take(np.add.outer(centred_on, starts), axis=0).mean(axis=0)
    centres[:, 2] = 0
    motion = selected.take(np.add.outer(starts, _RAW_PER_FRAME * frames), axis=1).swapaxes(0, 1)
    windows = np.empty(motion.shape, "<f4")
    np.subtract(motion, np.tile(centres, mp.JOINTS)[:, None, None], out=windows)
    return windows.reshape(*motion.shape[:3], mp.JOINTS, 3)


@lru_cache(maxsize=1)
def _load_recording(recording: raw_recordings.Recording, sealed: bool) -> tuple[Floats, Floats]:
    """Return the selected joints' coordinates, and each frame's centroid.

    The centroid is that of the selected joints if `sealed`, and otherwise of all raw joints.
    """
    motion = recording.load_positions()
    selected = np.take(motion, _SELECTED_JOINTS, axis=2)
    joints = selected if sealed else motion
    means = np.einsum("pfjc->fc", joints) / (joints.shape[0] * joints.shape[2])
    return selected.reshape(*selected.shape[:2], -1), means
