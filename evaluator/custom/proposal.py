"""Proposes the description of a directory of recordings, from the files alone."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from motionboard.evaluator.custom import sources
from motionboard.evaluator.custom.config import ConfigError
from motionboard.evaluator.custom.skeleton_proposal import (
    PoseSample,
    propose_skeleton,
    sample_poses,
)
from motionboard.evaluator.custom.sources import RecordingSource
from motionboard.evaluator.errors import NotFound, Refusal, format_list
from motionboard.evaluator.formats.npy import NamedFile, is_metadata_file
from motionboard.evaluator.geometry import subsample_evenly
from motionboard.evaluator.importing.notes import Note, report_skipped
from motionboard.evaluator.mocap.capture import METRES_PER_UNIT
from motionboard.evaluator.protocol import Floats

_DEFAULT_RATE = 30
_RATES = 25, 30
# The diagonal of a person's bounding box. No two units fit the same files.
_BODY_SIZE_RANGE_M, _TYPICAL_BODY_SIZE_M = (1.0, 2.5), 1.75
# CMU's skeleton has this joint, and its lengths are in inches times 0.45.
_CMU_JOINT, _CMU_METRES_PER_UNIT = "LHipJoint", 0.056444
_WINDOW_SECONDS = (1, 1), (0.4, 1), (0.4, 0.4), (0.2, 0.2)
_TEST_SHARE, _MIN_TEST_RECORDINGS = 0.2, 3
_MAX_POSES = 200


@dataclass(frozen=True)
class Proposal:
    description: dict[str, Any]
    """The document of a TOML file that lies in the directory."""
    notes: list[str]
    """Sentences on what was guessed or ignored."""
    recordings: dict[str, float]
    """The duration in seconds of each recording that the description uses."""


def propose_description(directory: Path) -> Proposal:
    """Read each recording under `directory` once, and propose how to import them."""
    if not directory.is_dir():
        raise NotFound(f"There is no directory {directory}.")
    notes: list[str] = []
    note = notes.append
    descriptions = list(directory.glob("*.toml"))
    files = sources.find_files(directory, _propose_format(directory), note, descriptions)
    first_file = next(iter(files.values()))
    table: dict[str, Any] = {"format": sources.get_format_name(first_file)}
    if table["format"] in ("numpy", "matlab"):
        table |= _propose_array(first_file, note)
    samples = _select_compatible(_read_samples(files, table, note), note)
    pooled = _pool_samples(samples)
    skeleton = propose_skeleton(pooled)
    _describe_skeleton(pooled, skeleton, note)
    poses = pooled.poses[:, [pooled.joints.index(name) for name in skeleton["joints"]]]
    table |= _propose_units(list(samples), poses, _CMU_JOINT in pooled.joints, note)
    table["up"] = _propose_up_axis(poses, skeleton, note)
    rates = Counter(source.frame_rate or _DEFAULT_RATE for source in samples)
    if not all(source.frame_rate for source in samples):
        table["frame_rate"] = rates.most_common(1)[0][0]
        note(f"Not every file states its frame rate. Check the guess of {table['frame_rate']:g}.")
    slowest = round(min(rates))
    rate = next((r for r in _RATES if slowest % r == 0), max(2, min(slowest, _RATES[0])))
    stated_rate: float | None = table.get("frame_rate")
    durations = {
        source.name: (sample.frames - 1) / (stated_rate or source.frame_rate or _DEFAULT_RATE)
        for source, sample in samples.items()
    }
    windows = _propose_windows(float(np.median(list(durations.values()))), rate)
    window_s = (windows["observed"] + windows["future"]) / rate
    usable = {name: seconds for name, seconds in durations.items() if seconds >= window_s}
    if not usable:
        raise Refusal(f"No recording is as long as the shortest window, {window_s:g} s.")
    report_skipped(
        note, "too short for a window", (files[n].name for n in durations.keys() - usable)
    )
    scenes: dict[str, list[str]] = {}
    for source, sample in samples.items():
        if source.name in usable:
            scenes.setdefault(f"persons_{sample.persons}", []).append(source.name)
    split = _propose_split(list(scenes.values()), note)
    if ignored := [name for name in files if name not in usable]:
        split["ignore"] = ignored
    description = {
        "protocol": "single-person" if list(scenes) == ["persons_1"] else "multi-person",
        "frame_rate": rate,
        "recordings": table,
        "skeleton": skeleton,
        "windows": windows,
        **({"scenes": scenes} if len(scenes) > 1 else {}),
        "split": split,
    }
    return Proposal(description, notes, usable)


def _propose_format(directory: Path) -> str | None:
    """Return the first format with many files, so that a stray .npz file does not decide."""
    files = (NamedFile(str(path.relative_to(directory)), path) for path in directory.rglob("*"))
    counts = Counter(sources.get_format_name(f) for f in files if not is_metadata_file(f.name))
    most = max(counts[name] for name in sources.SUFFIXES)
    return next((name for name in sources.SUFFIXES if 2 * counts[name] > most), None)


def _propose_array(file: NamedFile, note: Note) -> dict[str, Any]:
    """Return the keys `array` and `axes`, where `file` needs them."""
    arrays = [
        (key, shape) for key, shape, _ in sources.list_arrays(file)[0] if sources.is_matrix(shape)
    ]
    if not arrays:
        return {}
    key, shape = max(arrays, key=lambda array: (len(array[1]) > 2, prod(array[1])))
    table: dict[str, Any] = {}
    if arrays[1:]:
        table["array"] = key
        note(f"The motion is guessed to be {key}, among {format_list(dict(arrays))}.")
    if len(shape) == 3 and min(shape) in (3, 4) and shape[2] != 3:
        order = np.argsort(np.argsort(shape))
        table["axes"] = [("xyz", "joints", "frames")[index] for index in order]
        note(f"The axes of the shape {shape} are guessed to be {format_list(table['axes'])}.")
    return table


def _read_samples(
    files: Mapping[str, NamedFile], table: Mapping[str, Any], note: Note
) -> dict[RecordingSource, PoseSample]:
    """Return the samples of the readable `files`, without copies of an earlier file."""
    samples, errors = {}, []
    originals: dict[bytes, str] = {}
    for name, file in files.items():
        if not file.path.is_file():
            note(f"Ignored: {file.name} is not a regular file.")
            continue
        with file.path.open("rb") as stream:
            original = originals.setdefault(hashlib.file_digest(stream, "sha256").digest(), name)
        if original != name:
            note(f"Ignored: {file.name} is a copy of {files[original].name}.")
            continue
        try:
            if table["format"] in ("numpy", "matlab"):
                source = sources.read_source(name, file, table.get("array"), table.get("axes"))
                samples[source] = sample_poses(source, source.load())
            else:
                source, positions = sources.read_capture(name, file)
                samples[source] = sample_poses(source, positions)
        except (Refusal, ConfigError) as error:
            errors.append(error)
            note(f"Ignored: {error}")
    if not samples:
        raise next(iter(errors), Refusal(f"None of {format_list(files)} is a regular file."))
    return samples


def _select_compatible(
    samples: Mapping[RecordingSource, PoseSample], note: Note
) -> dict[RecordingSource, PoseSample]:
    """Return the samples that have the usual joints, reduced to those joints."""
    usual = Counter(sample.joints for sample in samples.values()).most_common(1)[0][0]
    reference = next(sample for sample in samples.values() if sample.joints == usual)
    if reference.has_names and not reference.parents:
        # Markers differ between trials, so those of nearly all similar trials are kept.
        similar = [
            s.joints for s in samples.values() if 2 * len({*s.joints} & {*usual}) > len(usual)
        ]
        counts = Counter(name for joints in similar for name in joints)
        shared = tuple(name for name in usual if counts[name] >= 0.9 * len(similar))
        usual = shared if shared[1:] else usual
    compatible = {
        source: replace(
            sample,
            poses=sample.poses[:, [sample.joints.index(name) for name in usual]],
            joints=usual,
            parents=reference.parents,
        )
        for source, sample in samples.items()
        if sample.joints == usual or (sample.has_names and set(sample.joints) >= set(usual))
    }
    others = (source.file.name for source in samples if source not in compatible)
    report_skipped(note, "other joints than most files", others)
    return compatible


def _pool_samples(samples: Mapping[RecordingSource, PoseSample]) -> PoseSample:
    """Return poses of all `samples`, in the units of the first."""
    scales = [METRES_PER_UNIT[source.units or "m"] for source in samples]
    if not all(source.units for source in samples):
        scales = [1] * len(scales)
    poses = [s.poses * scale / scales[0] for s, scale in zip(samples.values(), scales, strict=True)]
    first = next(iter(samples.values()))
    return replace(first, poses=subsample_evenly(np.concatenate(poses), _MAX_POSES))


def _describe_skeleton(sample: PoseSample, skeleton: Mapping[str, Any], note: Note) -> None:
    if not sample.parents:
        note("The files have no skeleton. The bones are guessed from the most rigid distances.")
    elif omitted := [name for name in sample.joints if name not in skeleton["joints"]]:
        note(
            f"The skeleton omits {len(omitted)} joints that are fingers, are above the hips in the "
            f"hierarchy or coincide with their parent: {format_list(omitted)}."
        )


def _propose_units(
    recordings: Sequence[RecordingSource], poses: Floats, is_cmu: bool, note: Note
) -> dict[str, Any]:
    size = float(np.median(np.linalg.norm(np.ptp(poses, axis=1), axis=1)))
    if not size > 1e-3:
        raise Refusal(f"The persons are {size:.3g} units tall. Expected positions of a body.")
    candidates: dict[str | float, float] = (
        {_CMU_METRES_PER_UNIT: _CMU_METRES_PER_UNIT} if is_cmu else {}
    )
    candidates |= METRES_PER_UNIT.items()
    low, high = _BODY_SIZE_RANGE_M
    units = next((name for name, scale in candidates.items() if low < size * scale < high), None)
    stated = [source.units for source in recordings]
    if all(stated) and units in (stated[0], None):
        return {"units": stated[0]} if len(set(stated)) == 1 else {}
    if units is None:
        units = float(f"{_TYPICAL_BODY_SIZE_M / size:.3g}")
        note(
            f"No usual unit fits the body size. The guess of {units:g} m per unit makes a person "
            f"{_TYPICAL_BODY_SIZE_M} m from corner to corner. Correct it: it scales all errors."
        )
    else:
        name = f"{units} m, as in CMU's files" if isinstance(units, float) else units
        note(
            f"The unit is guessed to be {name}, so a person is {size * candidates[units]:.2f} m "
            "from corner to corner."
        )
    return {"units": units}


def _propose_up_axis(poses: Floats, skeleton: Mapping[str, Any], note: Note) -> str:
    if "head" in skeleton:
        head, root = (skeleton["joints"].index(skeleton[key]) for key in ("head", "root"))
        direction, reason = (poses[:, head] - poses[:, root]).mean(axis=0), "towards the head"
    else:
        # Quartiles ignore outstretched arms and the markers of a prop.
        low, high = np.percentile(poses, [25, 75], axis=1)
        direction, reason = np.median(high - low, axis=0), "the body's longest extent"
    axis = int(np.abs(direction).argmax())
    up = ("-" if direction[axis] < 0 else "") + "xyz"[axis]
    note(f"The up axis is guessed to be {up}, which is {reason}.")
    return up


def _propose_windows(median_s: float, rate: int) -> dict[str, Any]:
    """Return the longest usual window that fits a recording of `median_s` seconds."""
    seconds = next((pair for pair in _WINDOW_SECONDS if sum(pair) <= median_s), _WINDOW_SECONDS[-1])
    observed, future = (max(3, round(part * rate)) for part in seconds)
    frames = {max(1, round(future * share)) for share in (0.2, 0.4, 0.6, 0.8, 1)}
    horizons_ms = [round(1000 * frame / rate) for frame in sorted(frames)]
    return {"observed": observed, "future": future, "horizons_ms": horizons_ms}


def _propose_split(scenes: Sequence[Sequence[str]], note: Note) -> dict[str, list[str]]:
    """Hold out evenly spaced recordings of each scene."""
    test: set[str] = set()
    for names in scenes:
        count = max(1, round(_TEST_SHARE * len(names)), min(_MIN_TEST_RECORDINGS, len(names) // 2))
        test.update(names[(index + 1) * len(names) // count - 1] for index in range(count))
    train = sorted(name for names in scenes for name in names if name not in test)
    note(
        f"{len(test)} of {len(test) + len(train)} recordings are held out for the test. To test on "
        "unseen people, move all recordings of a person to the same split."
    )
    return {"train": train, "test": sorted(test)}
