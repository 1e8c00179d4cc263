"""The reports on a submission that every interface shows."""

from datetime import datetime

from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from sqlalchemy import bindparam, select

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import NotFound
from motionboard.evaluator.inference_cost import Cost
from motionboard.evaluator.results import RankingScore, Score, build_ranking_score, build_score_list
from motionboard.reporting.levels import Level, compute_level
from motionboard.store.challenges.data_access import are_inputs_hidden, require_access
from motionboard.store.challenges.visibility import (
    get_redacted_fields,
    get_submission_partition,
    is_author_hidden,
)
from motionboard.store.evaluations import baselines
from motionboard.store.evaluations.service import (
    IS_PRIVATE,
    build_partition_condition,
    decode_means,
    load_window_errors,
)
from motionboard.store.jobs.health import is_delayed
from motionboard.store.jobs.queue import get_fraction_done, get_job_status, get_queue_position
from motionboard.store.site import Site
from motionboard.store.tables import PENDING, Evaluation, Run, Status, Submission, User, Visibility

_LATEST_EVALUATION = {
    is_private: select(Evaluation)
    .where(Evaluation.submission_id == bindparam("submission"))
    .where(IS_PRIVATE if is_private else ~IS_PRIVATE)
    .order_by(Evaluation.id.desc())
    .limit(1)
    for is_private in (False, True)
}

_DELAY_NOTICE = "The server cannot score it now. It is saved, and will be scored after the outage."


class Provenance(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    evaluation_id: int = Field(
        validation_alias=AliasChoices("id", "evaluation_id"),
        description="`/results/{evaluation_id}` is the permanent page of these scores",
    )
    data_hash: str
    file_hash: str | None = Field(description="Null for an anonymous entry of another account")
    code_version: str
    protocol_version: int
    seed: int | None
    device: str
    created_at: datetime


class StoredFile(BaseModel):
    name: str
    size: int | None
    sha256: str | None = Field(description="Null, like `size`, for another's anonymous entry")
    seed: int | None = Field(
        default=None,
        exclude_if=lambda seed: seed is None,
        description="The number of its seed, from 1, if the files were sent as seeds",
    )
    deleted_at: datetime | None = Field(
        default=None,
        exclude_if=lambda deleted_at: deleted_at is None,
        description="When the site deleted this large file, if it has",
    )


class Summary(BaseModel):
    id: int
    status: Status
    error: str | None
    level: Level = Field(description="Predictions, until the site has run the model")
    verified: bool
    reproduced: bool = Field(description="Whether this site trained it from its author's code")
    reference: bool = Field(description="Whether it is a built-in model that this site trained")
    benchmark: str
    method: str
    owner: str
    description: str
    paper_url: str
    code_url: str
    visibility: Visibility
    created_at: datetime
    team: str | None
    anonymous: bool = Field(description="Others then see no owner, team, links or file details")
    final: bool = Field(description="Whether it has been chosen for the final ranking")
    late: bool = Field(description="Whether it was submitted after the close")
    hidden_because: str | None = Field(description="Why an admin has taken it off the board")
    server_fault: bool = Field(description="Whether it failed through no fault of its own")


class Report(Summary):
    data_label: str = Field(description="Whether the data is official, synthetic or the host's own")
    private_scores: bool = Field(description="Whether the scores are of the private recordings")
    rescoring_error: str | None = Field(description="Why scoring it again failed, if it did")
    queue_position: int | None = Field(description="1 is next; null unless the status is queued")
    delay: str | None = Field(description="Set while it is queued because of a server outage")
    fraction_done: float | None = Field(description="While it is running, if that takes a while")
    files: list[StoredFile]
    notes: list[str] = Field(description="What the reader did to the files")
    provenance: Provenance | None
    cost: Cost | None
    seed_count: int | None = Field(description="If the scores are means over several seeds")
    run_id: int | None = Field(description="The training run of a reference or reproduced entry")
    training: bool = Field(description="Whether its code is being trained, or waits for that")
    ranking_score: RankingScore | None = Field(description="Null without an overall score")
    scores: list[Score]


class Analysis(BaseModel):
    status: Status = Field(description="Of the analysis, which follows the scores")
    plausibility: list[Score]
    joint_errors: dict[str, dict[str, float]] = Field(
        description="For each scene, each joint's error in mm, averaged over the horizons. "
        "Empty if the test inputs are hidden from you."
    )


def build_summary(submission: Submission) -> Summary:
    """Return the summary with no field redacted, as an owner or admin sees it."""
    reproduced, reference = submission.reproduced and submission.verified, submission.owner is None
    return Summary(
        id=submission.id,
        status=submission.status,
        error=submission.error,
        level=compute_level(
            verified=submission.verified, reproduced=reproduced, reference=reference
        ),
        verified=submission.verified,
        reproduced=reproduced,
        reference=reference,
        benchmark=submission.board.name,
        method=submission.method,
        owner=submission.owner.name if submission.owner else baselines.REFERENCE_OWNER,
        description=submission.description,
        paper_url=submission.paper_url,
        code_url=submission.code_url,
        visibility=submission.visibility,
        created_at=submission.created_at,
        team=submission.team.name if submission.team else None,
        anonymous=submission.anonymous,
        final=submission.final,
        late=submission.late,
        hidden_because=submission.hidden_because,
        server_fault=submission.server_fault,
    )


def build_report(
    site: Site,
    submission: Submission,
    evaluation: Evaluation | None = None,
    *,
    viewer: User | None = None,
    private: bool = False,
) -> Report:
    """Return the report as `viewer` may see it. `evaluation` defaults to the latest one."""
    private = evaluation.public_evaluation_id is not None if evaluation else private
    benchmark = get_submission_partition(site, viewer, submission, private=private)
    position = delay = fraction = run_id = ranking_score = None
    scores, is_training = [], False
    if submission.status == "done":
        evaluation = evaluation or get_latest_evaluation(site, benchmark, submission)
        means = decode_means(benchmark, evaluation.recording_means, evaluation.protocol_version)
        by_seed = evaluation.scores_by_seed or ()
        scores = build_score_list(benchmark, evaluation.scores, by_seed, means)
        ranking_score = build_ranking_score(benchmark, evaluation.scores, by_seed, means)
    with site.open_read_session() as session:
        if submission.status == "queued":
            position = get_queue_position(session, submission)
            delay = _DELAY_NOTICE if is_delayed(session, submission) else None
        elif submission.status == "running":
            fraction = get_fraction_done(session, submission)
        if submission.owner is None or submission.reproduced:
            runs = select(Run.id, Run.status.in_(PENDING)).where(Run.submission_id == submission.id)
            run_id, is_training = session.execute(runs).first() or (None, False)
    fields = dict(build_summary(submission)) | {
        "data_label": benchmark.label,
        "private_scores": private,
        "rescoring_error": submission.rescoring_error,
        "queue_position": position,
        "delay": delay,
        "fraction_done": fraction,
        "files": submission.files,
        "notes": evaluation.notes if evaluation else [],
        "provenance": evaluation and _build_provenance(site, viewer, submission, evaluation),
        "cost": evaluation and evaluation.cost,
        "seed_count": evaluation and (len(evaluation.scores_by_seed or ()) or None),
        "run_id": run_id,
        "training": is_training,
        "ranking_score": ranking_score,
        "scores": scores,
    }
    return Report.model_validate(fields | get_redacted_fields(site, viewer, submission))


def build_analysis(
    site: Site, viewer: User | None, benchmark: Benchmark, submission: Submission
) -> Analysis:
    """Return the analysis of `submission` on the partition `benchmark`."""
    # Read the job first: once it is deleted, its results are committed.
    pending = get_job_status(site, get_public_evaluation(site, submission))
    evaluation = get_latest_evaluation(site, benchmark, submission)
    is_withheld = are_inputs_hidden(viewer, submission.board)
    return Analysis.model_validate(
        {
            "status": "done" if evaluation.plausibility else pending or "failed",
            "plausibility": build_score_list(benchmark, evaluation.plausibility or {}),
            "joint_errors": {} if is_withheld else evaluation.joint_errors or {},
        }
    )


def get_window_errors(
    site: Site, viewer: User | None, benchmark: Benchmark, submission: Submission
) -> bytes:
    """Return the per-window errors as .npz bytes.

    They require access to the futures, which a few sets of distances suffice to reconstruct.
    """
    require_access(site, viewer, submission.board, futures=True)
    return load_window_errors(site, get_latest_evaluation(site, benchmark, submission).id)


def list_evaluation_history(
    site: Site, viewer: User | None, benchmark: Benchmark, submission: Submission
) -> list[Provenance]:
    """Return the provenance of each evaluation on the partition `benchmark`, newest first."""
    conditions = Evaluation.submission_id == submission.id, build_partition_condition(benchmark)
    with site.open_read_session() as session:
        query = select(Evaluation).where(*conditions).order_by(Evaluation.id.desc())
        evaluations = session.scalars(query).all()
    return [_build_provenance(site, viewer, submission, evaluation) for evaluation in evaluations]


def _build_provenance(
    site: Site, viewer: User | None, submission: Submission, evaluation: Evaluation
) -> Provenance:
    provenance = Provenance.model_validate(evaluation)
    if is_author_hidden(site, viewer, submission):
        provenance.file_hash = None
    return provenance


def get_public_evaluation(site: Site, submission: Submission) -> Evaluation:
    """Return the latest public evaluation, whose job analyses both partitions."""
    return _query_latest_evaluation(site, submission, private=False)


def get_latest_evaluation(site: Site, benchmark: Benchmark, submission: Submission) -> Evaluation:
    return _query_latest_evaluation(site, submission, private=benchmark.is_private)


def _query_latest_evaluation(site: Site, submission: Submission, *, private: bool) -> Evaluation:
    with site.open_read_session() as session:
        evaluation: Evaluation | None = session.scalar(
            _LATEST_EVALUATION[private], {"submission": submission.id}
        )
    if evaluation is None:
        raise NotFound(f"Submission {submission.id} has no scores.")
    return evaluation
