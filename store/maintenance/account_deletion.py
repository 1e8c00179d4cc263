"""Deletes an account, and erases the submissions that belong to no remaining team.

Rows that others refer to are retained, with their personal data removed. So are evaluations,
through which each process's leaderboard cache learns that an entry was removed.
"""

from datetime import timedelta

from sqlalchemy import ColumnElement, delete, exists, select, union, update
from sqlalchemy.orm import Session

from motionboard.store import audit
from motionboard.store.accounts import passwords, users
from motionboard.store.accounts.tokens import hash_secret
from motionboard.store.boards.service import UPDATE_SUBMISSION, lock_board, update_entries
from motionboard.store.challenges.teams import generate_join_code
from motionboard.store.errors import Forbidden, InvalidInput
from motionboard.store.files import garbage_collection, submission_files
from motionboard.store.jobs import queue as job_queue
from motionboard.store.site import Site
from motionboard.store.tables import (
    Evaluation,
    ExtraScores,
    Grant,
    Identity,
    Job,
    LogChunk,
    Membership,
    PendingErasure,
    PendingNotification,
    RefusedUpload,
    Run,
    Steering,
    Submission,
    Team,
    Token,
    User,
    get_utc_now,
)
from motionboard.store.uploads.state import remove_uploads

# No account can have a name with a space in it.
DELETED_NAME = "Deleted account"

# By then, a worker that was processing the submission has stopped writing.
_ERASURE_RETRY_DELAY = timedelta(minutes=15)
_BLANK_ENTRY = {
    **dict.fromkeys(("method", "description", "paper_url", "code_url"), ""),
    **dict.fromkeys(("error", "rescoring_error", "hidden_because")),
    **dict.fromkeys(("contends", "final", "mail_owed"), False),
    "visibility": "withdrawn",
}
_USER_ID_COLUMNS = (
    *(table.user_id for table in (Token, Identity, Grant, Membership, Steering)),
    ExtraScores.owner_id,
)


def delete_own_account(site: Site, user: User, confirmation: str) -> None:
    """`confirmation` is the account's password or, if it has none, its name."""
    if not user.password_hash and confirmation.strip().lower() != user.name_key:
        raise InvalidInput(f"To delete your account, type its name: {user.name}.")
    passwords.verify_current_password(site, user, confirmation)
    _delete_account(site, user, actor=user)


def delete_user(site: Site, user: User, *, actor: User | None) -> None:
    if actor and actor.id == user.id:
        raise Forbidden("Delete your own account on your account page, which asks for a password.")
    _delete_account(site, user, actor=actor)


def process_pending_erasures(site: Site) -> None:
    """Delete erased submissions' files again, since a worker or a backup may have left some."""
    is_due = PendingErasure.due_at < get_utc_now()
    query = select(Submission.id, Submission.storage_key).join(PendingErasure).where(is_due)
    with site.open_read_session() as session:
        rows = session.execute(query.limit(100)).all()
    if not (rows and site.storage.is_in_use()):
        return
    for submission_id, storage_key in rows:
        keys = _delete_submission_files(site, submission_id, storage_key)
        is_erasure = PendingErasure.submission_id == submission_id
        postpone = update(PendingErasure).values(due_at=get_utc_now() + _ERASURE_RETRY_DELAY)
        has_files = any(any(site.storage.list_files(key)) for key in keys)
        with site.begin_transaction() as session:
            session.execute((postpone if has_files else delete(PendingErasure)).where(is_erasure))


def _delete_account(site: Site, user: User, *, actor: User | None) -> None:
    is_owned = Submission.owner_id == user.id
    boards = union(
        select(Submission.board_id).where(is_owned),
        select(Membership.board_id).where(Membership.user_id == user.id),
    )
    with users.guard_last_admin(site, user) as session:
        for board_id in (board_ids := sorted(session.scalars(boards))):
            lock_board(session, board_id)
        abandoned = Submission.team_id.in_(_leave_teams(session, user))
        erased = erase_submissions(session, (is_owned & Submission.team_id.is_(None)) | abandoned)
        for board_id in board_ids:
            update_entries(session, board_id, is_owned | abandoned, mail_pending=False)
        is_notification = PendingNotification.submission_id.in_(
            select(Submission.id).where(is_owned)
        )
        session.execute(delete(PendingNotification).where(is_notification))
        for column in _USER_ID_COLUMNS:
            session.execute(delete(column.class_).where(column == user.id))
        # This comes last, since changing a unique column blocks others' foreign key checks.
        session.execute(update(User).where(User.id == user.id).values(_build_tombstone(user)))
        if actor is None or actor.is_admin:
            audit.record_event(
                session, actor, "delete user", user.name, f"{len(erased)} submissions erased"
            )
    for submission_id, storage_key in erased.items():
        _delete_submission_files(site, submission_id, storage_key)
    remove_uploads(site, lambda state: state.owner_id == user.id)


def _build_tombstone(user: User) -> dict[str, object]:
    return {
        "name": DELETED_NAME,
        "name_key": f"deleted {user.id}",
        "former_name_digest": hash_secret(user.name_key),
        "password_hash": "",
        "deleted_at": get_utc_now(),
        **dict.fromkeys(("email", "email_key")),
        **dict.fromkeys(("is_admin", "wants_mail", "can_submit_code"), False),
    }


def _leave_teams(session: Session, user: User) -> list[int]:
    """Remove `user` from all teams, and return the ids of those left with no member or author.

    Those teams lose their names. The others inherit the user's refusals and granted attempts.
    """
    has_joined = exists().where(Membership.team_id == Team.id, Membership.user_id == user.id)
    has_submitted = exists().where(Submission.team_id == Team.id, Submission.owner_id == user.id)
    teams = select(Team, has_joined).where(has_joined | has_submitted).order_by(Team.id)
    others = select(User.id).where(User.id != user.id, User.deleted_at.is_(None)).limit(1)
    abandoned = []
    for team, is_member in session.execute(teams).all():
        successor_id = session.scalar(others.join(Membership).where(Membership.team_id == team.id))
        if is_member:
            team.code = generate_join_code()
        if is_member and successor_id:
            for table in ExtraScores, RefusedUpload:
                reassign = update(table).filter_by(owner_id=user.id, board_id=team.board_id)
                session.execute(reassign.values(owner_id=successor_id))
        # A member whom an admin removed may still have entries in the team.
        author = others.join(Submission).where(Submission.team_id == team.id)
        if not (successor_id or session.scalar(author)):
            abandoned.append(team.id)
            # Name keys are lowercase, so this one cannot collide, and the name becomes free.
            team.name, team.name_key = "", f"Deleted {team.id}"
    return abandoned


def cancel_jobs(
    session: Session, is_submission: ColumnElement[bool], is_run: ColumnElement[bool]
) -> None:
    """Cancel the jobs of the matching runs and submissions, with the analyses of the latter."""
    ids, run_ids = select(Submission.id).where(is_submission), select(Run.id).where(is_run)
    # Cancel training and then scoring, since a job that finishes meanwhile adds the next one.
    for is_cancelled in Job.run_id.in_(run_ids), Job.submission_id.in_(ids):
        for job_id in session.scalars(select(Job.id).where(is_cancelled).order_by(Job.id)).all():
            job_queue.close_job(session, Job.id == job_id, "cancelled")
    evaluation_ids = select(Evaluation.id).where(Evaluation.submission_id.in_(ids))
    session.execute(delete(Job).where(Job.evaluation_id.in_(evaluation_ids)))


def erase_submissions(session: Session, condition: ColumnElement[bool]) -> dict[int, str]:
    """Blank the matching submissions, and return their storage keys by id."""
    ids = select(Submission.id).where(condition)
    evaluated = Evaluation.submission_id.in_(ids)
    run_ids = select(Run.id).where(Run.submission_id.in_(ids))
    cancel_jobs(session, condition, Run.submission_id.in_(ids))
    session.execute(delete(LogChunk).where(LogChunk.run_id.in_(run_ids)))
    blank_run = {"source_hash": "", "source_archive": None, "error": None}
    session.execute(update(Run).where(Run.submission_id.in_(ids)).values(blank_run))
    # Notes quote the names of files.
    session.execute(update(Evaluation).where(evaluated).values(notes=[]))
    session.execute(delete(PendingErasure).where(PendingErasure.submission_id.in_(ids)))
    rows = session.execute(ids.add_columns(Submission.storage_key, Submission.files)).all()
    for row in rows:
        for file in row.files:
            submission_files.mark_deleted(file)
            file["name"] = ""
    if changes := [{"submission": row.id, "files": row.files, **_BLANK_ENTRY} for row in rows]:
        session.connection().execute(UPDATE_SUBMISSION, changes)
    due_at = get_utc_now() + _ERASURE_RETRY_DELAY
    session.add_all(PendingErasure(submission_id=row.id, due_at=due_at) for row in rows)
    return {row.id: row.storage_key for row in rows}


def _delete_submission_files(site: Site, submission_id: int, storage_key: str) -> list[str]:
    """Delete a submission's files and viewer files, and return their prefixes."""
    for key in (keys := list_submission_prefixes(submission_id, storage_key)):
        garbage_collection.delete_or_defer(site, key)
    return keys


def list_submission_prefixes(submission_id: int, storage_key: str) -> list[str]:
    keys = [f"{garbage_collection.MOTION_PREFIX}{submission_id}/"]
    if storage_key:
        keys.append(submission_files.build_storage_key(storage_key))
    return keys
