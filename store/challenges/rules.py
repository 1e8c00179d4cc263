"""Reads and updates the challenge rules of a board."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field
from sqlalchemy import update

from motionboard.evaluator.benchmark import Benchmark
from motionboard.reporting.levels import RequiredLevel
from motionboard.store import audit
from motionboard.store.boards.phases import Phase, format_utc_time, get_phase
from motionboard.store.boards.service import get_board
from motionboard.store.challenges.limits import BoardLimits
from motionboard.store.errors import InvalidInput
from motionboard.store.evaluations.baselines import ensure_baseline_entries
from motionboard.store.site import Site
from motionboard.store.tables import Board, Submission, User, get_utc_now

_ISO_TIME_REWRITES = (
    (r"AOE$", "-12:00"),
    (r"(UTC|GMT)$", "+00:00"),
    (r"\s*(?:UTC|GMT)?\s*([-+])(?=[\d:]+$)", r"\1"),
    # An hour of one digit, in the time or in its offset.
    (r"(?:\s+|T)(?=\d:)", " 0"),
    (r"([-+])(?=\d(:\d\d)?$)", r"\g<1>0"),
)


def _parse_time(value: object) -> object:
    """Parse a time to UTC. The hour and the time zone are required, to avoid ambiguity."""
    if value is None:
        return None
    if (text := str(value).strip().upper()) == "NOW":
        return "now"
    for pattern, replacement in _ISO_TIME_REWRITES:
        text = re.sub(pattern, replacement, text)
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        time = None
    if not (time and time.tzinfo and 2000 <= time.year <= 3000):
        raise ValueError(
            "must be now, or a day, time and zone such as 2030-06-01 23:59 UTC, AoE or +02:00"
        )
    return time.astimezone(UTC)


Time = Annotated[datetime | Literal["now"] | None, BeforeValidator(_parse_time)]
Count = Annotated[int, Field(ge=1, le=10**6)]
SmallCount = Annotated[int, Field(ge=1, le=100)]


class RuleChanges(BoardLimits):
    """Omitted fields keep their values. Null removes a time, a quota or a limit of the board."""

    model_config = ConfigDict(extra="forbid")

    opens_at: Time = Field(None, description="Required to open a board with `entry_restricted`")
    closes_at: Time = Field(None, description="Private scores are revealed then")
    accepts_late_entries: bool = Field(
        False, description="Accept entries after the close, outside the final ranking"
    )
    scores_per_day: Count | None = Field(None, description="Null for the site's setting")
    scores_in_total: Count | None = None
    required_level: RequiredLevel = Field(
        "predictions", description="The lowest level that is accepted and ranked"
    )
    inputs_hidden: bool = Field(False, description="Serve the test inputs only to admins")
    final_entries: SmallCount = Field(
        1, description="Of each account or team, in the final ranking"
    )
    team_size: SmallCount = Field(10, description="1 allows no teams")
    verified_only: bool = Field(
        False, description="True raises `required_level` to at least `verified`; false resets it"
    )


RULE_COLUMNS = [name for name in RuleChanges.model_fields if name != "verified_only"]
"""The fields of `RuleChanges` that are columns of `Board`."""


class Rules(BoardLimits):
    phase: Phase
    opens_at: datetime | None
    closes_at: datetime | None
    accepts_late_entries: bool
    scores_per_day: int
    scores_in_total: int | None
    required_level: RequiredLevel = Field(description="At least `verified` if `inputs_hidden`")
    verified_only: bool = Field(description="Whether prediction files are excluded")
    inputs_hidden: bool
    final_entries: int
    team_size: int
    entry_restricted: bool = Field(
        description="Whether submitting requires `opens_at` to be set, and access to the motion"
    )
    private_board: str | None = Field(description="The name of the final ranking, if there is one")
    archived: bool
    # Every page of a benchmark shows these beside the schedule.
    title: str = Field("", exclude=True)
    description: str = Field("", exclude=True)

    @property
    def accepts_entries(self) -> bool:
        is_late = self.phase == "closed" and self.accepts_late_entries
        return not self.archived and (self.phase == "open" or is_late)

    @property
    def schedule(self) -> str:
        opens, closes = format_utc_time(self.opens_at), format_utc_time(self.closes_at)
        if self.phase == "closed":
            suffix = "; later entries are scored, outside the final ranking"
            return f"Closed at {closes}{suffix if self.accepts_entries else ''}"
        if self.archived:
            return "Archived"
        if self.phase == "upcoming" and not opens:
            return "Opens when an admin sets its opening time"
        if self.phase == "upcoming":
            return f"Opens at {opens}, and closes at {closes}" if closes else f"Opens at {opens}"
        return closes and f"Open until {closes}"


def get_rules(site: Site, benchmark: Benchmark, board: Board | None = None) -> Rules:
    board = board or get_board(site, benchmark)
    private = benchmark if benchmark.is_private else benchmark.private
    return Rules(
        **{name: getattr(board, name) for name in BoardLimits.model_fields},
        phase=get_phase(board),
        opens_at=board.opens_at,
        closes_at=board.closes_at,
        accepts_late_entries=board.accepts_late_entries,
        archived=board.archived,
        title=board.title,
        description=board.description,
        scores_per_day=board.scores_per_day or site.settings.scores_per_day,
        scores_in_total=board.scores_in_total,
        required_level=board.min_level,
        verified_only=board.min_level != "predictions",
        inputs_hidden=board.inputs_hidden,
        final_entries=board.final_entries,
        team_size=board.team_size,
        entry_restricted=board.entry_restricted,
        private_board=private.name if private else None,
    )


def update_rules(
    site: Site, benchmark: Benchmark, changes: RuleChanges, *, actor: User | None
) -> None:
    if changes.accepts_late_entries and benchmark.private is None:
        raise InvalidInput(
            f"accepts_late_entries: {benchmark.name} has no private recordings, so later entries "
            "would change its only ranking. Remove the closing time instead."
        )
    condition = Board.id == ensure_baseline_entries(site, benchmark).id
    with site.begin_transaction() as session:
        lock_statement = update(Board).where(condition).values(revision=Board.revision + 1)
        board = session.scalars(lock_statement.returning(Board)).one()
        now, was_closed, descriptions = get_utc_now(), get_phase(board) == "closed", []
        for name, value in _list_column_values(changes, board).items():
            value = now if value == "now" else value
            if _format_rule_value(value) == _format_rule_value(getattr(board, name)):
                continue
            if name == "closes_at" and value and value < now:
                raise InvalidInput(
                    f"closes_at: {format_utc_time(value)} has passed. To close at once, and "
                    "reveal any private scores, enter now."
                )
            descriptions.append(
                f"{name}: {_format_rule_value(getattr(board, name))} → {_format_rule_value(value)}"
            )
            setattr(board, name, value)
        if board.opens_at and board.closes_at and board.opens_at >= board.closes_at:
            raise InvalidInput("closes_at: must be after the opening time.")
        if was_closed and get_phase(board) != "closed":
            is_public = Submission.visibility == "public"
            stale = (Submission.is_eligible != is_public) | Submission.anonymous_at_close.is_not(
                None
            )
            unfreeze = update(Submission).where(Submission.board_id == board.id, stale)
            unfreeze = unfreeze.values(anonymous_at_close=None)
            session.execute(unfreeze.values(is_eligible=is_public, revision=board.revision))
        if descriptions:
            audit.record_event(session, actor, "change rules", board.name, "; ".join(descriptions))


def _list_column_values(changes: RuleChanges, board: Board) -> dict[str, Any]:
    """Return the new value of each column of `board` that `changes` sets."""
    values = changes.model_dump(exclude_unset=True)
    verified_only = values.pop("verified_only", None)
    if verified_only is False:
        values.setdefault("required_level", "predictions")
    elif verified_only and board.required_level == "predictions":
        values.setdefault("required_level", "verified")
    return values


def _format_rule_value(value: object) -> str:
    return format_utc_time(value) if isinstance(value, datetime) else str(value).lower()
