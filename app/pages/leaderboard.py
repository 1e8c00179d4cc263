"""The leaderboard page and its plots. Each view has its own URL and needs no JavaScript."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from markupsafe import Markup

from motionboard.app import leaderboard_charts
from motionboard.app.dependencies import CurrentSite, Viewer, VisibleBenchmark
from motionboard.app.leaderboard_query import (
    BoardPage,
    BoardQuery,
    cache_per_revision,
    resolve_board_page,
)
from motionboard.app.templating import render_page, templates
from motionboard.evaluator.published import find_comparable_rows
from motionboard.reporting.cells import build_published_cells
from motionboard.reporting.charts.entry_charts import EntryCharts
from motionboard.reporting.differences import MAX_ENTRIES, build_labels
from motionboard.store.boards.service import get_board
from motionboard.store.challenges.rules import get_rules
from motionboard.store.site import Site

router = APIRouter()

BoardQueryParams = Annotated[BoardQuery, Query()]


@router.get("/benchmarks/{name}")
def show_leaderboard(
    request: Request,
    site: CurrentSite,
    _: Viewer,
    benchmark: VisibleBenchmark,
    query: BoardQueryParams,
) -> Response:
    page = resolve_board_page(request, benchmark, get_board(site, benchmark), query)
    title, main = f"{page.board.title or benchmark.name} leaderboard", _render_board(page, site)
    return render_page(request, "leaderboard/page.html", title=title, main=main)


@router.get("/benchmarks/{name}/plots")
def show_plots(
    request: Request,
    site: CurrentSite,
    _: Viewer,
    benchmark: VisibleBenchmark,
    query: BoardQueryParams,
) -> Response:
    page = resolve_board_page(request, benchmark, get_board(site, benchmark), query)
    title, main = f"{page.board.title or benchmark.name} plots", _render_plots(page, site)
    return render_page(request, "leaderboard/page.html", title=title, main=main)


@cache_per_revision
def _render_board(page: BoardPage, site: Site) -> Markup:
    benchmark, view = page.benchmark, page.view
    ranking = page.ranking
    published_rows = find_comparable_rows(benchmark, view.term, view.scene)
    shows_published = view.min_level == "predictions"
    return _render_shared_fragment(
        site,
        "leaderboard/table.html",
        page,
        rows=list(
            zip(ranking.list_rows(page.row_slice), ranking.build_cells(page.row_slice), strict=True)
        ),
        total=len(ranking),
        max_entries=MAX_ENTRIES,
        page_number=page.number,
        page_count=-(-len(ranking) // page.size),
        published_rows=published_rows,
        published=build_published_cells(published_rows, view.scene, view.columns)
        if published_rows and shows_published
        else {},
    )


@cache_per_revision
def _render_plots(page: BoardPage, site: Site) -> Markup:
    ranking = page.ranking
    overviews = (
        leaderboard_charts.build_trade_off_chart(ranking),
        leaderboard_charts.build_cost_chart(ranking, "parameters"),
        leaderboard_charts.build_cost_chart(ranking, "ms_per_window"),
        leaderboard_charts.build_record_chart(page.standings, ranking),
    )
    return _render_shared_fragment(
        site,
        "leaderboard/plots.html",
        page,
        overview_charts=[chart for chart in overviews if chart],
        plots=EntryCharts(page.benchmark, build_labels(ranking.list_top_entries(MAX_ENTRIES))),
    )


def _render_shared_fragment(
    site: Site, template: str, page: BoardPage, **context: object
) -> Markup:
    """Render the part of a page that is the same for every visitor, logged in or not."""
    rules = get_rules(site, page.benchmark, page.board)
    html = templates.get_template(template).render(
        context, benchmark=page.benchmark, rules=rules, view=page.view, link=page.build_link
    )
    return Markup(html)
