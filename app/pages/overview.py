"""The home page, and the pages for a benchmark's data, published results and the API docs."""

from fastapi import APIRouter, Request, Response

from motionboard.app.dependencies import CurrentSite, NamedBenchmark, Viewer
from motionboard.app.leaderboard_query import ViewQuery, get_current_ranking
from motionboard.app.templating import render_page
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.published import list_papers, load_papers
from motionboard.store.boards.service import get_board, list_benchmarks
from motionboard.store.challenges.data_access import get_access
from motionboard.store.challenges.rules import get_rules
from motionboard.store.challenges.runtime import get_runtime
from motionboard.store.challenges.visibility import get_partition
from motionboard.store.evaluations.baselines import ensure_baseline_entries
from motionboard.store.leaderboard.entries import Entry
from motionboard.store.leaderboard.viewer import WindowViewer
from motionboard.store.site import Site
from motionboard.store.training import service as training_service

router = APIRouter()

_MAX_SHOWCASE_CANDIDATES = 5


@router.get("/")
@router.get("/benchmarks")
def show_home(request: Request, site: CurrentSite, viewer: Viewer) -> Response:
    cards, archived_titles, showcase, showcase_title = [], {}, None, None
    for benchmark in list_benchmarks(site):
        rules = get_rules(site, benchmark, ensure_baseline_entries(site, benchmark))
        if rules.archived:
            archived_titles[benchmark.name] = rules.title or benchmark.name
            continue
        shows_final_ranking = rules.phase == "closed" and benchmark.private is not None
        partition = get_partition(site, None, benchmark, private=shows_final_ranking)
        ranking = get_current_ranking(request, partition, ViewQuery().resolve_view(partition))
        cards.append((ranking, ranking.list_rows(slice(3)), rules))
        if not showcase:
            showcase = _find_showcase(request, site, benchmark)
            showcase_title = rules.title or benchmark.name
    return render_page(
        request,
        "home.html",
        cards=cards,
        archived_titles=archived_titles,
        showcase=showcase,
        showcase_title=showcase_title,
        runs=training_service.list_active_runs(site, viewer),
    )


def _find_showcase(
    request: Request, site: Site, benchmark: Benchmark
) -> tuple[Benchmark, Entry] | None:
    """Return the best entry whose prediction and true motion a logged-out visitor may see."""
    access = get_access(site, None, get_board(site, benchmark))
    if not (access.inputs and access.futures):
        return None
    ranking = get_current_ranking(request, benchmark, ViewQuery().resolve_view(benchmark))
    for entry in ranking.list_top_entries(_MAX_SHOWCASE_CANDIDATES):
        if entry.analysed and WindowViewer(site, None, benchmark, [entry]).scenes:
            return benchmark, entry
    return None


@router.get("/benchmarks/{name}/data")
def show_benchmark_data(
    request: Request, site: CurrentSite, viewer: Viewer, benchmark: NamedBenchmark
) -> Response:
    board = get_board(site, benchmark)
    return render_page(
        request,
        "benchmark/data.html",
        benchmark=benchmark,
        access=get_access(site, viewer, board),
        contact=site.settings.contact_text,
        licence=board.licence,
        rules=get_rules(site, benchmark, board),
        runtime=get_runtime(site, board),
        paper=next(iter(list_papers(benchmark)), None),
    )


@router.get("/published")
def show_published(request: Request, _: Viewer) -> Response:
    return render_page(request, "published.html", papers=load_papers())


@router.get("/docs")
def show_api_docs(request: Request, _: Viewer) -> Response:
    return render_page(request, "api_docs.html")
