"""Describes the runtime that the workers offer to code, and decides who may submit code."""

from pydantic import BaseModel, Field

from motionboard.evaluator.inference_cost import Limits
from motionboard.store.challenges.limits import get_limits
from motionboard.store.challenges.training_budget import get_budget_minutes
from motionboard.store.errors import Forbidden
from motionboard.store.jobs.health import WorkerState, list_workers
from motionboard.store.site import Site
from motionboard.store.tables import INFER_QUEUE, TRAIN_QUEUE, Board, User


class CheckpointLimits(BaseModel):
    seconds_per_window: float
    memory_mb: int
    device_memory_mb: int


class CodeLimits(CheckpointLimits):
    thread_count: int
    disk_mb: int
    log_kb: int
    training_minutes: float
    training_budget_minutes: int = Field(description="For each account or team, in any 7 days")


class Runtime(BaseModel):
    checkpoint_limits: CheckpointLimits
    code_limits: CodeLimits
    libraries: dict[str, list[str]] = Field(
        description="The versions of each library that all running workers offer to code"
    )


def get_runtime(site: Site, board: Board) -> Runtime:
    """Return the limits that apply on `board`, and the libraries that the workers report."""
    reports = [worker.libraries for worker in _list_workers(site, INFER_QUEUE, TRAIN_QUEUE)]
    reports = list(filter(None, reports))
    names = [name for name in next(iter(reports), ()) if all(name in other for other in reports)]
    return Runtime.model_validate(
        {
            "checkpoint_limits": _resolve_limits(get_limits(site.settings, board, is_code=False)),
            "code_limits": _resolve_limits(get_limits(site.settings, board, is_code=True))
            | {"training_budget_minutes": get_budget_minutes(site.settings, board)},
            "libraries": {name: sorted({report[name] for report in reports}) for name in names},
        }
    )


def may_submit_code(user: User) -> bool:
    return user.is_admin or user.can_submit_code


def find_code_refusal(site: Site, user: User, *, reproduce: bool = False) -> str | None:
    """Return why `user` cannot submit code now, or None.

    While no worker is running, code is accepted: a worker without a sandbox never runs it.
    """
    if not may_submit_code(user):
        return (
            f"This site runs code only from accounts that an admin has allowed. To have "
            f"{user.name} allowed, ask {site.settings.contact_text}."
        )
    for queue in (INFER_QUEUE, TRAIN_QUEUE) if reproduce else (INFER_QUEUE,):
        errors = [worker.sandbox_error for worker in _list_workers(site, queue)]
        if errors and all(errors):
            cause = f" The cause: {errors[0]}" if user.is_admin else ""
            return f"This site accepts no code, because its {queue} workers have no sandbox.{cause}"
    return None


def require_code_permission(site: Site, user: User, *, reproduce: bool = False) -> None:
    if reason := find_code_refusal(site, user, reproduce=reproduce):
        raise Forbidden(reason)


def _list_workers(site: Site, *queues: str) -> list[WorkerState]:
    """Return the live workers that serve any of `queues`."""
    with site.open_read_session() as session:
        return [worker for worker in list_workers(session) if any(map(worker.serves_queue, queues))]


def _resolve_limits(limits: Limits) -> dict[str, object]:
    return vars(limits) | {"device_memory_mb": limits.gpu_memory_mb}
