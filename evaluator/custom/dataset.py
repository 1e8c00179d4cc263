"""Reads a custom dataset's TOML file, and checks what all kinds of files have in common."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from motionboard.evaluator.benchmark import Split
from motionboard.evaluator.custom.config import Config, ConfigError, read_config
from motionboard.evaluator.custom.protocol import read_protocol
from motionboard.evaluator.custom.recordings import Recording, RecordingFormat, read_format
from motionboard.evaluator.custom.skeleton_proposal import propose_skeleton, sample_poses
from motionboard.evaluator.custom.sources import SUFFIXES, find_files, get_format_name, read_capture
from motionboard.evaluator.custom.splits import SplitAssignment, read_split_assignment
from motionboard.evaluator.custom.window_files import WindowFile
from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.importing.notes import Note, report_skipped
from motionboard.evaluator.importing.sealing import resolve_sealed
from motionboard.evaluator.importing.writer import Window
from motionboard.evaluator.partitions import select_private_recordings
from motionboard.evaluator.protocol import Floats, Protocol


@dataclass(frozen=True)
class DatasetFiles:
    """What the TOML file says, before any motion file is opened."""

    config: Config
    protocol: Protocol
    format: RecordingFormat
    sealed: bool
    files: dict[str, NamedFile]
    assignment: SplitAssignment


@dataclass(frozen=True)
class DatasetWindows:
    """A validated dataset, ready to be written."""

    scenes: dict[str, dict[Split, list[Window]]]
    persons: dict[str, int]
    """The number of persons in each scene."""
    private: set[str]
    first_poses: Floats
    """The first observed poses of the public test windows: (poses, joints, 3)."""
    iter_hidden_motion: Callable[[Sequence[Window]], Iterable[Floats]]
    """Yields the motion of test windows, which keys their opaque ids."""
    training_motion: Iterable[tuple[str, Floats]]


def read_description(
    file: Path, home: Path, *, sealed: bool | None, private: Collection[str], note: Note
) -> DatasetFiles:
    config = read_config(file)
    sealed_by_key: bool = config.get_value("sealed", bool, "true or false", default=True)
    directory = config.get_value(
        "recordings.folder", str, "a path relative to this file's directory", default="."
    )
    if not directory.isprintable() or not (file.parent / directory).is_dir():
        raise config.build_error(
            "recordings.folder", "an existing directory, relative to this file's directory"
        )
    excluded = file, home / "benchmarks", home / "motion"
    files = find_recordings(config, file.parent / directory, note, excluded)
    protocol, recording_format = read_protocol_and_format(config, files)
    assignment = read_split_assignment(config, files)
    requested = sealed_by_key if sealed is None else sealed
    has_private = bool(private or assignment.private)
    sealed = resolve_sealed(requested, origin="own", has_private=has_private, note=note)
    ignored = files.keys() - {name for names in assignment.scenes.values() for name in names}
    report_skipped(note, "under split.ignore", (files[name].name for name in ignored))
    return DatasetFiles(config, protocol, recording_format, sealed, files, assignment)


def find_recordings(
    config: Config, directory: Path, note: Note, excluded: Collection[Path] = ()
) -> dict[str, NamedFile]:
    key = "recordings.format"
    format_name = config.get_choice(key, SUFFIXES) if key in config else None
    return find_files(directory, format_name, note, excluded)


def read_protocol_and_format(
    config: Config, files: Mapping[str, NamedFile]
) -> tuple[Protocol, RecordingFormat]:
    """Read both from `config`. Without `skeleton.joints`, BVH files supply the skeleton."""
    name, file = next(iter(files.items()))
    if (format_name := get_format_name(file)) == "bvh" and "skeleton.joints" not in config:
        source, positions = read_capture(name, file)
        for key, value in propose_skeleton(sample_poses(source, positions)).items():
            config.set_default(f"skeleton.{key}", value)
    protocol = read_protocol(config)
    return protocol, read_format(config, protocol, format_name)


def check_persons(protocol: Protocol, scene: str, files: Sequence[Recording | WindowFile]) -> None:
    """Check that each of a scene's `files` has as many persons as the first."""
    first = files[0]
    for file in files:
        problem = f"{file.source.file.name} has {file.persons} persons"
        if not protocol.family.has_persons_axis and file.persons > 1:
            raise ConfigError(
                f'protocol is "{protocol.name}", which is for one person, but {problem}.'
            )
        if file.persons != first.persons:
            raise ConfigError(
                f"scenes.{scene} mixes numbers of persons: {problem}, and {first.source.file.name} "
                f"has {first.persons}. Give each number a scene of its own."
            )


def check_test_window_count(protocol: Protocol, count: int, *, key: str, fix: str) -> None:
    if (limit := protocol.family.max_test_windows) and count > limit:
        raise ConfigError(
            f"{key} gives {count:,} test windows. Expected at most {limit:,} in a {protocol.name} "
            f"benchmark, so {fix}."
        )


def resolve_private_recordings(
    test_names: Mapping[str, Collection[str]], patterns: Iterable[str]
) -> set[str]:
    try:
        return select_private_recordings(patterns, test_names)
    except MotionboardError as error:
        raise ConfigError(f"split.private is invalid. {error}") from None
