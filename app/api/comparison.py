"""The route that compares entries, as JSON or as an export."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from pydantic import Field
from pydantic_core import to_json

from motionboard.app import exports
from motionboard.app.api.published import PublishedEntry, build_published_entries
from motionboard.app.dependencies import CurrentSite, Viewer, VisibleBenchmark
from motionboard.app.leaderboard_query import ComparisonQuery
from motionboard.reporting.comparison_json import PairedComparison, build_paired_comparison
from motionboard.reporting.differences import require_shared_scenes
from motionboard.reporting.exports import Format
from motionboard.reporting.exports.table import ExportTable
from motionboard.store.leaderboard.comparison import load_selected_entries

router = APIRouter(tags=["comparison"])


class ExportQuery(ComparisonQuery):
    format: Literal["json"] | Format = "json"
    published: bool = Field(False, description="Add the paper's rows, on an official benchmark")


class Comparison(PairedComparison):
    published: list[PublishedEntry]


@router.get("/benchmarks/{name}/comparison", name="comparison", response_model=Comparison)
def get_comparison(
    site: CurrentSite,
    viewer: Viewer,
    benchmark: VisibleBenchmark,
    query: Annotated[ExportQuery, Query()],
) -> Response:
    """Return paired differences between two to six submissions, in one scene or all scenes."""
    entries = load_selected_entries(site, viewer, benchmark, query.id, min_count=2)
    require_shared_scenes(benchmark, entries)
    table = ExportTable(
        benchmark, query.resolve_view(benchmark), entries, with_published=query.published
    )
    if query.format != "json":
        return exports.build_export_response(table, query.format)
    comparison = Comparison(
        **build_paired_comparison(table),
        published=build_published_entries(table.published_rows, table.scenes)
        if table.published_rows
        else [],
    )
    return exports.build_attachment(table, to_json(comparison), "application/json", "json")
