"""Prints the scores of the `score` and `submit` commands."""

import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from motionboard.evaluator.results import Result
    from motionboard.evaluator.score_tables import Report

AllMetrics = Annotated[
    bool, typer.Option("--all", help="Print every metric, with each scene's intervals.")
]


def print_result(result: Result, as_json: bool, all_metrics: bool) -> None:
    print_report(result.build_report(), as_json, all_metrics)


def print_report(report: Report, as_json: bool, all_metrics: bool) -> None:
    """Print the notes of `report` to standard error, and its scores to standard output."""
    from motionboard.evaluator import score_tables

    for note in score_tables.list_notes(report):
        print(note, file=sys.stderr)
    if as_json:
        print(json.dumps(report))
        return
    print(score_tables.format_text(report, all_metrics=all_metrics), end="\n\n")
    if not all_metrics and (omitted := score_tables.list_omitted_metrics(report)):
        print(f"--all also prints {', '.join(omitted)}.")
    print(score_tables.format_source(report))
