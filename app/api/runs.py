"""Routes for the built-in models, and for training runs of those and of submitted code."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt

from motionboard.app.dependencies import (
    Admin,
    CurrentSite,
    CurrentUser,
    NamedBenchmark,
    PageNumber,
    Viewer,
)
from motionboard.app.downloads import build_bytes_response, build_storage_response
from motionboard.app.pagination import REST_PAGE_SIZE, fetch_page
from motionboard.models import registry, run_config
from motionboard.store.training import logs, promotion, source
from motionboard.store.training import reports as training_reports
from motionboard.store.training import service as training_service
from motionboard.store.training.logs import RunLog
from motionboard.store.training.reports import RunReport, RunSummary
from motionboard.store.training.source import SourceFile

router = APIRouter(tags=["training"])


class ModelInfo(BaseModel):
    name: str
    summary: str
    settings: dict[str, int | float] = Field(description="The first of `recipes`, or empty")
    recipes: dict[str, dict[str, int | float]] = Field(
        description="The default hyperparameters for each supported kind of benchmark"
    )


class RunRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str
    seeds: list[StrictInt] = [run_config.DEFAULT_SEED]
    settings: dict[str, StrictInt | StrictFloat] = Field({}, description="Overrides of defaults")


@router.get("/models", name="models")
def list_models() -> list[ModelInfo]:
    """List the built-in models."""
    return [
        ModelInfo(
            name=model.name,
            summary=model.summary,
            settings=model.default_hyperparameters,
            recipes=model.hyperparameters_by_key,
        )
        for model in registry.MODELS.values()
    ]


@router.post("/benchmarks/{name}/runs", name="start", status_code=202)
def start_run(
    response: Response, site: CurrentSite, admin: Admin, benchmark: NamedBenchmark, run: RunRequest
) -> RunReport:
    """Admins: train a model. It replaces the reference entry if its validation error is lower."""
    config = run_config.parse_run_config(run.model, run.settings, run.seeds)
    started_run = training_service.start_run(
        site, admin, benchmark, config.model, config.get_hyperparameters(benchmark), config.seeds
    )
    response.headers["Location"] = f"/api/v1/runs/{started_run.id}"
    return training_reports.build_run_report(site, admin, started_run)


@router.get("/runs", name="all_runs")
def list_runs(site: CurrentSite, viewer: Viewer, page: PageNumber = 1) -> list[RunSummary]:
    """List runs, newest first, 100 per page. Private runs are for their authors and admins."""
    runs = fetch_page(partial(training_service.list_runs, site, viewer), page, REST_PAGE_SIZE).rows
    return [training_reports.build_run_summary(site, viewer, run) for run in runs]


@router.get("/runs/{id}", name="run")
def get_run(site: CurrentSite, viewer: Viewer, id: int) -> RunReport:
    """Return a run's settings, seeds, progress and curves."""
    run = training_service.get_run(site, viewer, id)
    return training_reports.build_run_report(site, viewer, run)


@router.post("/runs/{id}/cancel", name="cancel")
def cancel_run(site: CurrentSite, user: CurrentUser, id: int) -> RunReport:
    """Cancel a run of your code or, as an admin, any run. A reference entry is unchanged."""
    training_service.cancel_run(site, user, id)
    return get_run(site, user, id)


@router.post("/runs/{id}/promote")
def promote_run(site: CurrentSite, admin: Admin, id: int) -> RunReport:
    """Admins: make a finished run its model's reference entry, whatever its validation error."""
    promotion.promote_run(site, admin, training_service.get_run(site, admin, id))
    return get_run(site, admin, id)


@router.get("/runs/{id}/weights", name="weights", response_class=FileResponse)
def download_weights(
    site: CurrentSite,
    viewer: Viewer,
    id: int,
    seed: Annotated[int | None, Query(description="Defaults to the first seed")] = None,
) -> Response:
    """Download the weights as safetensors, or the trained package of submitted code as a zip.

    This requires access to the benchmark's motion data.
    """
    key, name = training_service.get_weights_file(
        site, viewer, training_service.get_run(site, viewer, id), seed
    )
    return build_storage_response(site, key, name)


@router.get("/runs/{id}/log")
def read_run_log(
    site: CurrentSite,
    viewer: Viewer,
    id: int,
    offset: Annotated[int, Query(ge=0, lt=2**62, description="An earlier `next_offset`")] = 0,
) -> RunLog:
    """Return what submitted code has printed. This requires access to the motion data."""
    return logs.read_log(site, viewer, training_service.get_run(site, viewer, id), offset)


@router.get("/runs/{id}/log.txt", response_class=Response)
def download_run_log(site: CurrentSite, viewer: Viewer, id: int) -> Response:
    """Download the stored log as a text file."""
    text = read_run_log(site, viewer, id).text
    return build_bytes_response(text.encode(), f"run-{id}.txt", "text/plain")


@router.get("/runs/{id}/source")
def list_source_files(site: CurrentSite, viewer: Viewer, id: int) -> list[SourceFile]:
    """Return the path and text of each file of the submitted code that a run trains."""
    return source.list_source_files(site, training_service.get_run(site, viewer, id))


@router.get("/runs/{id}/source.zip", response_class=Response)
def download_source(site: CurrentSite, viewer: Viewer, id: int) -> Response:
    """Download those files as a package, which can be submitted again."""
    archive = source.load_source_archive(site, training_service.get_run(site, viewer, id))
    return build_bytes_response(archive, f"run-{id}-source.zip", "application/zip")
