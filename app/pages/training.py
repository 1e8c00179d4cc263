"""The admin form that starts a training run, and the page of a run."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from motionboard.app.dependencies import Admin, CurrentSite, CurrentUser, FormFields, Viewer
from motionboard.app.pages.forms import render_form_page, require_confirmation
from motionboard.app.pages.reproductions import render_reproduction
from motionboard.app.templating import render_page
from motionboard.evaluator.benchmark import open_benchmark
from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.protocol import OVERALL
from motionboard.models import registry, run_config
from motionboard.models.settings import SETTINGS
from motionboard.models.training.progress import convert_to_metric_unit, format_with_unit
from motionboard.reporting.cells import build_cell
from motionboard.reporting.charts.layout import (
    STYLE_COUNT,
    Chart,
    Point,
    Series,
    build_auto_axis,
    build_count_axis,
)
from motionboard.store.boards.service import list_benchmarks, load_board_benchmark
from motionboard.store.challenges.data_access import get_access
from motionboard.store.leaderboard.entries import load_entries
from motionboard.store.site import Site
from motionboard.store.tables import Run, Submission, User
from motionboard.store.training import promotion
from motionboard.store.training import reports as training_reports
from motionboard.store.training import service as training_service

router = APIRouter()

_MAX_RUNS = 100


@router.get("/admin/training")
def show_training_form(request: Request, site: CurrentSite, admin: Admin) -> Response:
    return _render_form(request, site, admin, {})


@router.post("/admin/training")
def start_run(request: Request, site: CurrentSite, admin: Admin, form: FormFields) -> Response:
    overrides = {name: form[name] for name in SETTINGS if form.get(name)}
    seeds = form.get("seeds", "").replace(",", " ").split()
    try:
        benchmark = open_benchmark(site.home, form.get("benchmark", ""))
        config = run_config.parse_run_config(form.get("model", ""), overrides, seeds)
        hyperparameters = config.get_hyperparameters(benchmark)
        run = training_service.start_run(
            site, admin, benchmark, config.model, hyperparameters, config.seeds
        )
    except MotionboardError as error:
        return _render_form(request, site, admin, form, error)
    return RedirectResponse(f"/runs/{run.id}", 303)


@router.get("/runs/{id}")
def show_run(request: Request, site: CurrentSite, viewer: Viewer, id: int) -> Response:
    run = training_service.get_run(site, viewer, id)
    if run.is_reproduction:
        return render_reproduction(request, site, viewer, run)
    report = training_reports.build_run_report(site, viewer, run)
    benchmark = load_board_benchmark(site, run.board)
    metric = benchmark.protocol.ranking.metric
    losses, errors = [], []
    for style, seed in enumerate(report.progress):
        name = f"Seed {seed.seed}"
        steps = [Point(step / seed.steps_per_epoch, loss) for step, loss in seed.losses]
        losses.append(Series(name, steps, style % STYLE_COUNT, markers=len(steps) == 1))
        epochs = [
            Point(
                e.epoch,
                convert_to_metric_unit(metric, e.validation_mm),
                is_highlighted=e.epoch == seed.best_epoch,
            )
            for e in seed.history
        ]
        errors.append(Series(name, epochs, style % STYLE_COUNT))
    model, test_cell = registry.MODELS.get(run.model), None
    if report.status == "done":
        *_, entry = load_entries(site, benchmark, Submission.id == run.submission_id)
        test_cell = build_cell(benchmark, entry, OVERALL, benchmark.protocol.ranking)
    return render_page(
        request,
        "training/run.html",
        report=report,
        test_cell=test_cell,
        benchmark=benchmark,
        benchmark_title=run.board.title,
        losses=_build_epoch_chart("Training loss", "", run, losses),
        errors=_build_epoch_chart(f"Validation {metric.title}", metric.unit, run, errors),
        settings=SETTINGS,
        default_hyperparameters=model.get_hyperparameters(benchmark) if model else {},
        format_with_unit=format_with_unit,
        has_weights=training_service.has_weights(run),
        access=get_access(site, viewer, run.board),
    )


@router.post("/runs/{id}/cancel")
def cancel_run(request: Request, site: CurrentSite, user: CurrentUser, id: int) -> Response:
    consequence = "Training stops, and a cancelled run cannot be resumed."
    require_confirmation(request, f"Cancel run {id}?", consequence, button="Cancel the run")
    training_service.cancel_run(site, user, id)
    return RedirectResponse(f"/runs/{id}", 303)


@router.post("/runs/{id}/promote")
def promote_run(site: CurrentSite, admin: Admin, id: int) -> Response:
    promotion.promote_run(site, admin, training_service.get_run(site, admin, id))
    return RedirectResponse(f"/runs/{id}", 303)


def _build_epoch_chart(title: str, unit: str, run: Run, series: list[Series]) -> Chart | None:
    if not (values := [point.y for line in series for point in line.points]):
        return None
    x = build_count_axis("Epoch", run.settings["epochs"])
    return Chart(title, x, build_auto_axis(unit, values), [line for line in series if line.points])


def _render_form(
    request: Request,
    site: Site,
    admin: User,
    form: dict[str, str],
    error: MotionboardError | None = None,
) -> Response:
    return render_form_page(
        request,
        "training/form.html",
        error,
        models=registry.TRAINABLE_MODELS,
        settings=SETTINGS,
        default_seed=run_config.DEFAULT_SEED,
        benchmarks=list_benchmarks(site),
        runs=[
            training_reports.build_run_summary(site, admin, run)
            for run in training_service.list_runs(site, admin, limit=_MAX_RUNS)
        ],
        form=form,
    )
