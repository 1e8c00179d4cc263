"""Loads scored submissions in the compact form that boards, comparisons and charts use."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pydantic_core import from_json
from sqlalchemy import ColumnElement, Row, Text, cast, func, select

from motionboard.evaluator.benchmark import Benchmark
from motionboard.reporting.entries import BaseEntry, build_scene_rows
from motionboard.store.challenges.participants import compute_participant_key
from motionboard.store.challenges.visibility import IS_LISTED, format_author
from motionboard.store.evaluations.service import build_partition_condition, decode_means
from motionboard.store.site import Site
from motionboard.store.tables import Evaluation, Submission, Team, User

ANONYMOUS_AT_CLOSE = func.coalesce(Submission.anonymous_at_close, Submission.anonymous)
"""Before the close, this is the submission's current anonymity."""

_IS_ELIGIBLE = Submission.is_eligible & ~Submission.by_admin & Submission.hidden_because.is_(None)
_ENTRIES = (
    select(
        Submission.id,
        Submission.method,
        Submission.owner_id,
        Submission.team_id,
        User.name.label("owner"),
        Team.name.label("team"),
        Submission.anonymous,
        Submission.paper_url,
        Submission.code_url,
        Submission.verified,
        Submission.reproduced,
        Submission.created_at,
        IS_LISTED.label("public"),
        _IS_ELIGIBLE.label("is_eligible"),
        Submission.final,
        ANONYMOUS_AT_CLOSE.label("anonymous_at_close"),
        Evaluation.id.label("evaluation_id"),
        # As text, since pydantic reads it several times as fast as the driver would.
        cast(Evaluation.scores, Text).label("scores"),
        cast(Evaluation.plausibility, Text).label("plausibility"),
        Evaluation.scores_by_seed,
        Evaluation.recording_means,
        Evaluation.protocol_version,
        Evaluation.cost,
    )
    .outerjoin(User, User.id == Submission.owner_id)
    .outerjoin(Team, Team.id == Submission.team_id)
    .join(Evaluation, Evaluation.submission_id == Submission.id)
)


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Entry(BaseEntry):
    evaluation_id: int
    owner_id: int | None
    team_id: int | None
    public: bool
    is_eligible: bool
    final: bool
    anonymous_at_close: bool
    analysed: bool
    submitted_at: datetime = field()
    identity: tuple[object, ...]
    """A board has one row for each identity."""
    protocol_version: int

    @property
    def reference(self) -> bool:
        return self.owner_id is None

    @property
    def participant_key(self) -> int:
        return compute_participant_key(self.owner_id, self.team_id)

    @property
    def source(self) -> str:
        return self.level


def load_entries(site: Site, benchmark: Benchmark, *conditions: ColumnElement[bool]) -> list[Entry]:
    """Return an entry for each evaluation that matches `conditions`, oldest first."""
    query = _ENTRIES.where(build_partition_condition(benchmark), *conditions)
    with site.open_read_session() as session:
        entries = [_build_entry(benchmark, row) for row in session.execute(query)]
    # The database would sort rows this wide on disk.
    return sorted(entries, key=lambda entry: entry.evaluation_id)


def load_entry(site: Site, benchmark: Benchmark, evaluation_id: int) -> Entry:
    [entry] = load_entries(site, benchmark, Evaluation.id == evaluation_id)
    return entry


def _build_entry(benchmark: Benchmark, row: Row[*tuple[Any, ...]]) -> Entry:
    # An anonymous entry that replaced a named one would give its author away.
    participant = compute_participant_key(row.owner_id, row.team_id)
    identity = participant, row.method.casefold(), row.anonymous
    return Entry(
        submission_id=row.id,
        evaluation_id=row.evaluation_id,
        method=row.method,
        owner_id=row.owner_id,
        team_id=row.team_id,
        owner=format_author(row.owner, row.team, row.anonymous),
        paper_url="" if row.anonymous else row.paper_url,
        code_url="" if row.anonymous else row.code_url,
        verified=row.verified,
        reproduced=row.reproduced,
        public=row.public,
        is_eligible=row.is_eligible,
        final=row.final,
        anonymous_at_close=row.anonymous_at_close,
        analysed=row.plausibility is not None,
        cost=row.cost,
        submitted_at=row.created_at,
        identity=(row.id,) if benchmark.is_private and row.owner_id else identity,
        values=build_scene_rows(
            benchmark, from_json(row.scores), from_json(row.plausibility or "{}")
        ),
        by_seed=row.scores_by_seed or [],
        recording_means=decode_means(benchmark, row.recording_means, row.protocol_version),
        protocol_version=row.protocol_version,
    )
