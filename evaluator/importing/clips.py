"""Imports a dataset from its clips of motion, as a benchmark that stores each frame once."""

import hashlib
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from motionboard.evaluator.benchmark import (
    PACKED_FORMAT_VERSION,
    SPLITS,
    Benchmark,
    Origin,
    Split,
    get_download_name,
)
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.importing import sealing, writer
from motionboard.evaluator.importing.duplicates import DuplicateFinder
from motionboard.evaluator.importing.notes import Note
from motionboard.evaluator.importing.packing import ScenePacker
from motionboard.evaluator.partitions import (
    build_group_manifests,
    build_partitions,
    select_private_recordings,
)
from motionboard.evaluator.protocol import OVERALL, Floats, Indices, Protocol


@dataclass(frozen=True, eq=False)
class Clip:
    """Consecutive frames of a recording, and the windows of `observed + future` frames in them."""

    recording: str
    split: Split
    motion: Floats
    """Metres with z up: (persons, frames, joints, 3), or (frames, joints, 3) for one person."""
    starts: Sequence[int] | Indices
    """The first observed frame of each window in `motion`. They may repeat."""
    scene: str = OVERALL
    group: str | None = None
    """The group in which the windows are scored. The default is the scene."""
    first_frame: int = 0
    """The index in the recording of the first frame of `motion`."""

    @property
    def group_name(self) -> str:
        return self.group or self.scene

    @property
    def recording_starts(self) -> list[int]:
        """The first frame of each window in the recording."""
        starts: list[int] = (self.first_frame + np.asarray(self.starts)).tolist()
        return starts


def import_clips(
    protocol: Protocol,
    clips: Iterable[Clip],
    home: Path,
    name: str,
    *,
    origin: Origin = "own",
    sealed: bool | None = None,
    private: Collection[str] = (),
    note: Note = lambda text: None,
) -> Benchmark:
    """Import `clips` as the benchmark `name`. They are read once, and the test clips come first."""
    writer.check_name(name)
    sealed = sealing.resolve_sealed(sealed, origin=origin, has_private=bool(private), note=note)
    remaining = _check_clips(protocol, clips, sealed)
    test: list[Clip] = []
    for clip in remaining:
        if clip.split != "test":
            remaining = chain([clip], remaining)
            break
        test.append(clip)
    if not test:
        raise Refusal.from_mismatch(
            "These files give no test window",
            expected=f"a test recording of at least {protocol.observed + protocol.future} frames",
            fix="Check that the dataset is complete",
        )
    recordings_by_group: dict[str, set[str]] = {}
    for clip in test:
        recordings_by_group.setdefault(clip.group_name, set()).add(clip.recording)
    private = select_private_recordings(private, recordings_by_group)
    write = partial(_write_clips, protocol, test, remaining, sealed, private)
    return writer.commit_benchmark(home, name, write, origin=origin, sealed=sealed)


def _check_clips(protocol: Protocol, clips: Iterable[Clip], sealed: bool) -> Iterator[Clip]:
    """Yield the clips that have a window. After the last, refuse any repeat of test motion."""
    finder, is_test_complete = DuplicateFinder(protocol), False
    shapes: dict[str, tuple[int, ...]] = {}
    for clip in (clip for clip in clips if len(clip.starts)):
        motion, is_test = clip.motion, clip.split == "test"
        if is_test and is_test_complete:
            raise ValueError(f"The test clip {clip.recording} follows a clip of another split.")
        is_test_complete = not is_test
        shape = protocol.get_input_shape(len(motion))
        expected_shape = (*shapes.setdefault(clip.scene, shape)[:-3], motion.shape[-3], *shape[-2:])
        if motion.shape != expected_shape:
            raise Refusal.from_mismatch(
                f"{clip.recording} has motion of shape {motion.shape}",
                expected=f"{expected_shape} in the scene {clip.scene}",
                fix="Keep the same persons and joints throughout a scene",
            )
        if not np.isfinite(motion).all():
            frame = clip.first_frame + np.argwhere(~np.isfinite(motion))[:, -3].min()
            raise Refusal.from_mismatch(
                f"{clip.recording} has NaN or infinity, first in frame {frame}",
                expected="finite coordinates",
                fix="Repair or remove that recording",
            )
        # The inputs of a published test split show its answers anyway.
        finder.add_recording(
            clip.recording,
            motion.reshape(-1, *motion.shape[-3:]),
            is_test=is_test,
            compare=sealed or not is_test,
        )
        yield clip
    finder.refuse_duplicates(fix="Remove one recording of each pair")


def _list_ids(clip: Clip) -> list[str]:
    return writer.list_window_ids((clip.recording, start) for start in clip.recording_starts)


def _seal_clips(protocol: Protocol, clips: Sequence[Clip]) -> list[tuple[Clip, list[str]]]:
    """Return separated, centred and shuffled windows, each as a clip with its opaque id."""
    stride, length = sealing.compute_sealed_stride(protocol), protocol.observed + protocol.future
    windows: list[Clip] = []
    next_starts: dict[str, int] = {}
    for clip in sorted(clips, key=lambda clip: clip.first_frame):
        for start in sorted(clip.recording_starts):
            if start >= next_starts.get(clip.recording, start):
                next_starts[clip.recording] = start + stride
                motion = clip.motion[None, ..., start - clip.first_frame :, :, :][
                    ..., :length, :, :
                ]
                motion = motion - protocol.compute_centre(motion[..., : protocol.observed, :, :])
                windows.append(replace(clip, motion=motion[0], starts=[0], first_frame=start))
    ids = writer.derive_opaque_ids(
        [_list_ids(window)[0] for window in windows], (clip.motion for clip in clips)
    )
    return [(windows[index], [ids[index]]) for index in np.argsort(ids)]


def _write_clips(
    protocol: Protocol,
    test: Sequence[Clip],
    others: Iterable[Clip],
    sealed: bool,
    private: Collection[str],
    directory: Path,
) -> dict[str, Any]:
    """Write the benchmark's files into `directory`, and return its manifest."""
    named = _seal_clips(protocol, test) if sealed else [(clip, _list_ids(clip)) for clip in test]
    scene_names = list(dict.fromkeys(clip.scene for clip in test))
    digest = hashlib.sha256(protocol.spec.encode())
    # The key is a split, and whether its file has the futures.
    packers: dict[tuple[Split, bool], dict[str, ScenePacker]] = {("test", False): {}}
    packers |= {(split, True): {} for split in SPLITS}
    with ExitStack() as stack:
        for clip, ids in chain(named, ((clip, _list_ids(clip)) for clip in others)):
            if clip.scene not in scene_names:
                raise Refusal(f"The scene {clip.scene} of {clip.recording} has no test window.")
            for has_futures in (False, True) if clip.split == "test" else (True,):
                if clip.scene not in (by_scene := packers[clip.split, has_futures]):
                    length = protocol.observed + protocol.future * has_futures
                    packer = ScenePacker(directory, length)
                    by_scene[clip.scene] = stack.enter_context(closing(packer))
                starts = np.asarray(clip.starts, np.intp)
                by_scene[clip.scene].add_windows(clip.motion, starts, ids, clip.group_name)
        for (split, has_futures), by_scene in packers.items():
            path = directory / get_download_name(split, futures=has_futures)
            digest.update(path.name.encode())
            with zipfile.ZipFile(path, "w") as archive:
                archive.comment = protocol.spec.encode()
                for name in (name for name in scene_names if name in by_scene):
                    by_scene[name].write_arrays(
                        archive, name, digest.update, with_groups=split != "test"
                    )
        truth = {name: packers["test", True][name] for name in scene_names}
        (directory / "windows").mkdir()
        for name, packer in truth.items():
            packer.save_frames(directory / "windows" / f"{name}.npy")
    scenes = [
        _describe_scene(protocol, name, packer, [c for c, _ in named if c.scene == name])
        for name, packer in truth.items()
    ]
    partitions = build_group_manifests(
        {clip.group_name: clip.scene for clip in test},
        {name: np.array(packer.groups) for name, packer in truth.items()},
        build_partitions({scene["name"]: scene["recordings"] for scene in scenes}, private),
    )
    digest.update(repr(partitions).encode())
    return writer.merge_partition_keys(partitions) | {
        "format_version": PACKED_FORMAT_VERSION,
        "protocol": protocol.spec,
        "data_hash": digest.hexdigest(),
        "window_counts": {
            split: sum(len(packer.ids) for packer in packers[split, True].values())
            for split in SPLITS
        },
        "scenes": scenes,
    }


def _describe_scene(
    protocol: Protocol, name: str, packer: ScenePacker, clips: Sequence[Clip]
) -> dict[str, Any]:
    return {
        "name": name,
        "code": name,
        "persons": protocol.count_persons(clips[0].motion[None]),
        "ids": packer.ids,
        "recordings": [clip.recording for clip in clips for _ in clip.starts],
        "starts": [start for clip in clips for start in clip.recording_starts],
        "offsets": packer.offsets,
    }
