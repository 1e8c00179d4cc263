"""Routes for the motion viewer: the list of test windows, and the motion of one window."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response
from pydantic_core import to_json

from motionboard.app.dependencies import CurrentSite, Viewer, VisibleBenchmark
from motionboard.evaluator.names import resolve_column
from motionboard.reporting.viewer_json import Catalogue, Window, build_catalogue, build_window
from motionboard.store.leaderboard.comparison import load_selected_entries
from motionboard.store.leaderboard.viewer import WindowViewer

router = APIRouter(prefix="/benchmarks/{name}/windows", tags=["comparison"])


def _create_window_viewer(
    site: CurrentSite,
    viewer: Viewer,
    benchmark: VisibleBenchmark,
    id: Annotated[list[int], Query(description="Repeat it for each of up to six submissions")],
    metric: Annotated[str | None, Query(description="The metric of the windows' errors")] = None,
    horizon_ms: Annotated[int | None, Query(description="Default: the mean over horizons")] = None,
) -> WindowViewer:
    entries = load_selected_entries(site, viewer, benchmark, id, min_count=1)
    column = resolve_column(benchmark.protocol, metric, horizon_ms)
    return WindowViewer(site, viewer, benchmark, entries, column)


VisibleWindows = Annotated[WindowViewer, Depends(_create_window_viewer)]


@router.get("", name="catalogue", response_model=Catalogue)
def list_windows(benchmark: VisibleBenchmark, windows: VisibleWindows) -> Response:
    """List the accessible windows, with the first submission's best, median and worst."""
    return _build_private_response(build_catalogue(benchmark, windows))


@router.get("/{scene}/{index}", name="window", response_model=Window)
def get_window(windows: VisibleWindows, scene: str, index: int) -> Response:
    """Return motion rounded to 1 mm. `future` and `error` require access to the test futures."""
    return _build_private_response(build_window(windows, scene, index))


def _build_private_response(content: Catalogue | Window) -> Response:
    headers = {"Cache-Control": "private, no-cache"}
    return Response(to_json(content), media_type="application/json", headers=headers)
