"""The reports of a training run that pages, the API and the command line share."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from motionboard.store.challenges.visibility import ANONYMOUS, is_author_hidden
from motionboard.store.jobs.queue import get_queue_position
from motionboard.store.site import Site
from motionboard.store.tables import Run, Status, User
from motionboard.store.training.promotion import (
    are_comparable,
    compute_validation_mm,
    find_reference_run,
)


class EpochReport(BaseModel):
    epoch: int
    loss: float
    validation_mm: float = Field(
        description="The board's ranking metric on the validation split, always in millimetres"
    )


class PreparationReport(BaseModel):
    title: str
    epochs: int
    step: int
    losses: list[float] = Field(description="The loss of each finished epoch")


class SeedReport(BaseModel):
    """A seed's progress. Submitted code has only `seed`, `device` and `seconds`."""

    seed: int
    device: str
    seconds: float
    step: int = 0
    steps_per_epoch: int = 0
    epochs: int = 0
    best_epoch: int | None = Field(None, description="The epoch whose weights are saved")
    history: list[EpochReport] = Field([], description="The epochs that were validated")
    losses: list[tuple[int, float]] = Field(
        [], description="Pairs of a step and the mean loss since the last pair"
    )
    preparations: list[PreparationReport] = Field(
        [], description="Pretraining stages. Steps, epochs and losses describe the final stage"
    )
    stage: int = Field(0, description="The number of finished pretraining stages")
    validation_windows: int = Field(0, description="How many windows each validation predicts")
    validated: int | None = Field(
        None, description="The windows predicted so far, during a validation"
    )


class RunSummary(BaseModel):
    id: int
    benchmark: str
    model: str = Field(description="A built-in model, or the method of submitted code")
    source_hash: str | None = Field(description="The SHA-256 of submitted code, or else null")
    settings: dict[str, int | float]
    seeds: list[int]
    status: Status = Field(description="Running until its weights are scored")
    error: str | None
    started_by: str
    created_at: datetime
    fraction_done: float
    seconds_left: float | None = Field(description="Remaining training time, once it has begun")
    submission_id: int | None = Field(
        description="The run's entry. A reference run has one once training has ended"
    )
    is_reference: bool = Field(description="Whether it is its model's current reference entry")


class RunReport(RunSummary):
    data_hash: str
    queue_position: int | None
    progress: list[SeedReport] = Field(description="The progress of each seed that has begun")
    validation_mm: float | None = Field(description="The saved epoch's error, averaged over seeds")
    reference_run_id: int | None = Field(description="The run that is the model's reference entry")
    outcome: str | None = Field(description="Whether the finished run is the reference, and why")


def build_run_summary(site: Site, viewer: User | None, run: Run) -> RunSummary:
    status, error, model, author = run.status, run.error, run.model, run.started_by.name
    if (entry := run.submission) and run.status == "done":
        status, error = "running" if entry.status == "queued" else entry.status, entry.error
    if entry and run.is_reproduction:
        model, author = entry.method, ANONYMOUS if is_author_hidden(site, viewer, entry) else author
        fraction, seconds_left = len(entry.files) / len(run.seeds), None
        error = entry.error
    else:
        fraction, seconds_left = estimate_progress(run.progress, len(run.seeds))
    reference = None
    if status == "done" and not run.is_reproduction:
        with site.open_read_session() as session:
            reference = find_reference_run(session, run)
    return RunSummary(
        is_reference=reference is not None and reference.id == run.id,
        id=run.id,
        benchmark=run.board.name,
        model=model,
        source_hash=run.source_hash,
        settings=run.settings,
        seeds=run.seeds,
        status=status,
        error=error,
        started_by=author,
        created_at=run.created_at,
        fraction_done=fraction,
        seconds_left=seconds_left if run.status == "running" else None,
        submission_id=run.submission_id,
    )


def build_run_report(site: Site, viewer: User | None, run: Run) -> RunReport:
    with site.open_read_session() as session:
        position = get_queue_position(session, run) if run.status == "queued" else None
        reference = None if run.is_reproduction else find_reference_run(session, run)
    summary = build_run_summary(site, viewer, run)
    has_outcome = summary.status == "done" and not run.is_reproduction
    rest = {
        "data_hash": run.board.data_hash,
        "queue_position": position,
        "progress": run.progress,
        "validation_mm": None if run.is_reproduction else compute_validation_mm(run),
        "reference_run_id": reference and reference.id,
        "outcome": _describe_outcome(run, reference) if has_outcome else None,
    }
    return RunReport.model_validate(dict(summary) | rest)


def _describe_outcome(run: Run, reference: Run | None) -> str:
    """Say whether the finished `run` is the reference entry, and compare it with `reference`."""
    if reference is None:
        return f"Run {run.id} is not on the board, and {run.model} has no reference entry."
    if reference.id == run.id:
        return f"Run {run.id} is now the reference entry for {run.model}."
    outcome = f"Run {run.id} is not the reference entry for {run.model}; run {reference.id} is."
    error, reference_error = compute_validation_mm(run), compute_validation_mm(reference)
    if error is None or reference_error is None or not are_comparable(run, reference):
        return f"{outcome} They were validated on different windows, so they cannot be compared."
    return (
        f"{outcome} The validation error is {error:.1f} mm for run {run.id} and "
        f"{reference_error:.1f} mm for run {reference.id}."
    )


def estimate_progress(
    progress: list[dict[str, Any]], seed_count: int
) -> tuple[float, float | None]:
    """Return the finished fraction of the final stage's steps, and the remaining seconds."""
    if not (step_count := sum(seed["step"] for seed in progress)):
        return 0, None
    fraction = step_count / (seed_count * progress[0]["epochs"] * progress[0]["steps_per_epoch"])
    pretraining_s = [seed.get("preparation_seconds", 0) for seed in progress]
    final_stage_s = sum(seed["seconds"] for seed in progress) - sum(pretraining_s)
    return fraction, final_stage_s * (1 / fraction - 1) + max(
        0, seed_count * pretraining_s[0] - sum(pretraining_s)
    )
