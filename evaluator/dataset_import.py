"""Imports a dataset by the name of its preset, for the command line and for the site's jobs."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import InvalidInput
from motionboard.evaluator.importing.notes import Note
from motionboard.evaluator.protocol import ProgressCallback
from motionboard.evaluator.registry import PRESETS

CUSTOM = "custom"


def describe_sources() -> dict[str, str]:
    """Return, for each preset and for `CUSTOM`, which files it imports."""
    sources = {name: preset.source for name, preset in PRESETS.items()}
    return sources | {CUSTOM: "the dataset's TOML file, or its directory"}


def import_dataset(
    dataset: str,
    path: Path,
    home: Path,
    name: str,
    *,
    sealed: bool | None,
    official: bool,
    private: Collection[str],
    progress: ProgressCallback,
    note: Note,
) -> Benchmark:
    """Import the files at `path`, in the format of the preset `dataset`, as `name` in `home`."""
    from motionboard.evaluator.custom.importer import import_custom

    if dataset == CUSTOM and official:
        raise InvalidInput("Custom data is the host's own, so it cannot be --official.")
    if dataset == CUSTOM:
        importer = partial(import_custom)
    else:
        importer = partial(
            PRESETS[dataset].import_dataset, origin="official" if official else "own"
        )
    return importer(path, home, name, sealed=sealed, private=private, progress=progress, note=note)


def describe_windows(benchmark: Benchmark) -> list[str]:
    """Return one line for each scene's test windows, and lines for other splits and the hash."""
    lines = []
    for partition in benchmark.partitions:
        for scene, group in partition.groups.items():
            kind = "private test" if partition.is_private else "test"
            recordings = len(group.recording_sizes)
            source = f"{recordings} recording{'s' if recordings > 1 else ''}"
            noun = "windows" if len(group) > 1 else "window"
            lines.append(f"{scene}: {len(group)} {kind} {noun} from {source}")
    counts = benchmark.window_counts
    lines.append(f"{counts['train']:,} training and {counts['validation']:,} validation windows")
    return [*lines, f"data hash {benchmark.data_hash}"]
