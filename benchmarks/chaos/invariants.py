"""Invariants that must hold after the scenario. Each function yields the violations it finds."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from sqlalchemy import func, select

from benchmarks.chaos.clients import Attempt, Participants
from motionboard.store.site import Site
from motionboard.store.tables import Evaluation, Job, Submission
from motionboard.store.tables.files import UnreferencedFile
from motionboard.store.uploads.state import list_states

_SCORED_KINDS = "whole", "resumable"
_EXPECTED_ERRORS = {"invalid": "NaN", "poison": "by a fault on the server"}


def find_outcome_violations(
    site: Site, participants: Participants, attempts: Sequence[Attempt]
) -> Iterator[str]:
    with site.open_read_session() as session:
        evaluations = Counter(session.scalars(select(Evaluation.submission_id)))
        stored = set(session.scalars(select(Submission.id).where(Submission.owner_id.is_not(None))))
    if unknown := stored - {attempt.submission_id for attempt in attempts}:
        yield f"no client received the IDs of submissions {sorted(unknown)}"
    with participants.create_client("admin") as client:
        for attempt in attempts:
            assert attempt.submission_id
            report = client.submission(attempt.submission_id)
            label, count = f"submission {report['id']}", evaluations[report["id"]]
            if count != (attempt.kind in _SCORED_KINDS):
                yield f"{label} ({attempt.kind}) has {count} evaluations: {report['error']}"
            elif attempt.kind not in _SCORED_KINDS:
                if (
                    report["status"] != "failed"
                    or _EXPECTED_ERRORS[attempt.kind] not in report["error"]
                ):
                    yield f"{label} ({attempt.kind}) is {report['status']}: {report['error']}"
            else:
                scores = (item for item in report["scores"] if item["horizon_ms"] == 1000)
                actual = {(item["scene"], item["metric"]): item["value"] for item in scores}
                expected = attempt.compute_expected_scores(participants.benchmark).items()
                if not all(
                    math.isclose(actual[key], value, rel_tol=1e-5) for key, value in expected
                ):
                    yield f"{label} has a wrong score"
                if client.call("GET", f"/submissions/{report['id']}/analysis")["status"] != "done":
                    yield f"{label} has no analysis"


def find_quota_violations(participants: Participants, attempts: Sequence[Attempt]) -> Iterator[str]:
    for account in {attempt.account for attempt in attempts}:
        kinds = Counter(attempt.kind for attempt in attempts if attempt.account == account)
        with participants.create_client(account) as client:
            quota = client.call("GET", f"/benchmarks/{participants.benchmark.name}/quota")
        charged = quota["total"]["used"], quota["refusals"]["used"]
        if charged != (expected := (kinds["whole"] + kinds["resumable"], kinds["invalid"])):
            yield f"{account} is charged {charged} scores and refusals, expected {expected}"


def find_board_violations(participants: Participants, attempts: Sequence[Attempt]) -> Iterator[str]:
    """Check the leaderboard on every web process, since each caches its own copy."""
    scored = sorted(
        attempt.submission_id or 0 for attempt in attempts if attempt.kind in _SCORED_KINDS
    )
    for url_index, url in enumerate(participants.urls):
        with participants.create_client("admin", url_index) as client:
            rows = client.leaderboard(participants.benchmark.name, download=True)["entries"]
        if sorted(row["submission_id"] for row in rows if not row["reference"]) != scored:
            yield f"the board at {url} does not have each scored submission once"


def find_storage_violations(site: Site) -> Iterator[str]:
    """Check the stored files. A submission that failed by a server error keeps its files."""
    with site.open_read_session() as session:
        for table in Job, UnreferencedFile:
            if count := session.scalar(select(func.count()).select_from(table)):
                yield f"{count} rows are left in {table.__tablename__}"
        retained = select(Submission).where((Submission.status == "done") | Submission.server_fault)
        submissions = session.scalars(retained).all()
    required = {f"submissions/{item.storage_key}/0" for item in submissions if item.storage_key}
    with_motion = {str(item.id) for item in submissions if item.status == "done"}
    present = {
        str(path.relative_to(site.home))
        for pattern in ("submissions/*/*", "incoming/*", "scratch/*", "uploads/*/[0-9]*")
        for path in site.home.glob(pattern)
    }
    present |= {f"submissions/{directory.name}/0" for directory in site.home.glob("submissions/*/")}
    for path in site.home.glob("motion/*/*"):
        if path.parent.name not in with_motion or path.suffix != ".npy":
            present.add(str(path.relative_to(site.home)))
    yield from (f"{path} was not deleted" for path in sorted(present - required))
    yield from (f"{path} is missing" for path in sorted(required - present))
    yield from (f"upload {state.id} is open" for state in list_states(site) if state.is_open)
