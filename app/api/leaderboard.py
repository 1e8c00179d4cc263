"""The leaderboard route, as JSON or as an export."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypedDict

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field
from pydantic_core import to_json

from motionboard.app import exports, leaderboard_query
from motionboard.app.api.published import PublishedEntry, build_published_entries
from motionboard.app.dependencies import CurrentSite, VisibleBenchmark
from motionboard.reporting.comparison_json import ScoredEntry, build_scored_entries
from motionboard.reporting.exports import Format
from motionboard.reporting.exports.table import ExportTable
from motionboard.store.boards.service import get_board
from motionboard.store.leaderboard.ranking import Row

router = APIRouter(tags=["leaderboard"])


class LeaderboardQuery(leaderboard_query.BoardQuery):
    format: Literal["json"] | Format = Field("json", description="An export has every entry")
    download: bool = Field(False, description="Return JSON as a file with every entry")
    published: bool = Field(False, description="Add the paper's rows, on an official benchmark")


class RankedEntry(ScoredEntry):
    rank: int
    value: Annotated[float, Field(description="The score that determines the rank")]
    margin: Annotated[float | None, Field(description="Half the width of its 95% interval")]
    like_leader: Annotated[bool | None, Field(description="Statistically tied with the leader")]


class Leaderboard(TypedDict):
    benchmark: str
    data_label: str
    data_hash: str
    scene: str
    metric: str
    horizon_ms: int | None
    why_no_interval: str | None
    total: int
    page: int
    page_size: int
    entries: list[RankedEntry]
    published: list[PublishedEntry]


@router.get("/benchmarks/{name}/leaderboard", name="leaderboard", response_model=Leaderboard)
def get_leaderboard(
    request: Request,
    site: CurrentSite,
    benchmark: VisibleBenchmark,
    query: Annotated[LeaderboardQuery, Query()],
) -> Response:
    """Return the latest public result of each owner and method. Ties share a rank."""
    page = leaderboard_query.resolve_board_page(
        request, benchmark, get_board(site, benchmark), query
    )
    if query.format == "json" and not query.download:
        return Response(_render_json_page(page, query.published), media_type="application/json")
    table, rows, total = _build_export_table(page, slice(None), query.published)
    if query.format != "json":
        return exports.build_export_response(table, query.format)
    return exports.build_attachment(
        table, _serialize_leaderboard(table, rows, total, 1, total), "application/json", "json"
    )


@leaderboard_query.cache_per_revision
def _render_json_page(page: leaderboard_query.BoardPage, published: bool) -> bytes:
    return _serialize_leaderboard(
        *_build_export_table(page, page.row_slice, published),
        page.number,
        page.size,
    )


def _build_export_table(
    page: leaderboard_query.BoardPage, row_slice: slice, published: bool
) -> tuple[ExportTable, Sequence[Row], int]:
    """Return the table of the rows in `row_slice`, those rows, and the total row count."""
    ranking = page.ranking
    rows = ranking.list_rows(row_slice)
    entries = [row.entry for row in rows]
    return ExportTable(page.benchmark, page.view, entries, rows, published), rows, len(ranking)


def _serialize_leaderboard(
    table: ExportTable, rows: Sequence[Row], total: int, page: int, page_size: int
) -> bytes:
    benchmark, view = table.benchmark, table.view
    scored = build_scored_entries(benchmark, table.entries, [view.scene])
    board = Leaderboard(
        benchmark=benchmark.name,
        data_label=benchmark.label,
        data_hash=benchmark.data_hash,
        scene=view.scene,
        metric=view.column.metric.name,
        horizon_ms=view.column.horizon_ms,
        why_no_interval=benchmark.explain_missing_interval(view.scene, view.column),
        total=total,
        page=page,
        page_size=page_size,
        entries=list(map(_build_ranked_entry, rows, scored, strict=True)),
        published=build_published_entries(table.published_rows, [view.scene])
        if table.published_rows
        else [],
    )
    return to_json(board)


def _build_ranked_entry(row: Row, scored: ScoredEntry) -> RankedEntry:
    return {
        "rank": row.rank,
        "value": row.value,
        "margin": row.margin,
        "like_leader": row.tied_with_leader,
        **scored,
    }
