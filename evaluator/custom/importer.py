"""Imports a host's own motion as a TOML file describes it. Cheap checks come first."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from motionboard.evaluator.benchmark import SPLITS, Benchmark
from motionboard.evaluator.custom.config import ConfigError
from motionboard.evaluator.custom.dataset import DatasetFiles, DatasetWindows, read_description
from motionboard.evaluator.custom.protocol import (
    parse_protocol_definition,
    read_protocol,
    serialize_protocol,
)
from motionboard.evaluator.custom.ready_cut import read_ready_cut
from motionboard.evaluator.custom.skeleton_layout import compute_skeleton_layout
from motionboard.evaluator.custom.whole_recordings import read_recordings
from motionboard.evaluator.errors import MotionboardError, NotFound, format_list
from motionboard.evaluator.geometry import subsample_evenly
from motionboard.evaluator.importing import writer
from motionboard.evaluator.importing.notes import Note
from motionboard.evaluator.protocol import OVERALL, ProgressCallback, Protocol

_LAYOUT_POSE_COUNT = 200


def import_custom(
    path: Path,
    home: Path,
    name: str,
    *,
    sealed: bool | None = None,
    private: Collection[str] = (),
    progress: ProgressCallback = lambda done, total: None,
    note: Note = lambda text: None,
) -> Benchmark:
    """Import the dataset at `path`. `sealed` overrides its key, and `private` adds to its key."""
    writer.check_name(name)
    file = _find_config_file(path)
    try:
        files = read_description(file, home, sealed=sealed, private=private, note=note)
        read_windows = read_ready_cut if files.format.is_ready_cut else read_recordings
        dataset = read_windows(files, private, note)
    except ConfigError as error:
        raise MotionboardError(f"{file.name}: {error}") from None
    protocol = _build_stored_protocol(files, dataset)
    scenes = _list_stored_scenes(protocol, dataset, files.sealed)
    scene_by_recording = {
        w.recording: scene for scene, splits in dataset.scenes.items() for w in splits["test"]
    }
    window_groups = [
        scene_by_recording[recording] for scene in scenes for recording in scene.test_recordings
    ]
    return writer.write_benchmark(
        home,
        name,
        protocol,
        scenes,
        partial(
            protocol.family.prepare_directory, protocol, window_groups, dataset.training_motion
        ),
        origin="own",
        sealed=files.sealed,
        private=dataset.private,
        progress=progress,
        # Without the 2D layout, whose rounding may differ between machines.
        extra_hash_input=f"{serialize_protocol(protocol)} {window_groups}",
    )


def _find_config_file(path: Path) -> Path:
    if not path.exists():
        raise NotFound(f"There is no file or directory {path}.")
    files = sorted(path.glob("[!.]*.[Tt][Oo][Mm][Ll]")) if path.is_dir() else [path]
    if len(files) != 1:
        raise MotionboardError(
            f"{path} has {format_list(file.name for file in files) or 'no .toml file'}. Pass "
            "the one TOML file that describes the recordings, as docs/custom.md shows it."
        )
    return files[0]


def _build_stored_protocol(files: DatasetFiles, dataset: DatasetWindows) -> Protocol:
    """Return the protocol with its definition, which has the skeleton's 2D layout."""
    if set(dataset.persons.values()) == {1}:
        files.config.discard("skeleton.trunk")
    protocol = read_protocol(files.config)
    poses = subsample_evenly(dataset.first_poses, _LAYOUT_POSE_COUNT)
    layout_2d = compute_skeleton_layout(protocol.skeleton, poses)
    return parse_protocol_definition(serialize_protocol(protocol, layout_2d))


def _list_stored_scenes(
    protocol: Protocol, dataset: DatasetWindows, sealed: bool
) -> list[writer.SceneWindows]:
    """Return the windows of each array of the inputs."""
    arrays = dataset.scenes
    if protocol.family.has_single_array:
        arrays = {OVERALL: {s: [w for scene in arrays.values() for w in scene[s]] for s in SPLITS}}
    scenes = []
    for name, splits in arrays.items():
        test = splits["test"]
        if sealed:
            test = writer.anonymize_windows(test, dataset.iter_hidden_motion(test))
        persons = dataset.persons.get(name, 1)
        scenes.append(writer.SceneWindows(name, name, persons, splits | {"test": test}))
    return scenes
