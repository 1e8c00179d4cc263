"""Groups the files of a method's seeds, scores each seed and averages the results."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, cast

import numpy as np

from motionboard.evaluator.errors import NotFound, Refusal, format_list
from motionboard.evaluator.formats.npy import NamedFile, is_metadata_file
from motionboard.evaluator.formats.prediction_sources import (
    Predictions,
    list_named_files,
    open_as_files,
)
from motionboard.evaluator.protocol import ProgressCallback, Values
from motionboard.evaluator.results import Result

MAX_SEEDS = 10

_MAX_PREFIX_LENGTH = 80

type SeedPredictions = Predictions | Sequence[Predictions]


class Seed(NamedTuple):
    """One seed's `files`, named without their directory, and the `label` that messages show."""

    label: str
    files: list[NamedFile]

    @contextmanager
    def label_refusals(self) -> Iterator[None]:
        """Prefix a `Refusal` with `label`, and keep its type."""
        try:
            yield
        except Refusal as refusal:
            refusal.args = (f"{self.label}: {refusal}",)
            raise


def group_seeds(files: Sequence[NamedFile]) -> list[Seed]:
    """Return a seed for each file, or raise `Refusal` unless there are 2 to `MAX_SEEDS`.

    Files named `DIRECTORY/NAME` form one seed, and an ONNX data file belongs to its graph's seed.
    """
    groups: list[tuple[str, list[NamedFile]]] = []
    directories: dict[str, list[NamedFile]] = {}
    for file in sorted(files, key=lambda file: "/" not in file.name and _is_data_file(file)):
        directory, separator, name = file.name.partition("/")
        if is_metadata_file(name or file.name):
            continue
        if separator:
            if directory not in directories:
                groups.append((directory, directories.setdefault(directory, [])))
            directories[directory].append(NamedFile(name, file.path))
        elif graph_files := next((group for _, group in groups if _is_graph_of(group, file)), None):
            graph_files.append(file)
        else:
            groups.append((file.name, [file]))
    if not 2 <= len(groups) <= MAX_SEEDS:
        raise Refusal.from_mismatch(
            f"The number of seeds is {len(groups)} ({format_list(name for name, _ in groups)})",
            expected=f"2 to {MAX_SEEDS}",
            fix="Give one file, directory or archive for each seed",
        )
    return [
        Seed(f"Seed {number} ({name})", group) for number, (name, group) in enumerate(groups, 1)
    ]


def _is_data_file(file: NamedFile) -> bool:
    return file.name.endswith(".data")


def _is_graph_of(group: Sequence[NamedFile], file: NamedFile) -> bool:
    """Return whether `group` is only the ONNX graph after which the data `file` is named."""
    stem = file.name.removesuffix(".data").removesuffix(".onnx")
    return _is_data_file(file) and [graph.name for graph in group] == [f"{stem}.onnx"]


@contextmanager
def open_submitted_files(predictions: SeedPredictions, *, seeds: bool) -> Iterator[list[NamedFile]]:
    """Yield the files of `predictions`. With `seeds`, `group_seeds` finds one seed per item."""
    if not seeds:
        with open_as_files(cast(Predictions, predictions)) as files:
            yield files
        return
    is_single = isinstance(predictions, str | os.PathLike | Mapping)
    sources = list(cast(Sequence[Predictions], [predictions] if is_single else predictions))
    with ExitStack() as stack:
        groups = [
            stack.enter_context(open_as_files(source)) or _list_model_files(source)
            for source in sources
        ]
        names = [file.name for group in groups for file in group]
        if len(set(names)) == len(names) == len(groups) and "/" not in "".join(names):
            yield [file for [file] in groups]
        else:
            yield [
                NamedFile(f"{prefix}/{file.name}", file.path)
                for prefix, group in zip(_build_prefixes(sources), groups, strict=True)
                for file in group
            ]


def _list_model_files(source: Predictions) -> list[NamedFile]:
    """Return the checkpoint files in the directory `source`, which has no prediction files."""
    paths = sorted(Path(source).iterdir()) if isinstance(source, str | os.PathLike) else []
    if files := list_named_files(p for p in paths if p.suffix in (".onnx", ".safetensors")):
        return files
    raise NotFound(f"The seed {source} has no predictions and no checkpoint.")


def _build_prefixes(sources: Sequence[Predictions]) -> list[str]:
    """Return a distinct name for each source: that of its directory, or else its number."""
    paths = [Path(source).resolve() for source in sources if isinstance(source, str | os.PathLike)]
    directories = [path if path.is_dir() else path.parent for path in paths]
    root = os.path.commonpath([path.parent for path in directories] or [Path()])
    prefixes = [
        "_".join(path.relative_to(root).parts)[-_MAX_PREFIX_LENGTH:] for path in directories
    ]
    if len(set(prefixes)) == len(sources):
        return prefixes
    return [f"seed-{number}" for number in range(1, len(sources) + 1)]


def build_duplicate_error(earlier: Seed, seed: Seed, content: str) -> Refusal:
    return Refusal.from_mismatch(
        f"{earlier.label} and {seed.label} have the same {content}",
        expected="a different training run for each seed",
        fix="Leave one of them out, or check that the training script uses its seed",
    )


def score_seeds(
    seeds: Sequence[Seed],
    score_seed: Callable[[list[NamedFile], ProgressCallback], Result],
    progress: ProgressCallback,
) -> list[Result]:
    """Return each seed's result. Raise `Refusal` if they repeat, or cover different columns."""
    results: list[Result] = []

    def report_progress(done: int, total: int) -> None:
        progress(len(results) * total + done, len(seeds) * total)

    for seed in seeds:
        with seed.label_refusals():
            result = score_seed(seed.files, report_progress)
        for earlier, earlier_result in zip(seeds, results, strict=False):
            if result.values == earlier_result.values:
                raise build_duplicate_error(earlier, seed, "predictions")
        if results and (scenes := _list_differing_scenes(results[0], result)):
            raise Refusal.from_mismatch(
                f"{seeds[0].label} and {seed.label} do not cover the same scores or samples in "
                f"{format_list(scenes)}",
                expected="the same scenes, frames and samples in every seed",
                fix="Give all scenes of a seed in one file, directory or archive",
            )
        results.append(result)
    return results


def _list_differing_scenes(*results: Result) -> list[str]:
    """Return the scenes in which two `results` differ in their columns or prediction shapes."""
    columns = [{name: set(row) for name, row in result.values.items()} for result in results]
    shapes = [{s.name: p.shape for s, p in result.predictions.items()} for result in results]
    return _list_differing_keys(*columns) or _list_differing_keys(*shapes)


def _list_differing_keys(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    return [key for key in {**first, **second} if first.get(key) != second.get(key)]


def average_over_seeds(by_seed: Sequence[Values]) -> Values:
    return {
        scene: {key: fmean(seed[scene][key] for seed in by_seed) for key in row}
        for scene, row in by_seed[0].items()
    }


def average_results(results: Sequence[Result]) -> Result:
    """Return the mean of `results`, one per seed, with the first seed's predictions."""
    first = results[0]
    if len(results) == 1:
        return first
    by_seed = [result.values for result in results]
    private = [result.private for result in results if result.private]
    return replace(
        first,
        values=average_over_seeds(by_seed),
        by_seed=by_seed,
        window_errors={
            key: np.mean([result.window_errors[key] for result in results], axis=0)
            for key in first.window_errors
        },
        notes=_merge_notes(results),
        private=average_results(private) if private else None,
    )


def _merge_notes(results: Sequence[Result]) -> list[str]:
    """Return each note once, with its seed's number unless every seed has it."""
    notes = (
        note if all(note in other.notes for other in results) else f"Seed {number}: {note}"
        for number, result in enumerate(results, 1)
        for note in result.notes
    )
    return list(dict.fromkeys(notes))
