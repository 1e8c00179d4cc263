"""The actions that authors and admins can apply to a submission."""

from collections.abc import Callable
from typing import Literal

from sqlalchemy.orm import Session

from motionboard.store import audit
from motionboard.store.boards.phases import get_phase, require_not_closed
from motionboard.store.boards.service import update_entries
from motionboard.store.challenges.participants import lock_submission_participant
from motionboard.store.challenges.visibility import get_submission, is_author, is_owner_or_admin
from motionboard.store.errors import Conflict, Forbidden
from motionboard.store.jobs import queue as job_queue
from motionboard.store.leaderboard import final_ranking
from motionboard.store.leaderboard.entries import ANONYMOUS_AT_CLOSE
from motionboard.store.site import Site
from motionboard.store.submissions.queries import build_author_condition, find_namesake_ids
from motionboard.store.submissions.rescoring import rescore_submission
from motionboard.store.tables import Submission, User, Visibility
from motionboard.store.validation import Edits, Reason

Action = Literal[
    "publish", "withdraw", "cancel", "anonymise", "reveal", "choose", "unchoose", "rescore"
]
HidingScope = Literal["entry", "method", "participant"]
"""One entry, or on its board all of its account's or team's, with its method name or with any."""


def apply_action(site: Site, user: User, submission_id: int, action: Action) -> Submission:
    """Apply `action`, and return the submission as it was before."""
    _ACTIONS[action](site, user, submission := get_managed_submission(site, user, submission_id))
    return submission


def edit_submission(site: Site, user: User, submission_id: int, edits: Edits) -> None:
    submission = get_managed_submission(site, user, submission_id)
    if values := edits.model_dump(exclude_none=True):
        _update_and_audit(site, user, submission, "edit", **values)


def set_hidden(
    site: Site,
    admin: User,
    submission_id: int,
    explanation: Reason | None,
    scope: HidingScope = "entry",
) -> None:
    """Hide the entries in `scope`, or unhide them if `explanation` is None.

    Their authors still see them. Other entries that are already hidden keep their reasons.
    """
    submission = get_submission(site, admin, submission_id)
    reason = explanation.reason if explanation else None
    with site.begin_transaction() as session:
        condition = Submission.id == submission.id
        is_changed = (
            Submission.hidden_because.is_(None)
            if reason
            else Submission.hidden_because.is_not(None)
        )
        if scope == "method":
            condition |= Submission.id.in_(find_namesake_ids(session, submission)) & is_changed
        elif scope == "participant":
            condition |= build_author_condition(submission) & is_changed
        action = "hide" if reason else "unhide"
        for id in update_entries(session, submission.board_id, condition, hidden_because=reason):
            audit.record_event(session, admin, action, f"submission {id}", reason or "")


def _publish_submission(site: Site, user: User, submission: Submission) -> None:
    _require_author(site, user, submission, "publish a submission")
    _set_visibility(site, user, submission, "publish", "public")


def _withdraw_submission(site: Site, user: User, submission: Submission) -> None:
    _set_visibility(site, user, submission, "withdraw", "withdrawn")


def _cancel_submission(site: Site, user: User, submission: Submission) -> None:
    if not submission.late:
        require_not_closed(user, submission.board, "what was accepted will be scored")
    if not job_queue.cancel_job(site, submission):
        raise Conflict(
            "This submission has already finished. Withdraw it to take it off the board."
        )
    with site.begin_transaction() as session:
        _audit_if_admin(session, user, submission, "cancel")


def _anonymise_submission(site: Site, user: User, submission: Submission) -> None:
    if submission.owner_id is None:
        raise Conflict("A reference entry has no author to hide.")
    _set_anonymous(site, user, submission, "anonymise", True)


def _reveal_author(site: Site, user: User, submission: Submission) -> None:
    _require_author(site, user, submission, "put a name to a submission")
    _set_anonymous(site, user, submission, "reveal", False)


def _select_final(site: Site, user: User, submission: Submission) -> None:
    require_not_closed(user, submission.board, "its final entries are fixed")
    final_ranking.require_eligible(site, submission)
    with site.begin_transaction() as session:
        lock_submission_participant(session, submission)
        is_affected = Submission.id.in_(
            [submission.id, *final_ranking.find_replaced_finals(session, submission)]
        )
        is_chosen = Submission.id == submission.id
        update_entries(session, submission.board_id, is_affected, final=is_chosen)
        _audit_if_admin(session, user, submission, "choose")


def _deselect_final(site: Site, user: User, submission: Submission) -> None:
    require_not_closed(user, submission.board, "its final entries are fixed")
    _update_and_audit(site, user, submission, "unchoose", final=False)


_ACTIONS: dict[Action, Callable[[Site, User, Submission], None]] = {
    "publish": _publish_submission,
    "withdraw": _withdraw_submission,
    "cancel": _cancel_submission,
    "anonymise": _anonymise_submission,
    "reveal": _reveal_author,
    "choose": _select_final,
    "unchoose": _deselect_final,
    "rescore": rescore_submission,
}


def get_managed_submission(site: Site, user: User, submission_id: int) -> Submission:
    """Return the submission if `user` is one of its authors or an admin."""
    submission = get_submission(site, user, submission_id)
    if not is_owner_or_admin(site, user, submission):
        raise Forbidden("Only its owner can change a submission.")
    return submission


def _require_author(site: Site, user: User, submission: Submission, action: str) -> None:
    if submission.owner_id and not is_author(site, user, submission.owner_id, submission.team_id):
        raise Forbidden(f"Only its owner can {action}.")


def _set_visibility(
    site: Site, user: User, submission: Submission, action: str, visibility: Visibility
) -> None:
    """Set `visibility`. After the close, eligibility is frozen so that no other entry moves up."""
    values: dict[str, object] = {"visibility": visibility}
    if get_phase(submission.board) != "closed":
        values["is_eligible"] = visibility == "public"
        # A withdrawn entry frees its final slot, and publishing it must not take the slot back.
        values["final"] = Submission.final & (Submission.visibility == visibility)
    _update_and_audit(site, user, submission, action, **values)


def _set_anonymous(
    site: Site, user: User, submission: Submission, action: str, anonymous: bool
) -> None:
    is_closed = get_phase(submission.board) == "closed"
    at_close = ANONYMOUS_AT_CLOSE if is_closed else None
    _update_and_audit(
        site, user, submission, action, anonymous=anonymous, anonymous_at_close=at_close
    )


def _update_and_audit(
    site: Site, user: User, submission: Submission, action: str, **values: object
) -> None:
    with site.begin_transaction() as session:
        _update_submission(session, submission, **values)
        _audit_if_admin(session, user, submission, action)


def _update_submission(session: Session, submission: Submission, **values: object) -> None:
    update_entries(session, submission.board_id, Submission.id == submission.id, **values)


def _audit_if_admin(session: Session, user: User, submission: Submission, action: str) -> None:
    if user.is_admin:
        audit.record_event(session, user, action, _format_audit_subject(submission))


def _format_audit_subject(submission: Submission) -> str:
    return f"submission {submission.id}"
