"""The append-only log of admins' actions."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, String, cast, func, select, union_all
from sqlalchemy.orm import Session

from motionboard.store.site import Site
from motionboard.store.tables import AuditEvent, Board, Run, Submission, User

_MAX_SEARCH_WORDS = 20
_ACCOUNT_ACTION_SUFFIXES = (
    *("user", "admin", "code", "motion"),
    *("password", "reset link", "attempts", "from team"),
)
_NUMBERED_SUBJECT_PATHS = {
    "submission": "/submissions/{}",
    "run": "/runs/{}",
    "import": "/admin/imports/{}",
    "invitation": "/admin/users#invitations",
}
# A method's name is looked up and never logged, so that deleting its account erases it.
_ENTRIES = union_all(
    *(
        select(
            (f"{kind} " + cast(table.id, String)).label("subject"),
            (name + " on " + Board.name).label("title"),
        ).join_from(table, Board, (table.board_id == Board.id) & Board.deleted_at.is_(None))
        for kind, table, name in (
            ("submission", Submission, Submission.method),
            ("run", Run, Run.model),
        )
    )
).subquery()


@dataclass(frozen=True)
class LogLine:
    event: AuditEvent
    entry_title: str | None
    """The method and benchmark, if the subject is a submission or a run."""
    path: str | None
    """The subject's page, if it has one."""


def record_event(
    session: Session, actor: User | None, action: str, subject: str, detail: str = ""
) -> None:
    """Add an event in the action's transaction. `actor` is None for a command on the server."""
    session.add(
        AuditEvent(admin=actor and actor.name, action=action, subject=subject, detail=detail)
    )


def list_events(
    site: Site, *, containing: str = "", offset: int = 0, limit: int
) -> list[AuditEvent]:
    """Return the events whose line includes every word of `containing`, newest first."""
    words = containing.replace("\0", "").replace(",", " ").split()[:_MAX_SEARCH_WORDS]
    query = select(AuditEvent).where(*map(_build_word_condition, words))
    with site.open_read_session() as session:
        return list(
            session.scalars(query.order_by(AuditEvent.id.desc()).offset(offset).limit(limit))
        )


def build_lines(site: Site, events: list[AuditEvent]) -> list[LogLine]:
    """Return each event with the current title and page of its subject."""
    subjects = {event.subject for event in events}
    with site.open_read_session() as session:
        entries = session.execute(select(_ENTRIES).where(_ENTRIES.c.subject.in_(subjects)))
        titles: dict[str, str] = dict(entries.all())
        board_names = set(session.scalars(select(Board.name).where(Board.deleted_at.is_(None))))

    def find_path(event: AuditEvent) -> str | None:
        kind, _, number = event.subject.partition(" ")
        if number:
            is_deleted = kind in ("submission", "run") and event.subject not in titles
            pattern = None if is_deleted else _NUMBERED_SUBJECT_PATHS.get(kind)
            return pattern and pattern.format(number)
        if event.action.endswith(_ACCOUNT_ACTION_SUFFIXES):
            return f"/admin/users?find={event.subject}"
        return f"/admin/benchmarks/{event.subject}" if event.subject in board_names else None

    return [LogLine(event, titles.get(event.subject), find_path(event)) for event in events]


def _build_word_condition(word: str) -> ColumnElement[bool]:
    actor = func.coalesce(AuditEvent.admin, "a command on the server")
    line = AuditEvent.action + " " + AuditEvent.subject + " by " + actor + " " + AuditEvent.detail
    entries = select(_ENTRIES.c.subject).where(_ENTRIES.c.title.icontains(word, autoescape=True))
    return line.icontains(word, autoescape=True) | AuditEvent.subject.in_(entries)
