"""Admin pages for a benchmark's data settings, rules, extra attempts and teams."""

from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from motionboard.app.dependencies import Admin, CurrentSite, FormFields, FormText, NamedBenchmark
from motionboard.app.pages.form_changes import FormChanges, format_field
from motionboard.app.pages.forms import attach_errors_to, render_form_page, require_confirmation
from motionboard.app.templating import render_page
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import MotionboardError
from motionboard.store.accounts import users
from motionboard.store.boards.phases import get_phase
from motionboard.store.boards.service import find_benchmark_errors, get_board, list_benchmarks
from motionboard.store.challenges import data_access, quota, teams
from motionboard.store.challenges.profile import ProfileChanges, update_profile
from motionboard.store.challenges.rules import RULE_COLUMNS, RuleChanges, get_rules, update_rules
from motionboard.store.evaluations.baselines import ensure_baseline_entries
from motionboard.store.site import Site
from motionboard.store.submissions import rescoring
from motionboard.store.tables import Board
from motionboard.store.validation import Licence, parse_model

router = APIRouter(prefix="/admin")

_PROFILE_FIELDS = "title", "description"


@router.get("")
def show_benchmarks(
    request: Request, site: CurrentSite, _: Admin, deleted: bool = False
) -> Response:
    boards = [
        (benchmark, ensure_baseline_entries(site, benchmark)) for benchmark in list_benchmarks(site)
    ]
    rows = [(*pair, get_rules(site, *pair)) for pair in boards]
    return render_page(
        request,
        "admin/benchmarks.html",
        boards=rows,
        deleted=deleted,
        errors=find_benchmark_errors(site),
    )


@router.get("/benchmarks/{name}")
def show_settings(
    request: Request, site: CurrentSite, _: Admin, benchmark: NamedBenchmark, saved: bool = False
) -> Response:
    notice = "Saved. The change is recorded in the audit log." if saved else ""
    return _render_page(request, site, benchmark, notice=notice)


@router.post("/benchmarks/{name}")
def save_settings(
    request: Request, site: CurrentSite, admin: Admin, benchmark: NamedBenchmark, posted: FormFields
) -> Response:
    """Save the edited fields of all cards. If one is invalid, none is saved."""
    board = get_board(site, benchmark)
    changes = FormChanges(posted, stored := _get_settings(board))
    edited = changes.edited
    rule_fields = {
        name: value or (False if isinstance(stored[name], bool) else None)
        for name, value in edited.items()
        if name in RULE_COLUMNS
    }
    flags: dict[str, bool] = {
        name: edited[name] == "true" for name in ("motion", "futures") if name in edited
    }
    try:
        changes.require_current()
        rules = parse_model(RuleChanges, rule_fields)
        profile = parse_model(
            ProfileChanges, {k: edited[k] for k in _PROFILE_FIELDS if k in edited}
        )
        with attach_errors_to("licence"):
            licence = parse_model(Licence, {"text": edited.get("licence", "")})
        _confirm_changes(request, benchmark, board, rules, flags)
        # Only this call can still refuse its values, so it comes first.
        update_rules(site, benchmark, rules, actor=admin)
    except MotionboardError as error:
        return _render_page(request, site, benchmark, error, edited)
    update_profile(site, benchmark, profile, actor=admin)
    if "licence" in edited:
        data_access.set_licence(site, benchmark, licence, actor=admin)
    if flags:
        data_access.set_open_access(site, benchmark, **flags, actor=admin)
    return _redirect_after_save(benchmark)


def _confirm_changes(
    request: Request, benchmark: Benchmark, board: Board, rules: RuleChanges, flags: dict[str, bool]
) -> None:
    """Ask first about each change that ends or reopens a challenge, or discloses data."""
    name, is_closed = benchmark.name, get_phase(board) == "closed"
    if rules.closes_at == "now" and not is_closed:
        consequence = "Everyone will see the private scores and the final ranking at once."
        if benchmark.private is None:
            consequence = "It will accept no more entries."
        require_confirmation(request, f"Close {name} now?", consequence, button="Close now")
    elif is_closed and "closes_at" in rules.model_fields_set and rules.closes_at != "now":
        consequence = "It will accept entries again."
        if benchmark.private:
            consequence += (
                " The final ranking can then change, though participants may have seen the private "
                "scores, and entries from after the close become eligible."
            )
        require_confirmation(request, f"Reopen {name}?", consequence, button="Reopen")
    serves_inputs = board.inputs_hidden and "inputs_hidden" in rules.model_fields_set
    for is_disclosed, data, readers in (
        (flags.get("motion"), "motion data", "Everyone"),
        (flags.get("futures"), "test futures", "Everyone with access to the motion"),
        (serves_inputs, "test inputs", "Everyone with access to the motion"),
    ):
        if is_disclosed:
            consequence = f"{readers} can then download the {data}, which cannot be taken back."
            question = f"Open the {data} of {name}?"
            require_confirmation(request, question, consequence, button=f"Open the {data}")


@router.post("/benchmarks/{name}/attempts")
def grant_attempts(
    site: CurrentSite,
    admin: Admin,
    benchmark: NamedBenchmark,
    count: Annotated[int, Form()],
    user: FormText = "",
) -> Response:
    with attach_errors_to("user"):
        participant = users.get_user(site, user.strip())
    quota.grant_attempts(site, participant, get_board(site, benchmark), count, actor=admin)
    return _redirect_after_save(benchmark)


@router.post("/benchmarks/{name}/attempts/revoke")
def revoke_attempts(
    site: CurrentSite, admin: Admin, benchmark: NamedBenchmark, user: FormText = ""
) -> Response:
    quota.revoke_attempts(site, users.get_user(site, user), get_board(site, benchmark), actor=admin)
    return _redirect_after_save(benchmark)


@router.post("/benchmarks/{name}/teams")
def remove_member(
    request: Request,
    site: CurrentSite,
    admin: Admin,
    benchmark: NamedBenchmark,
    user: FormText = "",
) -> Response:
    consequence = "Its entries stay with the team if others remain, and the team's link changes."
    require_confirmation(request, f"Remove {user} from the team?", consequence, button="Remove")
    teams.leave_team(site, users.get_user(site, user), get_board(site, benchmark), actor=admin)
    return _redirect_after_save(benchmark)


@router.post("/benchmarks/{name}/rescore")
def rescore_board(
    request: Request, site: CurrentSite, admin: Admin, benchmark: NamedBenchmark
) -> Response:
    question = f"Rescore all submissions of {benchmark.name}?"
    consequence = "This cannot be stopped. An entry that fails the leak checks will be hidden."
    require_confirmation(request, question, consequence, button="Rescore")
    outcome = rescoring.rescore_board(site, admin, get_board(site, benchmark))
    notice = (
        f"{outcome.queued:,} queued; {outcome.pending:,} were waiting already, and "
        f"{outcome.without_files:,} no longer have their files."
    )
    return _render_page(request, site, benchmark, notice=notice)


def _get_settings(board: Board) -> dict[str, object]:
    columns = {name: getattr(board, name) for name in (*RULE_COLUMNS, *_PROFILE_FIELDS, "licence")}
    return columns | {"motion": board.motion_open, "futures": board.futures_open}


def _redirect_after_save(benchmark: Benchmark) -> Response:
    return RedirectResponse(f"/admin/benchmarks/{benchmark.name}?saved=true", 303)


def _render_page(
    request: Request,
    site: Site,
    benchmark: Benchmark,
    error: MotionboardError | None = None,
    edited: dict[str, str] | None = None,
    notice: str = "",
) -> Response:
    board = get_board(site, benchmark)
    rules = get_rules(site, benchmark, board)
    original = {name: format_field(value) for name, value in _get_settings(board).items()}
    return render_form_page(
        request,
        "admin/benchmark_settings.html",
        error,
        benchmark=benchmark,
        board=board,
        rules=rules,
        original=original,
        form=original | (edited or {}),
        checkpoint_defaults=site.settings.model_limits,
        code_defaults=site.settings.code_limits,
        default_training_budget_minutes=site.settings.training_budget_minutes,
        default_scores_per_day=site.settings.scores_per_day,
        granted_attempts=quota.list_granted_attempts(site, board),
        teams=teams.list_teams(site, board),
        notice=notice,
    )
