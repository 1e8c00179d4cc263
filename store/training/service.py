"""Training runs: starting them, recording their progress and submitting their weights."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, select, update
from sqlalchemy.orm import Session

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import NotFound, format_list
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.integrity import verify_all_files
from motionboard.store import audit
from motionboard.store.boards.phases import require_not_archived
from motionboard.store.boards.service import increment_revision, load_board_benchmark, lock_board
from motionboard.store.challenges.data_access import require_access
from motionboard.store.challenges.visibility import IS_LISTED
from motionboard.store.errors import Conflict, Forbidden
from motionboard.store.evaluations.baselines import build_reference_entry, ensure_baseline_entries
from motionboard.store.files import submission_files
from motionboard.store.jobs import leases
from motionboard.store.jobs import queue as job_queue
from motionboard.store.site import Site
from motionboard.store.submissions import actions, staging
from motionboard.store.submissions.service import commit_submission
from motionboard.store.tables import (
    MAX_ID,
    PENDING,
    TRAIN_QUEUE,
    Board,
    Job,
    Membership,
    Run,
    Submission,
    User,
)
from motionboard.store.training.promotion import find_reference_run, is_better
from motionboard.store.training.reproductions import format_package_name, get_entry

_IS_REFERENCE = Run.source_hash.is_(None)
_IS_RETAINED = Run.board.has(Board.deleted_at.is_(None))
_IS_ACTIVE = Run.status.in_(PENDING) | Run.submission.has(Submission.status.in_(PENDING))


def start_run(
    site: Site,
    admin: User,
    benchmark: Benchmark,
    model: str,
    settings: dict[str, float],
    seeds: Sequence[int],
) -> Run:
    """Queue a run whose model, settings and seeds the model registry has validated."""
    if not admin.is_admin:
        raise Forbidden("Only admins can retrain a reference baseline.")
    benchmark.check_trainable()
    verify_all_files(benchmark)
    run = Run(
        board_id=ensure_baseline_entries(site, benchmark).id,
        started_by_id=admin.id,
        model=model,
        settings=settings,
        seeds=list(seeds),
        storage_key=secrets.token_hex(16),
    )
    site.storage.ensure_root()
    with site.begin_transaction() as session:
        lock_board(session, run.board_id)
        require_not_archived(session.get_one(Board, run.board_id))
        session.add(run)
        session.flush()
        job_queue.enqueue_job(session, "training", run.id, TRAIN_QUEUE)
        audit.record_event(
            session, admin, "start training", f"run {run.id}", f"{model} on {benchmark.name}"
        )
    job_queue.notify_workers(site, TRAIN_QUEUE)
    return get_run(site, admin, run.id)


def get_run(site: Site, viewer: User | None, run_id: int) -> Run:
    query = select(Run).where(Run.id == run_id, _build_visibility_condition(viewer))
    with site.open_read_session() as session:
        run = session.scalar(query) if 0 < run_id <= MAX_ID else None
    if run is None:
        raise NotFound(f"There is no training run {run_id}, or it is not public.")
    return run


def list_runs(site: Site, viewer: User | None, *, offset: int = 0, limit: int) -> list[Run]:
    """Return the runs that `viewer` may see, newest first."""
    query = select(Run).where(_build_visibility_condition(viewer)).order_by(Run.id.desc())
    with site.open_read_session() as session:
        return list(session.scalars(query.offset(offset).limit(limit)))


def list_active_runs(site: Site, viewer: User | None) -> list[Run]:
    """Return the reference runs that are waiting for training or scoring, oldest first."""
    conditions = _IS_REFERENCE, _IS_ACTIVE, _build_visibility_condition(viewer)
    query = select(Run).where(*conditions).order_by(Run.id)
    with site.open_read_session() as session:
        return list(session.scalars(query))


def cancel_run(site: Site, user: User, run_id: int) -> None:
    """Cancel a reproduction as one of its authors, or any run as an admin."""
    with suppress(NotFound):
        if (run := get_run(site, user, run_id)).is_reproduction:
            actions.apply_action(site, user, get_entry(run).id, "cancel")
            return
    if not user.is_admin:
        raise Forbidden("Only admins can cancel a run that does not train their own code.")
    if not job_queue.cancel_job(site, get_run(site, user, run_id)):
        # Read again, since training may have ended just now.
        entry = get_run(site, user, run_id).submission
        if not (entry and job_queue.cancel_job(site, entry)):
            raise Conflict(
                "This run has already ended. Withdraw its entry to take it off the board."
            )
    with site.begin_transaction() as session:
        audit.record_event(session, user, "cancel training", f"run {run_id}")


def format_weights_name(model: str, seed: int) -> str:
    return f"{model}-seed-{seed}.safetensors"


def copy_weights(site: Site, run: Run, seed: int, path: Path) -> None:
    site.storage.fetch(
        submission_files.build_storage_key(run.storage_key, format_weights_name(run.model, seed)),
        path,
    )


def has_weights(run: Run) -> bool:
    """Return whether training has ended and its files are stored."""
    if run.is_reproduction and (entry := get_entry(run)):
        is_retained = entry.status not in ("failed", "cancelled") or entry.server_fault
        return run.status == "done" and is_retained and bool(run.source_hash)
    return run.status == "done"


def get_weights_file(
    site: Site, viewer: User | None, run: Run, seed: int | None
) -> tuple[str, str]:
    """Return the storage key and the name of a seed's weights, or of its trained package.

    Weights can hold the training data, so `viewer` needs access to it.
    """
    require_access(site, viewer, run.board, futures=False)
    if run.status != "done":
        raise NotFound(f"Run {run.id} has not finished training, so it has no weights.")
    if not has_weights(run):
        raise NotFound(f"The weights of run {run.id} were deleted with its entry's files.")
    if seed is not None and seed not in run.seeds:
        raise NotFound(
            f"Run {run.id} has no seed {seed}. Its seeds: {format_list(run.seeds, max_items=20)}."
        )
    seed = run.seeds[0] if seed is None else seed
    if run.is_reproduction:
        key = submission_files.build_storage_key(run.storage_key, run.seeds.index(seed))
        return key, f"run-{run.id}-{format_package_name(seed)}"
    name = format_weights_name(run.model, seed)
    return submission_files.build_storage_key(run.storage_key, name), name


def record_progress(
    site: Site, lease: leases.Lease[Run], progress: list[dict[str, Any]], *, advanced: bool
) -> None:
    """Store `progress`. If the run has `advanced` by an epoch, reset its attempt count."""
    reset = update(Job).where(lease.job_condition).values(attempts=1 if advanced else Job.attempts)
    with site.begin_transaction() as session:
        if (run_id := session.scalar(reset.returning(Job.run_id))) is not None:
            session.execute(update(Run).where(Run.id == run_id).values(progress=progress))


def finish_run(
    site: Site,
    lease: leases.Lease[Run],
    progress: list[dict[str, Any]],
    weights: Iterable[Path],
    defaults: Mapping[str, float],
) -> None:
    """Close the job and submit `weights` as a checkpoint, or raise `LeaseLost`.

    The entry is public, and so replaces the reference entry once it is scored, only if the model
    has none or this run has a lower validation error.
    """
    run = lease.subject
    description = _describe_run(run, defaults)
    with staging.Upload(site, load_board_benchmark(site, run.board)) as upload:
        for path in weights:
            upload.copy_file(NamedFile(path.name, path))
        entry = build_reference_entry(
            run.board_id, run.model, description, storage_key=upload.key, files=upload.records
        )

        def close_run(session: Session) -> bool:
            # The board's lock orders runs that finish at the same time.
            increment_revision(session, run.board_id)
            leases.complete_job(session, lease)
            reference = find_reference_run(session, run, include_pending=True)
            finished = session.get_one(Run, run.id)
            finished.progress = progress
            if reference and not is_better(finished, reference):
                entry.visibility, entry.is_eligible = "private", False
            finished.submission = entry
            return True

        commit_submission(site, entry, upload, close_run)


def _build_visibility_condition(viewer: User | None) -> ColumnElement[bool]:
    if viewer and viewer.is_admin:
        return _IS_RETAINED
    is_scored = Run.submission.has((Submission.status == "done") & IS_LISTED)
    is_public_reference = is_scored | (_IS_ACTIVE & Run.board.has(Board.motion_open))
    # A reproduction is visible exactly where `get_submission` returns its entry.
    is_entry_visible = IS_LISTED & Submission.status.in_(("done", *PENDING))
    if viewer:
        teams = select(Membership.team_id).where(Membership.user_id == viewer.id)
        is_entry_visible |= (Submission.owner_id == viewer.id) & Submission.team_id.is_(None)
        is_entry_visible |= Submission.team_id.in_(teams)
    is_visible_reproduction = ~_IS_REFERENCE & Run.submission.has(is_entry_visible)
    return _IS_RETAINED & ((_IS_REFERENCE & is_public_reference) | is_visible_reproduction)


def _describe_run(run: Run, defaults: Mapping[str, float]) -> str:
    overrides = [
        f"{name} {value:g}"
        for name, value in run.settings.items()
        if name != "epochs" and value != defaults.get(name)
    ]
    epochs = "1 epoch" if run.settings["epochs"] == 1 else f"{run.settings['epochs']} epochs"
    seeds = "The mean of seeds" if len(run.seeds) > 1 else "Seed"
    suffix = f" Changed from the defaults: {', '.join(overrides)}." if overrides else ""
    return (
        f"Trained on this site for {epochs}, keeping the best on the validation split. "
        f"{seeds} {format_list(run.seeds, max_items=20)}.{suffix}"
    )
