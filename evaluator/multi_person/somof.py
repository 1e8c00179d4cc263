"""Reads the 3DPW windows of the SoMoF challenge, which are ready-cut JSON arrays with y up."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.benchmark import Split
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.importing.clip_preset import ImportContext
from motionboard.evaluator.importing.clips import Clip
from motionboard.evaluator.importing.source_files import find_source_files
from motionboard.evaluator.importing.writer import select_validation_recordings
from motionboard.evaluator.multi_person.protocols import SOMOF
from motionboard.evaluator.multi_person.ready_cut import convert_windows
from motionboard.evaluator.protocol import Floats

_SCENE = "3dpw"
_PERSON_COUNT = 2
_WINDOW_FRAMES = SOMOF.observed + SOMOF.future
_IMAGES_PER_FRAME = 2
# Each split's name in the files, and its official window count.
_SPLITS: dict[Split, tuple[str, int]] = {
    "test": ("test", 85),
    "train": ("train", 221),
    "validation": ("valid", 36),
}
_ANSWERS_FILE = "test_in.json"
_FILE_NAME = re.compile(r"/(3dpw_(train|valid|test)_(in|out|frames_in)|test_in)\.json$")
_IMAGE_NAME = re.compile(r"([\w.-]{1,100})[/\\]image_(\d{1,9})\.\w+$", re.ASCII)
_EXPECTED_LAYOUT = f"the challenge's files, such as 3dpw_train_in.json, and {_ANSWERS_FILE}"
_FIX = "Download the file again"


def read_clips(directory: Path, context: ImportContext, *, removes_drift: bool) -> Iterator[Clip]:
    """Yield one clip for each window. With `removes_drift`, subtract its mean velocity."""
    files = find_source_files(directory, _parse_name, expected=_EXPECTED_LAYOUT, note=context.note)
    clips: dict[Split, list[Clip]] = {}
    mismatches = []
    for split, (name, official_count) in context.track_progress(_SPLITS.items()):
        windows = _read_test_windows(files) if split == "test" else _read_split(files, name)
        if len(windows) != official_count:
            mismatches.append(f"it has {len(windows)} {split} windows instead of {official_count}")
        if frames_file := files.get(frames_name := f"3dpw_{name}_frames_in.json"):
            sources = _read_sources(frames_file, len(windows))
        else:
            # As one recording of abutting windows, they are sealed and get no interval.
            sources = [(name, index * _WINDOW_FRAMES) for index in range(len(windows))]
            mismatches.append(f"{frames_name} is missing")
        if removes_drift:
            windows = _remove_drift(windows, SOMOF.observed if context.sealed else _WINDOW_FRAMES)
        clips[split] = [
            Clip(recording, split, window, [0], _SCENE, first_frame=first_frame)
            for window, (recording, first_frame) in zip(windows, sources, strict=True)
        ]
    context.check_completeness(mismatches)
    if not clips["validation"]:
        clips["train"] = _hold_out_validation(clips["train"])
    for split_clips in clips.values():
        yield from split_clips


def _parse_name(path: str) -> str | None:
    match = _FILE_NAME.search(path.lower().replace("3dpw_val_", "3dpw_valid_"))
    return f"{match[1]}.json" if match else None


def _read_test_windows(files: dict[str, NamedFile]) -> Floats:
    """Return the windows with their answers, which the challenge's own files lack."""
    inputs_file = files.get("3dpw_test_in.json")
    if _ANSWERS_FILE not in files:
        if "3dpw_test_out.json" in files:
            return _read_split(files, "test")
        raise Refusal.from_mismatch(
            "The test split has no answers, which the challenge did not publish",
            expected=f"{_ANSWERS_FILE}, with all {_WINDOW_FRAMES} frames of each window",
            fix=f"Add data/{_ANSWERS_FILE} from github.com/MediaBrain-SJTU/JRTransformer",
        )
    windows = _read_windows(files[_ANSWERS_FILE], _WINDOW_FRAMES)
    if inputs_file:
        inputs, observed = (
            _read_windows(inputs_file, SOMOF.observed),
            windows[:, :, : SOMOF.observed],
        )
        if inputs.shape != observed.shape or np.abs(inputs - observed).max() > 1e-4:
            raise Refusal.from_mismatch(
                f"The windows of {files[_ANSWERS_FILE].name} do not begin with those of "
                f"{inputs_file.name}",
                expected="the same windows in the same order",
                fix="Download both files again",
            )
    return windows


def _read_split(files: dict[str, NamedFile], name: str) -> Floats:
    """Return the windows of the split `name`, or none if it has neither inputs nor answers."""
    names = f"3dpw_{name}_in.json", f"3dpw_{name}_out.json"
    missing = [file_name for file_name in names if file_name not in files]
    if len(missing) == len(names):
        return np.empty((0, _PERSON_COUNT, _WINDOW_FRAMES, SOMOF.joints, 3))
    if missing:
        raise Refusal.from_mismatch(
            f"{missing[0]} is missing", expected=" and ".join(names), fix="Add it, or remove both"
        )
    observed = _read_windows(files[names[0]], SOMOF.observed)
    future = _read_windows(files[names[1]], SOMOF.future)
    if len(observed) != len(future):
        raise Refusal.from_mismatch(
            f"{files[names[1]].name} has {len(future)} windows",
            expected=f"{len(observed)}, as in {files[names[0]].name}",
            fix=_FIX,
        )
    return np.concatenate([observed, future], axis=2)


def _read_json_array(file: NamedFile, dtype: type) -> NDArray[Any]:
    try:
        return np.array(json.loads(file.path.read_bytes()), dtype)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise Refusal.from_mismatch(
            f"{file.name} cannot be read ({error!s:.100})",
            expected="JSON lists of equal length, nested as an array",
            fix=_FIX,
        ) from None


def _read_windows(file: NamedFile, frame_count: int) -> Floats:
    shape = _PERSON_COUNT, frame_count, SOMOF.joints
    return convert_windows(file.name, _read_json_array(file, float), shape)


def _read_sources(file: NamedFile, window_count: int) -> list[tuple[str, int]]:
    """Return each window's recording and first frame, from the names of its images."""
    images = _read_json_array(file, str)
    matches = [_IMAGE_NAME.search(name) for name in images[:, :1].flat] if images.ndim == 2 else []
    sources = [(match[1], int(match[2]) // _IMAGES_PER_FRAME) for match in matches if match]
    if window_count and not len(matches) == len(sources) == window_count:
        raise Refusal.from_mismatch(
            f"{file.name} names the images of {len(sources)} windows",
            expected=f"{window_count} lists of names such as courtyard_hug_00/image_00020.jpg",
            fix=_FIX,
        )
    return sources[:window_count]


def _remove_drift(windows: Floats, frame_count: int) -> Floats:
    """Subtract from each window the mean velocity of its first `frame_count` frames."""
    centroids = windows.mean(axis=(1, 3), keepdims=True)
    velocity = (centroids[:, :, [frame_count - 1]] - centroids[:, :, [0]]) / (frame_count - 1)
    shifted: Floats = windows - velocity * np.arange(_WINDOW_FRAMES)[:, None, None]
    return shifted


def _hold_out_validation(clips: list[Clip]) -> list[Clip]:
    """Assign whole recordings to validation, or single windows if there is only one recording."""
    recordings = select_validation_recordings(list(dict.fromkeys(c.recording for c in clips)))
    selected = [c for c in clips if c.recording in recordings] or select_validation_recordings(
        clips
    )
    return [replace(clip, split="validation") if clip in selected else clip for clip in clips]
