"""Updates a benchmark's title and description, and archives it."""

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import update

from motionboard.evaluator.benchmark import Benchmark
from motionboard.store import audit
from motionboard.store.evaluations.baselines import ensure_baseline_entries
from motionboard.store.site import Site
from motionboard.store.tables import Board, User
from motionboard.store.validation import Markdown, Title


class ProfileChanges(BaseModel):
    """Omitted fields keep their values."""

    model_config = ConfigDict(extra="forbid")

    title: Title = Field("", description="Shown instead of the name, unless it is empty")
    description: Markdown = Field("", description="Markdown, without HTML or images")
    archived: bool = Field(
        False, description="Accept no entries, and have no card on the home page"
    )


def update_profile(
    site: Site, benchmark: Benchmark, changes: ProfileChanges, *, actor: User
) -> None:
    condition = Board.id == ensure_baseline_entries(site, benchmark).id
    with site.begin_transaction() as session:
        # The new revision invalidates the cached pages.
        lock_statement = update(Board).where(condition).values(revision=Board.revision + 1)
        board = session.scalars(lock_statement.returning(Board)).one()
        for name, value in changes.model_dump(exclude_unset=True).items():
            if value == getattr(board, name):
                continue
            setattr(board, name, value)
            if name == "archived":
                audit.record_event(session, actor, "archive" if value else "unarchive", board.name)
            else:
                audit.record_event(session, actor, f"change {name}", board.name, value)
