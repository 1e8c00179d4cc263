"""Decides which training run is a model's reference entry. Test scores take no part in that.

A board shows the newest public entry of each model. A run that does not replace that entry has a
private entry, which an admin can promote.
"""

from statistics import fmean

from sqlalchemy import ColumnElement, case, select
from sqlalchemy.orm import Session

from motionboard.store import audit
from motionboard.store.boards.service import lock_board, update_entries
from motionboard.store.challenges.visibility import IS_LISTED
from motionboard.store.errors import Conflict, Forbidden
from motionboard.store.site import Site
from motionboard.store.tables import PENDING, Run, Submission, User


def compute_validation_mm(run: Run) -> float | None:
    """Return the mean over seeds of the saved epoch's validation error, or None if one lacks it."""
    errors = [
        epoch["validation_mm"]
        for seed in run.progress
        for epoch in seed["history"]
        if epoch["epoch"] == seed["best_epoch"]
    ]
    return fmean(errors) if len(errors) == len(run.seeds) else None


def are_comparable(run: Run, other: Run) -> bool:
    """Return whether both runs were validated on the same windows.

    Models that are slow to sample are validated on a subset, which its size determines.
    """
    return len({seed["validation_windows"] for seed in (*run.progress, *other.progress)}) <= 1


def is_better(run: Run, other: Run) -> bool:
    """Return whether `run` has the lower validation error, on the same windows as `other`."""
    error, other_error = compute_validation_mm(run), compute_validation_mm(other)
    if error is None or other_error is None:
        return False
    return are_comparable(run, other) and error < other_error


def find_reference_run(session: Session, run: Run, *, include_pending: bool = False) -> Run | None:
    """Return the run whose entry the board shows for the model of `run`.

    With `include_pending`, an entry that will be shown once it is scored counts too.
    """
    statuses = ("done", *PENDING) if include_pending else ("done",)
    query = (
        select(Run)
        .join(Run.submission)
        .where(_is_same_model(run), IS_LISTED, Submission.status.in_(statuses))
        .order_by(Submission.id.desc())
    )
    return session.scalar(query.limit(1))


def promote_run(site: Site, admin: User, run: Run) -> None:
    """Make `run` its model's reference entry by publishing it and withdrawing any newer one."""
    if not admin.is_admin:
        raise Forbidden("Only admins can promote a run.")
    if run.is_reproduction:
        raise Conflict(f"Run {run.id} trained submitted code, so it cannot be a reference entry.")
    entry = run.submission
    if entry is None or entry.status != "done":
        raise Conflict(f"Run {run.id} has no scores, so it cannot be the reference entry.")
    if entry.hidden_because is not None:
        raise Conflict(f"Submission {entry.id} of run {run.id} is hidden. Unhide it first.")
    with site.begin_transaction() as session:
        lock_board(session, run.board_id)
        previous = find_reference_run(session, run, include_pending=True)
        if previous and previous.id == run.id:
            return
        is_promoted = Submission.id == entry.id
        is_newer = _is_same_model(run) & (Submission.id > entry.id) & IS_LISTED
        update_entries(
            session,
            run.board_id,
            is_promoted | is_newer,
            visibility=case((is_promoted, "public"), else_="withdrawn"),
            is_eligible=is_promoted,
        )
        detail = f"{run.model} on {run.board.name}"
        detail += f", replacing run {previous.id}" if previous else ""
        audit.record_event(session, admin, "promote run", f"run {run.id}", detail)


def _is_same_model(run: Run) -> ColumnElement[bool]:
    is_reference = Submission.owner_id.is_(None)
    return is_reference & (Submission.board_id == run.board_id) & (Submission.method == run.model)
