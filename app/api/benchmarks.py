"""Routes for benchmarks, their downloads and their access settings."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from motionboard.app.dependencies import Admin, CurrentSite, NamedBenchmark, Viewer
from motionboard.app.downloads import build_file_response, build_stream_response
from motionboard.evaluator.benchmark import (
    MANIFEST_FILE,
    SAMPLE_FILE,
    Benchmark,
    Origin,
    Split,
    report_read_errors,
)
from motionboard.evaluator.downloads import expand_split_file, stream_sample
from motionboard.evaluator.errors import NotFound, format_list
from motionboard.evaluator.formats import checkpoint_detection
from motionboard.evaluator.integrity import list_ground_truth_files, verify_ground_truth
from motionboard.store.accounts import users
from motionboard.store.boards.service import get_board, list_benchmarks
from motionboard.store.challenges import data_access
from motionboard.store.challenges.profile import ProfileChanges, update_profile
from motionboard.store.evaluations.baselines import ensure_baseline_entries
from motionboard.store.maintenance import benchmark_deletion
from motionboard.store.site import Site
from motionboard.store.validation import Licence

router = APIRouter(prefix="/benchmarks", tags=["benchmarks"])


class SceneInfo(BaseModel):
    name: str
    code: str = Field(description="The dataset's own name for the scene")
    windows: int
    persons: int
    prediction_shape: list[int]


class MetricInfo(BaseModel):
    name: str
    title: str
    description: str
    unit: str
    better: str
    horizons_ms: list[int]


class BenchmarkInfo(BaseModel):
    name: str
    title: str = Field(description="Empty unless an admin has set one")
    description: str = Field(description="Markdown")
    archived: bool
    protocol: str
    protocol_spec: str = Field(
        description="The key or JSON from which a client builds the protocol"
    )
    dataset: str = Field(description="The dataset that defines the skeleton and windows")
    origin: Origin
    data_label: str
    sealed: bool
    data_hash: str
    window_counts: dict[Split, int]
    size_limit: int
    checkpoint_size_limit: int
    scenes: list[SceneInfo] = Field(description="The arrays of the inputs and of a prediction")
    board_scenes: list[str] = Field(description="The scenes that have a leaderboard")
    metrics: list[MetricInfo]


class Openness(BaseModel):
    motion_open: bool
    futures_open: bool


@router.get("", name="benchmarks")
def list_benchmark_infos(site: CurrentSite) -> list[BenchmarkInfo]:
    """List the benchmarks, except those whose files cannot be read."""
    return [_build_info(site, benchmark) for benchmark in list_benchmarks(site)]


@router.get("/{name}", name="benchmark")
def get_benchmark_info(site: CurrentSite, benchmark: NamedBenchmark) -> BenchmarkInfo:
    """Return a benchmark's scenes, metrics and data hash."""
    return _build_info(site, benchmark)


@router.patch("/{name}")
def update_benchmark(
    site: CurrentSite, admin: Admin, benchmark: NamedBenchmark, changes: ProfileChanges
) -> BenchmarkInfo:
    """Admins: set a benchmark's title or description, or archive it."""
    update_profile(site, benchmark, changes, actor=admin)
    return _build_info(site, benchmark)


@router.get("/{name}/deletion")
def summarize_deletion(
    site: CurrentSite, _: Admin, benchmark: NamedBenchmark
) -> benchmark_deletion.DeletionSummary:
    """Admins: count what would be deleted with a benchmark."""
    return benchmark_deletion.summarize_deletion(site, get_board(site, benchmark))


@router.delete("/{name}", status_code=204)
def delete_benchmark(
    site: CurrentSite,
    admin: Admin,
    benchmark: NamedBenchmark,
    confirm: Annotated[str, Query(description="The benchmark's name")],
) -> None:
    """Admins: delete a benchmark with its data, entries and runs. This cannot be undone."""
    benchmark_deletion.delete_benchmark(site, benchmark, confirm, actor=admin)


@router.get("/{name}/inputs", name="inputs", response_class=FileResponse)
def download_inputs(
    site: CurrentSite,
    viewer: Viewer,
    benchmark: NamedBenchmark,
    split: Split = "test",
    futures: Annotated[bool, Query(description="Include the test ground truth")] = False,
    packed: Annotated[
        bool, Query(description="Accept the library's layout, which stores each frame once")
    ] = False,
) -> Response:
    """Download an .npz with `SCENE` and `SCENE.ids`, and `SCENE.future` except for test inputs."""
    path = data_access.get_motion_file(site, viewer, benchmark, split, futures=futures)
    if packed or not benchmark.is_packed:
        return _build_download(benchmark, path)
    blocks = expand_split_file(benchmark, path)
    return build_stream_response(blocks, f"{benchmark.name}-{path.name}")


@router.get("/{name}/ground-truth", name="ground_truth", response_class=FileResponse)
def download_ground_truth(
    site: CurrentSite,
    viewer: Viewer,
    benchmark: NamedBenchmark,
    file: Annotated[str, Query(description="A path in the benchmark's directory")] = MANIFEST_FILE,
) -> FileResponse:
    """Download a file that scoring reads. This needs access to the test futures."""
    data_access.require_input_access(site, viewer, get_board(site, benchmark), futures=True)
    if file not in (files := list_ground_truth_files(benchmark)):
        raise NotFound(f"There is no such file. Expected one of {format_list(files, 30)}.")
    verify_ground_truth(benchmark)
    return _build_download(benchmark, benchmark.directory / file)


@router.get("/{name}/sample", name="sample", response_class=FileResponse)
def download_sample(site: CurrentSite, viewer: Viewer, benchmark: NamedBenchmark) -> Response:
    """Download constant-velocity predictions, as an example of a valid upload."""
    data_access.require_input_access(site, viewer, get_board(site, benchmark))
    if benchmark.is_packed:
        return build_stream_response(stream_sample(benchmark), f"{benchmark.name}-{SAMPLE_FILE}")
    return _build_download(benchmark, benchmark.sample_path)


@router.put("/{name}/access", name="set_openness", status_code=204)
def set_open_access(
    site: CurrentSite, admin: Admin, benchmark: NamedBenchmark, body: Openness
) -> None:
    """Admins: open the motion data to everyone, or the test futures to all who have the data."""
    data_access.set_open_access(
        site, benchmark, motion=body.motion_open, futures=body.futures_open, actor=admin
    )


@router.put("/{name}/licence", status_code=204)
def set_licence(site: CurrentSite, admin: Admin, benchmark: NamedBenchmark, body: Licence) -> None:
    """Admins: set the licence and credit that the benchmark's data page shows."""
    data_access.set_licence(site, benchmark, body, actor=admin)


@router.put("/{name}/access/{user}", name="allow", status_code=204)
def grant_motion_access(
    site: CurrentSite, admin: Admin, benchmark: NamedBenchmark, user: str
) -> None:
    """Admins: allow an account to download this benchmark's motion data."""
    data_access.set_motion_grant(site, users.get_user(site, user), benchmark, True, actor=admin)


@router.delete("/{name}/access/{user}", name="disallow", status_code=204)
def revoke_motion_access(
    site: CurrentSite, admin: Admin, benchmark: NamedBenchmark, user: str
) -> None:
    """Admins: revoke an account's access to this benchmark's motion data."""
    data_access.set_motion_grant(site, users.get_user(site, user), benchmark, False, actor=admin)


def _build_download(benchmark: Benchmark, path: Path) -> FileResponse:
    with report_read_errors(benchmark.directory):
        path.stat()
    return build_file_response(path, f"{benchmark.name}-{path.name}")


def _build_info(site: Site, benchmark: Benchmark) -> BenchmarkInfo:
    board = ensure_baseline_entries(site, benchmark)
    return BenchmarkInfo(
        name=benchmark.name,
        title=board.title,
        description=board.description,
        archived=board.archived,
        protocol=benchmark.protocol.name,
        protocol_spec=benchmark.protocol.spec,
        dataset=benchmark.protocol.dataset,
        origin=benchmark.origin,
        data_label=benchmark.label,
        sealed=benchmark.sealed,
        data_hash=benchmark.data_hash,
        window_counts=benchmark.window_counts,
        size_limit=benchmark.size_limit,
        checkpoint_size_limit=checkpoint_detection.SIZE_LIMIT,
        scenes=[
            SceneInfo(
                name=name,
                code=scene.code,
                windows=len(scene),
                persons=scene.persons,
                prediction_shape=list(scene.prediction_shape),
            )
            for name, scene in benchmark.scenes.items()
        ],
        board_scenes=benchmark.board_scenes,
        metrics=[
            MetricInfo.model_validate(metric, from_attributes=True)
            for metric in benchmark.protocol.metrics
        ],
    )
