"""Selects the entries of the final ranking, which uses the private recordings.

Each participant has `final_entries` slots. Slots that it does not fill go to its best other entries
on the public recordings. Named entries come before anonymous ones, because a name that is on the
board but not in the final ranking would identify an anonymous entry.
"""

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from motionboard.evaluator.errors import format_list
from motionboard.evaluator.protocol import OVERALL, Indices
from motionboard.reporting.cells import compute_sort_keys
from motionboard.store.boards.service import load_board_benchmark
from motionboard.store.challenges.participants import (
    Participant,
    compute_participant_key,
    get_participant,
)
from motionboard.store.errors import Conflict
from motionboard.store.leaderboard.entries import load_entries
from motionboard.store.leaderboard.entry_index import EntryIndex
from motionboard.store.site import Site
from motionboard.store.tables import Board, Submission, User


def compute_final_ids(entry_index: EntryIndex, board: Board) -> Indices:
    """Return the final submission ids, without references, from the public `entry_index`."""
    attributes, benchmark = entry_index.attributes, entry_index.benchmark
    protocol = benchmark.protocol
    values = entry_index.get_values(OVERALL, protocol.ranking)
    sort_keys = compute_sort_keys(benchmark, OVERALL, protocol.ranking, values)
    eligible = attributes["is_eligible"] & ~attributes["reference"] & np.isfinite(sort_keys)
    eligible &= entry_index.get_level_mask(board.min_level)
    # `np.lexsort` sorts by the last key first.
    keys = (
        attributes["id"],
        sort_keys,
        ~attributes["final"],
        attributes["anonymous_at_close"],
        attributes["participant"],
    )
    order = np.lexsort(keys)
    order = order[eligible[order]]
    ids, participants = attributes["id"][order], attributes["participant"][order]
    slots = np.arange(len(ids)) - np.searchsorted(participants, participants)
    selected: Indices = ids[slots < board.final_entries]
    return np.sort(selected)


def list_participant_final_ids(
    site: Site, user: User, entry_index: EntryIndex, board: Board
) -> list[int]:
    """Return the final submission ids of `user` or of its team."""
    if entry_index.benchmark.private is None:
        return []
    with site.open_read_session() as session:
        participant = compute_participant_key(
            user.id, get_participant(session, user, board.id).team_id
        )
    # An entry that is withdrawn after the close keeps its slot, but is not in the ranking.
    attributes = entry_index.attributes
    owned = attributes["id"][(attributes["participant"] == participant) & attributes["public"]]
    return [
        int(submission_id)
        for submission_id in np.intersect1d(owned, compute_final_ids(entry_index, board))
    ]


def require_eligible(site: Site, submission: Submission) -> None:
    board, benchmark = submission.board, load_board_benchmark(site, submission.board)
    if benchmark.private is None:
        raise Conflict(f"{board.name} has no private recordings, and so no final ranking.")
    participant = Participant(board.id, submission.team_id, [submission.owner_id or 0])
    owned = load_entries(site, benchmark, participant.submission_condition)
    candidate = [entry for entry in owned if entry.submission_id == submission.id]
    if not len(compute_final_ids(EntryIndex(benchmark).with_entries(candidate), board)):
        level_text = "" if board.min_level == "predictions" else f" {board.min_level} and"
        raise Conflict(
            f"A final entry is public, though it may be anonymous, and is{level_text} scored in "
            "every scene. An admin's cannot be one, and reference entries need no choosing."
        )
    named = [entry for entry in owned if not entry.anonymous_at_close]
    final_ids = compute_final_ids(EntryIndex(benchmark).with_entries(named), board)
    if candidate[-1].anonymous_at_close and len(final_ids) == board.final_entries:
        raise Conflict(
            "Named entries come first in the final ranking, since a name that was missing there "
            f"would give an anonymous entry away. Yours fill every place: "
            f"{format_list(final_ids, 100)}. Show your name on this one, or withdraw your named "
            "entries."
        )


def find_replaced_finals(session: Session, submission: Submission) -> list[int]:
    """Return the final choices that `submission` replaces. Its participant must be locked."""
    owner_id, team_id = session.execute(
        select(Submission.owner_id, Submission.team_id).where(Submission.id == submission.id)
    ).one()
    assert owner_id
    owned = Participant(submission.board_id, team_id, [owner_id]).submission_condition
    others = owned, Submission.final, Submission.is_eligible, Submission.id != submission.id
    chosen = list(session.scalars(select(Submission.id).where(*others).order_by(Submission.id)))
    limit = submission.board.final_entries
    if limit > 1 and len(chosen) >= limit:
        raise Conflict(
            f"There are {limit} places, and submissions {format_list(chosen, 100)} are chosen. "
            "Unchoose one first."
        )
    return chosen if limit == 1 else []
