"""Routes for a benchmark's rules, quotas, final entries and rescoring, and the audit log."""

from datetime import datetime
from functools import partial

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field

from motionboard.app.dependencies import Admin, CurrentSite, CurrentUser, NamedBenchmark, PageNumber
from motionboard.app.leaderboard_query import list_own_finals
from motionboard.app.pagination import REST_PAGE_SIZE, fetch_page
from motionboard.store import audit
from motionboard.store.accounts import users
from motionboard.store.boards.service import get_board
from motionboard.store.challenges import quota, rules, runtime
from motionboard.store.submissions import rescoring

router = APIRouter(tags=["challenges"])


class Attempts(BaseModel):
    user: str
    count: int


class AuditLine(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    created_at: datetime
    admin: str | None = Field(description="Null for a command on the server")
    action: str
    subject: str
    detail: str


@router.get("/benchmarks/{name}/rules")
def get_rules(site: CurrentSite, benchmark: NamedBenchmark) -> rules.Rules:
    """Return the opening and closing times, the quotas and the other rules."""
    return rules.get_rules(site, benchmark)


@router.patch("/benchmarks/{name}/rules", name="change_rules")
def update_rules(
    site: CurrentSite, admin: Admin, benchmark: NamedBenchmark, changes: rules.RuleChanges
) -> rules.Rules:
    """Admins: update the rules that the request body contains."""
    rules.update_rules(site, benchmark, changes, actor=admin)
    return rules.get_rules(site, benchmark)


@router.get("/benchmarks/{name}/runtime")
def get_runtime(site: CurrentSite, benchmark: NamedBenchmark) -> runtime.Runtime:
    """Return the limits under which models run, and the libraries that code can import."""
    return runtime.get_runtime(site, get_board(site, benchmark))


@router.get("/benchmarks/{name}/quota", name="own_quota")
def get_own_quota(
    site: CurrentSite, user: CurrentUser, benchmark: NamedBenchmark
) -> quota.Quota | None:
    """Return your or your team's remaining quota. It is null for admins, who have no limit."""
    return quota.get_quota(site, user, get_board(site, benchmark))


@router.get("/benchmarks/{name}/finals", name="finals")
def list_finals(
    request: Request, site: CurrentSite, user: CurrentUser, benchmark: NamedBenchmark
) -> list[int]:
    """List the IDs of your or your team's final submissions, whether chosen or by default."""
    return list_own_finals(request, user, benchmark, get_board(site, benchmark))


@router.post("/benchmarks/{name}/attempts", name="grant", status_code=204)
def grant_attempts(
    site: CurrentSite, admin: Admin, benchmark: NamedBenchmark, body: Attempts
) -> None:
    """Admins: grant extra attempts beyond the quota to an account and its team."""
    user = users.get_user(site, body.user)
    quota.grant_attempts(site, user, get_board(site, benchmark), body.count, actor=admin)


@router.get("/benchmarks/{name}/attempts")
def list_granted_attempts(
    site: CurrentSite, _: Admin, benchmark: NamedBenchmark
) -> list[quota.GrantedAttempts]:
    """Admins: list the extra attempts that each account has been granted."""
    return quota.list_granted_attempts(site, get_board(site, benchmark))


@router.delete("/benchmarks/{name}/attempts/{user}", status_code=204)
def revoke_attempts(site: CurrentSite, admin: Admin, benchmark: NamedBenchmark, user: str) -> None:
    """Admins: take back an account's unused extra attempts."""
    quota.revoke_attempts(site, users.get_user(site, user), get_board(site, benchmark), actor=admin)


@router.post("/benchmarks/{name}/rescore", name="rescore", status_code=202)
def rescore_board(
    site: CurrentSite, admin: Admin, benchmark: NamedBenchmark
) -> rescoring.Rescoring:
    """Admins: rescore all submissions at low priority. Earlier evaluations are kept."""
    return rescoring.rescore_board(site, admin, get_board(site, benchmark))


@router.get("/audit", name="audit_log")
def list_audit_events(
    site: CurrentSite, _: Admin, find: str = "", page: PageNumber = 1
) -> list[AuditLine]:
    """Admins: list the audit log, newest first, 100 per page."""
    events = fetch_page(partial(audit.list_events, site, containing=find), page, REST_PAGE_SIZE)
    return [AuditLine.model_validate(event) for event in events.rows]
