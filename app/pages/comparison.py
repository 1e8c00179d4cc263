"""The page that compares entries."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from motionboard.app.dependencies import CurrentSite, Viewer, VisibleBenchmark
from motionboard.app.leaderboard_query import ComparisonQuery, FilteredQuery, build_view_query
from motionboard.app.pages.entry_context import (
    build_motion_context,
    list_comparison_choices,
    load_visible_joint_errors,
)
from motionboard.app.pages.forms import render_form_page
from motionboard.evaluator.errors import InvalidInput, MotionboardError, NotFound, format_list
from motionboard.evaluator.published import find_comparable_rows
from motionboard.reporting.charts.entry_charts import EntryCharts, build_joint_heatmaps
from motionboard.reporting.differences import (
    MAX_ENTRIES,
    build_labels,
    compute_differences,
    list_shared_scenes,
)
from motionboard.store.challenges.rules import get_rules
from motionboard.store.leaderboard.comparison import load_selected_entries
from motionboard.store.leaderboard.entries import Entry

router = APIRouter()


class ComparisonPageQuery(ComparisonQuery, FilteredQuery):
    pass


@router.get("/benchmarks/{name}/compare")
def show_comparison(
    request: Request,
    site: CurrentSite,
    viewer: Viewer,
    benchmark: VisibleBenchmark,
    query: Annotated[ComparisonPageQuery, Query()],
) -> Response:
    entries: list[Entry] = []
    error: MotionboardError | None = None
    requested_ids, missing_ids = list(dict.fromkeys(query.id)), []
    for submission_id in requested_ids[:MAX_ENTRIES]:
        try:
            entries += load_selected_entries(site, viewer, benchmark, [submission_id], min_count=1)
        except NotFound:
            missing_ids.append(submission_id)
    if missing_ids:
        error = NotFound(
            f"Left out, because it has no scores that you can see on {benchmark.name}: "
            f"submission {format_list(missing_ids, MAX_ENTRIES)}."
        )
    elif len(requested_ids) > MAX_ENTRIES:
        error = InvalidInput(
            f"At most {MAX_ENTRIES} entries can be compared, and {len(requested_ids)} were "
            f"selected. These are the first {MAX_ENTRIES}."
        )
    scenes = list_shared_scenes(benchmark, entries)
    view = query.resolve_view(benchmark, scenes[0] if scenes else None)
    labels, ids = build_labels(entries), [entry.submission_id for entry in entries]
    context: dict[str, object] = {
        "benchmark": benchmark,
        "rules": get_rules(site, benchmark),
        "view": view,
        "scenes": scenes,
        "labels": labels,
        "ids": ids,
        "link": partial(build_view_query, view, {"id": ids}),
        "link_with_ids": lambda new_ids: build_view_query(view, {"id": new_ids}),
        "comparison_choices": list_comparison_choices(request, viewer, benchmark, view, ids),
        "max_entries": MAX_ENTRIES,
    }
    if len(entries) < 2 or not scenes:
        return render_form_page(request, "comparison/selection.html", error, **context)
    return render_form_page(
        request,
        "comparison/results.html",
        error,
        **context,
        **build_motion_context(site, viewer, benchmark, entries, view),
        differences={s: compute_differences(benchmark, entries, s, view.column) for s in scenes},
        plots=EntryCharts(benchmark, labels),
        heatmaps=build_joint_heatmaps(
            labels, load_visible_joint_errors(site, viewer, benchmark, entries, view.scene)
        ),
        published_rows=find_comparable_rows(benchmark, view.term, view.scene),
    )
