"""Compares predictions in the caller's own process, with the site's tests, tables and page."""

import os
from collections.abc import Mapping
from pathlib import Path

from motionboard.evaluator.analysis import analyze_result
from motionboard.evaluator.benchmark import Benchmark, Split
from motionboard.evaluator.errors import InvalidInput, Refusal, format_alternatives
from motionboard.evaluator.formats.prediction_sources import Predictions
from motionboard.evaluator.protocol import ProgressCallback
from motionboard.evaluator.results import Result
from motionboard.local_scoring import Home, open_source, score
from motionboard.reporting.comparison_json import (
    PairedComparison,
    PairedDifference,
    ScoredEntry,
    build_paired_comparison,
)
from motionboard.reporting.differences import MAX_ENTRIES, require_shared_scenes
from motionboard.reporting.entries import BaseEntry, build_scene_rows
from motionboard.reporting.exports import WRITERS, Format
from motionboard.reporting.exports.table import ExportTable
from motionboard.reporting.summary import format_summary_html, format_summary_text
from motionboard.reporting.views import View, resolve_ranking


class Comparison:
    """Paired differences of some results. It prints as a table, in a notebook too."""

    def __init__(self, benchmark: Benchmark, results: Mapping[str, Result], view: View) -> None:
        self.results = dict(results)
        analyses = list(map(analyze_result, results.values()))
        entries = [
            BaseEntry(
                submission_id=index + 1,
                method=_escape_unprintable(name),
                values=build_scene_rows(benchmark, result.values, analyses[index].plausibility),
                by_seed=list(result.by_seed),
                recording_means=benchmark.compute_recording_means(result.window_errors),
            )
            for index, (name, result) in enumerate(results.items())
        ]
        self._joint_errors = [analysis.joint_errors for analysis in analyses]
        self._table = ExportTable(benchmark, view, entries)
        if not set(require_shared_scenes(benchmark, entries)) & set(self._table.scenes):
            raise InvalidInput(f"Not all of these entries cover the scene {view.scene}.")

    @property
    def entries(self) -> list[ScoredEntry]:
        """Each entry's scores. Its `submission_id` is its position, counted from 1."""
        return self.to_dict()["entries"]

    @property
    def differences(self) -> list[PairedDifference]:
        """Each entry minus each earlier one, in each scene."""
        return self.to_dict()["differences"]

    def to_dict(self) -> PairedComparison:
        """Return the JSON of the REST API's comparison."""
        return build_paired_comparison(self._table)

    def format_table(self, format: Format) -> str:
        """Return the site's export in `format`: "csv", "latex" or "markdown"."""
        if format not in WRITERS:
            raise InvalidInput(f"format is {format!r}. Expected {format_alternatives(WRITERS)}.")
        return WRITERS[format].format_table(self._table)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page with the tables, the plots and the motion viewer."""
        from motionboard.app.html_report import render_report

        results = dict(zip(self._table.entries, self.results.values(), strict=True))
        page = render_report(self._table, results, self._joint_errors)
        Path(path).write_text(page, encoding="utf-8")

    def __repr__(self) -> str:
        return format_summary_text(self._table)

    def _repr_html_(self) -> str:
        return format_summary_html(self._table)


def compare(
    benchmark: str,
    entries: Mapping[str, Predictions | Result],
    split: Split | None = None,
    *,
    metric: str | None = None,
    horizon_ms: int | None = None,
    scene: str | None = None,
    term: str | None = None,
    home: Home = None,
    server: str | None = None,
    progress: ProgressCallback = lambda done, total: None,
) -> Comparison:
    """Compare two to six `entries`, which map names to what `score` takes or returns.

    The first entry is the baseline. `split` defaults to that of any `Result`, and otherwise to
    "test". `metric` and `horizon_ms` select the compared column, by default the ranking one.
    `scene` limits the differences to one scene, and `term` selects the columns of the exports.
    """
    if not isinstance(entries, Mapping):
        raise InvalidInput(
            f"entries is a {type(entries).__name__}. Expected a mapping from names to predictions, "
            'such as {"ours": "ours.npz", "theirs": "theirs.npz"}.'
        )
    if not 2 <= len(entries) <= MAX_ENTRIES:
        raise InvalidInput(f"Compare 2 to {MAX_ENTRIES} entries, not {len(entries)}.")
    scored = {name: entry for name, entry in entries.items() if isinstance(entry, Result)}
    first = next(iter(scored.values()), None)
    split = split or (first.benchmark.split if first else "test")
    if first and len(scored) == len(entries):
        opened = first.benchmark
    else:
        opened = open_source(benchmark, home, server).open_split(split)
    for name, result in scored.items():
        _check_same_data(name, result.benchmark, (benchmark, split, opened.data_hash))
    view = View(*resolve_ranking(opened, scene, term, metric, horizon_ms))
    results: dict[str, Result] = {}
    for name, entry in entries.items():
        progress(len(results), len(entries))
        try:
            results[name] = (
                entry
                if isinstance(entry, Result)
                else score(benchmark, entry, split, home=home, server=server)
            )
        except Refusal as refusal:
            raise Refusal(f"{name}: {refusal}") from None
    return Comparison(opened, results, view)


def _check_same_data(name: str, scored_on: Benchmark, expected: tuple[str, Split, str]) -> None:
    """Raise unless `scored_on` has the `expected` benchmark name, split and data hash."""
    if (found := (scored_on.name, scored_on.split, scored_on.data_hash)) != expected:
        describe = "{}'s {} split with data hash {:.12}".format
        raise InvalidInput(
            f"{name} was scored on {describe(*found)}. Expected {describe(*expected)}."
        )


def _escape_unprintable(name: str) -> str:
    """Write line breaks, control characters and undecodable bytes as Python escape sequences."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(name))
