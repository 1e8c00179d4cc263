"""Loads the entries that a user selects for a comparison."""

from collections.abc import Sequence

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import NotFound
from motionboard.reporting.differences import MAX_ENTRIES
from motionboard.store.boards.service import get_board
from motionboard.store.challenges.visibility import get_submission
from motionboard.store.errors import InvalidInput
from motionboard.store.leaderboard.entries import Entry, load_entries
from motionboard.store.site import Site
from motionboard.store.tables import Submission, User


def load_selected_entries(
    site: Site, viewer: User | None, benchmark: Benchmark, ids: Sequence[int], *, min_count: int
) -> list[Entry]:
    """Return the entries `ids` in that order. They may include the viewer's private results."""
    ids = list(dict.fromkeys(ids))
    if not min_count <= len(ids) <= MAX_ENTRIES:
        raise InvalidInput(
            f"Choose {min_count or 2} to {MAX_ENTRIES} different entries, not {len(ids)}."
        )
    board = get_board(site, benchmark)
    for submission_id in ids:
        submission = get_submission(site, viewer, submission_id)
        if submission.board_id != board.id or submission.status != "done":
            raise NotFound(f"Submission {submission_id} has no scores on {benchmark.name}.")
    entries_by_id = {
        entry.submission_id: entry
        for entry in load_entries(site, benchmark, Submission.id.in_(ids))
    }
    return [entries_by_id[submission_id] for submission_id in ids]
