"""Builds and commits `Evaluation` rows from results, and decodes their arrays."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.inference_cost import NOISE_SEED, Cost
from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.results import Result
from motionboard.evaluator.seeds import average_results
from motionboard.store.boards.service import lock_board, mark_changed
from motionboard.store.files import submission_files
from motionboard.store.jobs import leases
from motionboard.store.jobs.queue import enqueue_job
from motionboard.store.site import Site
from motionboard.store.tables import Evaluation, Submission
from motionboard.store.validation import replace_unprintable
from motionboard.version import __version__

# Not `IS NULL`, for which either database may walk the column's whole index for each submission.
IS_PRIVATE = func.coalesce(Evaluation.public_evaluation_id, 0) > 0


def build_evaluations(
    submission: Submission, results: Sequence[Result], costs: Sequence[Cost] = ()
) -> tuple[Evaluation, Evaluation | None]:
    """Return the evaluations of the public partition and, if there is one, the private one."""
    private = list_private_results(results)
    return (
        build_evaluation(submission, results, costs),
        build_evaluation(submission, private, costs) if private else None,
    )


def build_partition_condition(benchmark: Benchmark) -> ColumnElement[bool]:
    """Select the evaluations of the partition, public or private, that `benchmark` represents."""
    return IS_PRIVATE if benchmark.is_private else ~IS_PRIVATE


def list_private_results(results: Sequence[Result]) -> list[Result]:
    return [result.private for result in results if result.private]


def add_evaluations(session: Session, public: Evaluation, private: Evaluation | None) -> None:
    session.add(public)
    session.flush()
    if private:
        private.public_evaluation_id = public.id
        session.add(private)


def commit_evaluation(
    site: Site,
    lease: leases.Lease[Submission],
    evaluation: Evaluation,
    private: Evaluation | None = None,
    *,
    was_short: bool = True,
) -> leases.Lease[Evaluation] | None:
    """Commit the status, the scores and an analysis job together, or raise `LeaseLost`.

    Return a lease on the analysis job. Leave it queued and return None if a scoring job is waiting
    and this one `was_short`, since its results are then cheap to recompute.
    """
    with site.begin_transaction() as session:
        lock_board(session, lease.subject.board_id)
        leases.complete_job(session, lease)
        add_evaluations(session, evaluation, private)
        is_deferred = was_short and leases.has_waiting_scoring_job(session)
        job = enqueue_job(session, "analysis", evaluation.id, lease.queue)
        analysis_lease = None if is_deferred else leases.lease_analysis(job, lease, evaluation)
        is_verified = evaluation.cost is not None
        mark_changed(session, lease.subject, verified=is_verified, rescoring_error=None)
    return analysis_lease


def build_evaluation(
    submission: Submission, results: Sequence[Result], costs: Sequence[Cost] = ()
) -> Evaluation:
    """Return an evaluation that averages `results`, one per seed."""
    mean, benchmark = average_results(results), results[0].benchmark
    arrays: dict[str, Any] = {
        f"{name}.ids": scene.ids for name, scene in benchmark.scenes.items() if name in mean.values
    }
    arrays |= mean.window_errors
    np.savez(errors := io.BytesIO(), **arrays)
    # The largest model's fastest run, so that a small seed cannot lower the entry's cost.
    cost = min(
        costs, key=lambda cost: (-(cost["parameters"] or 0), cost["ms_per_window"]), default=None
    )
    return Evaluation(
        submission_id=submission.id,
        scores=mean.values,
        scores_by_seed=list(mean.by_seed) or None,
        cost=cost,
        notes=[replace_unprintable(note) for note in mean.notes],
        window_errors=errors.getvalue(),
        recording_means=encode_means(benchmark, arrays, benchmark.protocol.version),
        data_hash=benchmark.data_hash,
        file_hash=submission_files.compute_file_hash(submission),
        code_version=__version__,
        protocol_version=benchmark.protocol.version,
        seed=NOISE_SEED
        if cost and submission.files and benchmark.protocol.family.takes_noise
        else None,
        device=cost["device"] if cost else "cpu",
    )


def load_window_errors(site: Site, evaluation_id: int) -> bytes:
    query = select(Evaluation.window_errors).where(Evaluation.id == evaluation_id)
    with site.open_read_session() as session:
        return session.scalars(query).one()


def load_joint_errors(site: Site, evaluation_id: int, scene: str) -> dict[str, float] | None:
    query = select(Evaluation.joint_errors).where(Evaluation.id == evaluation_id)
    with site.open_read_session() as session:
        return (session.scalar(query) or {}).get(scene)


def encode_means(benchmark: Benchmark, window_errors: Mapping[str, Floats], version: int) -> bytes:
    """Encode `Benchmark.recording_means` with the rows of that protocol `version`."""
    rows = benchmark.protocol.get_stored_rows(version)
    return benchmark.compute_recording_means(window_errors)[rows].astype("<f8").tobytes()


def decode_means(benchmark: Benchmark, encoded: bytes | None, version: int) -> Floats | None:
    """Decode means of protocol `version` as (today's window columns, recordings).

    Columns that `version` lacks are NaN. A version newer than this code's has no known layout.
    """
    protocol = benchmark.protocol
    if encoded is None or version > protocol.version:
        return None
    rows, column_count = protocol.get_stored_rows(version), len(protocol.window_columns)
    recording_count = sum(len(group.recording_sizes) for group in benchmark.groups.values())
    stored = np.frombuffer(encoded, "<f8").reshape(len(rows), recording_count)
    if len(rows) == column_count:
        return stored
    means = np.full((column_count, recording_count), np.nan)
    means[rows] = stored
    return means
