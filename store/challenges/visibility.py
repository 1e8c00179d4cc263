"""Decides who may see a result, for every page, route, export and badge.

- A submission is visible to everyone while it is public, and otherwise only to its authors (its
  team, or else its owner) and the admins.
- Only its authors and the admins see who made an anonymous submission. Boards never show that.
- Scores on private recordings are visible to admins and, after the close, like other scores.
- Motion and test futures have the further conditions of `data_access.py`.
"""

from contextlib import suppress

from sqlalchemy import select

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import NotFound
from motionboard.store.boards.phases import format_utc_time, get_phase
from motionboard.store.boards.service import get_board, load_board_benchmark
from motionboard.store.challenges.participants import Participant
from motionboard.store.errors import Forbidden
from motionboard.store.evaluations.baselines import REFERENCE_OWNER
from motionboard.store.site import Site
from motionboard.store.tables import MAX_ID, Board, Evaluation, Membership, Submission, User

ANONYMOUS = "Anonymous"

IS_LISTED = (Submission.visibility == "public") & Submission.hidden_because.is_(None)
"""This SQL condition holds if a scored submission may be listed on a board."""


def format_author(owner: str | None, team: str | None, anonymous: bool) -> str:
    """Return the displayed author. User names have no spaces, so a team cannot imitate one."""
    return ANONYMOUS if anonymous else f"{team} (team)" if team else owner or REFERENCE_OWNER


def is_author(site: Site, viewer: User | None, owner_id: int | None, team_id: int | None) -> bool:
    """Return whether `viewer` is the owner or, for a team's submission, a current member."""
    if viewer is None or team_id is None:
        return viewer is not None and viewer.id == owner_id
    with site.open_read_session() as session:
        member = Membership.user_id == viewer.id, Membership.team_id == team_id
        return session.scalar(select(Membership.team_id).where(*member)) is not None


def is_owner_or_admin(site: Site, viewer: User | None, submission: Submission) -> bool:
    is_admin = viewer is not None and viewer.is_admin
    return is_admin or is_author(site, viewer, submission.owner_id, submission.team_id)


def can_see_private(viewer: User | None, board: Board) -> bool:
    return get_phase(board) == "closed" or (viewer is not None and viewer.is_admin)


def get_submission(site: Site, viewer: User | None, submission_id: int) -> Submission:
    with site.open_read_session() as session:
        row = session.get(Submission, submission_id) if 0 < submission_id <= MAX_ID else None
    if (
        row is None
        or row.board.deleted_at
        or not (_is_public(row) or is_owner_or_admin(site, viewer, row))
    ):
        raise NotFound(f"There is no submission {submission_id}, or it is not public.")
    return row


def get_result(
    site: Site, viewer: User | None, evaluation_id: int
) -> tuple[Submission, Evaluation]:
    with site.open_read_session() as session:
        row = session.get(Evaluation, evaluation_id) if 0 < evaluation_id <= MAX_ID else None
    with suppress(NotFound):
        if row:
            submission = get_submission(site, viewer, row.submission_id)
            if row.public_evaluation_id is None or can_see_private(viewer, submission.board):
                return submission, row
    raise NotFound(f"There is no result {evaluation_id}, or it is not public.")


def get_partition(
    site: Site, viewer: User | None, benchmark: Benchmark, *, private: bool
) -> Benchmark:
    """Return the public or private partition of `benchmark`, if `viewer` may see its scores."""
    if not private:
        return benchmark
    if benchmark.private is None:
        raise NotFound(f"{benchmark.name} has no private recordings.")
    if not can_see_private(viewer, board := get_board(site, benchmark)):
        when = f"at {format_utc_time(board.closes_at)}" if board.closes_at else "when it closes"
        raise Forbidden(
            f"The scores on the private recordings of {board.name} are revealed {when}."
        )
    return benchmark.private


def get_submission_partition(
    site: Site, viewer: User | None, submission: Submission, *, private: bool
) -> Benchmark:
    return get_partition(
        site, viewer, load_board_benchmark(site, submission.board), private=private
    )


def get_redacted_fields(
    site: Site, viewer: User | None, submission: Submission
) -> dict[str, object]:
    """Return replacement values for the report fields that `viewer` may not see."""
    if is_owner_or_admin(site, viewer, submission):
        return {}
    redacted: dict[str, object] = {"final": False, "rescoring_error": None}
    if submission.anonymous:
        # Notes quote the file names. A size or a hash would match the same file in a named entry.
        files = [
            file | {"name": f"file {number}", "size": None, "sha256": None}
            for number, file in enumerate(submission.files, 1)
        ]
        redacted |= {"owner": ANONYMOUS, "team": None, "files": files, "notes": []}
        redacted |= {"paper_url": "", "code_url": ""}
    return redacted


def is_author_hidden(site: Site, viewer: User | None, submission: Submission) -> bool:
    """Return whether `viewer` must get nothing that identifies the author or the files."""
    return submission.anonymous and not is_owner_or_admin(site, viewer, submission)


def find_named_duplicates(site: Site, viewer: User | None, submission: Submission) -> list[int]:
    """Return the ids of the authors' named public entries with the files of this anonymous one.

    Their scores are equal, which links them. Only the authors and admins get the ids.
    """
    if not (
        submission.anonymous and submission.owner_id and is_owner_or_admin(site, viewer, submission)
    ):
        return []
    participant = Participant(submission.board_id, submission.team_id, [submission.owner_id])
    own_hashes = select(Evaluation.file_hash).where(Evaluation.submission_id == submission.id)
    duplicates = select(Submission.id).join(Evaluation).where(Evaluation.file_hash.in_(own_hashes))
    named = duplicates.where(participant.submission_condition, IS_LISTED, ~Submission.anonymous)
    with site.open_read_session() as session:
        return sorted(set(session.scalars(named)))


def _is_public(submission: Submission) -> bool:
    """Return whether everyone may see `submission`. A failed or cancelled one is never public."""
    is_listed = submission.visibility == "public" and submission.hidden_because is None
    return is_listed and submission.status not in ("failed", "cancelled")
