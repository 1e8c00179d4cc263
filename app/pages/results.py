"""The submission page, the permanent page of each result, and the badge."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from motionboard.app.dependencies import CurrentSite, Viewer
from motionboard.app.leaderboard_query import (
    FilteredQuery,
    ViewQuery,
    build_view_query,
    get_current_ranking,
    is_in_final_ranking,
)
from motionboard.app.pages.entry_context import (
    build_motion_context,
    list_comparison_choices,
    load_visible_joint_errors,
)
from motionboard.app.pages.forms import render_form_page
from motionboard.app.templating import render_page, templates
from motionboard.evaluator.errors import MotionboardError, NotFound
from motionboard.reporting.cells import build_cell
from motionboard.reporting.charts.entry_charts import EntryCharts, build_joint_heatmaps
from motionboard.reporting.differences import build_labels, list_shared_scenes
from motionboard.store.challenges import visibility
from motionboard.store.challenges.data_access import get_access
from motionboard.store.challenges.rules import get_rules
from motionboard.store.jobs import queue as job_queue
from motionboard.store.leaderboard.entries import load_entry
from motionboard.store.site import Site
from motionboard.store.submissions.queries import list_listed_namesakes
from motionboard.store.submissions.reports import (
    build_analysis,
    build_report,
    list_evaluation_history,
)
from motionboard.store.tables import User
from motionboard.store.validation import Edits

router = APIRouter()


class BadgeQuery(ViewQuery):
    private: bool = False


class EntryQuery(BadgeQuery, FilteredQuery):
    pass


EntryQueryParams = Annotated[EntryQuery, Query()]


@router.get("/submissions/{id}")
def show_submission(
    request: Request, site: CurrentSite, viewer: Viewer, id: int, query: EntryQueryParams
) -> Response:
    return render_submission(request, site, viewer, id, query)


def render_submission(
    request: Request,
    site: Site,
    viewer: User | None,
    id: int,
    query: EntryQuery,
    error: MotionboardError | None = None,
    edited: dict[str, str] | None = None,
) -> Response:
    """Render submission `id`. After a rejected edit, show `error` and keep the `edited` fields."""
    submission = visibility.get_submission(site, viewer, id)
    benchmark = visibility.get_submission_partition(site, viewer, submission, private=query.private)
    report = build_report(site, submission, viewer=viewer, private=query.private)
    original = report.model_dump(include={*Edits.model_fields})
    can_manage = visibility.is_owner_or_admin(site, viewer, submission)
    render = partial(
        render_form_page,
        request,
        original=original,
        form=original | (edited or {}),
        report=report,
        benchmark=benchmark,
        rules=get_rules(site, benchmark, submission.board),
        is_in_final_ranking=report.final and is_in_final_ranking(request, submission),
        namesakes=list_listed_namesakes(site, submission) if can_manage else [],
        can_manage=can_manage,
        is_author=visibility.is_author(site, viewer, submission.owner_id, submission.team_id),
        can_see_private=visibility.can_see_private(viewer, submission.board),
        access=get_access(site, viewer, submission.board),
    )
    if report.provenance is None:
        return render("submissions/submission.html", error)
    # Read the status before the entry, so that a "done" status never accompanies older data.
    analysis = build_analysis(site, viewer, benchmark, submission).status
    entry = load_entry(site, benchmark, report.provenance.evaluation_id)
    scenes = list_shared_scenes(benchmark, [entry])
    view = query.resolve_view(benchmark, scenes[0])
    ranking = get_current_ranking(request, benchmark, view)
    leader = next((e for e in ranking.list_top_entries(2) if e.submission_id != id), None)
    references = (e for e in ranking.list_references() if e is not leader and e.submission_id != id)
    other_entries = filter(None, [leader, next(references, None)])
    return render(
        "submissions/scored.html",
        error,
        entry=entry,
        analysis=analysis,
        view=view,
        scenes=scenes,
        link=partial(build_view_query, view, {"private": query.private and "true"}),
        earlier_evaluations=list_evaluation_history(site, viewer, benchmark, submission)[1:],
        named_duplicate_ids=visibility.find_named_duplicates(site, viewer, submission),
        is_rescoring=job_queue.is_pending(site, submission),
        headline=build_cell(benchmark, entry, view.scene, view.column),
        row=ranking.find_row(id),
        total=len(ranking),
        leader=leader,
        comparison_choices=list_comparison_choices(request, viewer, benchmark, view, [id]),
        plots=EntryCharts(benchmark, build_labels([entry, *other_entries])),
        heatmaps=build_joint_heatmaps(
            {entry: ""}, load_visible_joint_errors(site, viewer, benchmark, [entry], view.scene)
        ),
        **build_motion_context(site, viewer, benchmark, [entry], view),
    )


@router.get("/results/{id}")
def show_result(request: Request, site: CurrentSite, viewer: Viewer, id: int) -> Response:
    """Show one evaluation, which later submissions and rescoring do not change."""
    submission, evaluation = visibility.get_result(site, viewer, id)
    benchmark = visibility.get_submission_partition(
        site, viewer, submission, private=evaluation.public_evaluation_id is not None
    )
    return render_page(
        request,
        "submissions/result.html",
        report=build_report(site, submission, evaluation, viewer=viewer),
        benchmark=benchmark,
        benchmark_title=submission.board.title,
        entry=load_entry(site, benchmark, id),
    )


@router.get("/submissions/{id}/badge.svg")
def show_badge(
    request: Request, site: CurrentSite, id: int, query: Annotated[BadgeQuery, Query()]
) -> Response:
    submission = visibility.get_submission(site, None, id)
    benchmark = visibility.get_submission_partition(site, None, submission, private=query.private)
    report = build_report(site, submission, private=query.private)
    if report.provenance is None:
        raise NotFound(f"Submission {id} has no scores.")
    entry = load_entry(site, benchmark, report.provenance.evaluation_id)
    view = query.resolve_view(benchmark, list_shared_scenes(benchmark, [entry])[0])
    ranking = get_current_ranking(request, benchmark, view)
    svg = templates.get_template("submissions/badge.svg").render(
        benchmark=benchmark,
        view=view,
        entry=entry,
        cell=build_cell(benchmark, entry, view.scene, view.column),
        row=ranking.find_row(id),
        total=len(ranking),
    )
    return Response(svg, media_type="image/svg+xml", headers={"Cache-Control": "no-cache"})
