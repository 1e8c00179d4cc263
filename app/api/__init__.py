"""The REST API, served under /api/v1."""

from fastapi import APIRouter
from pydantic import BaseModel

from motionboard.app.api import (
    accounts,
    benchmarks,
    challenges,
    comparison,
    imports,
    leaderboard,
    published,
    queue,
    runs,
    steering,
    submissions,
    teams,
    uploads,
    users,
    windows,
)


class Problem(BaseModel):
    detail: str


router = APIRouter(
    prefix="/api/v1",
    responses={"4XX": {"model": Problem, "description": "The cause and, if known, the fix"}},
)
for module in (
    leaderboard,
    # Must precede `submissions`, whose `{action}` parameter would match its path.
    steering,
    submissions,
    uploads,
    imports,
    comparison,
    windows,
    published,
    benchmarks,
    challenges,
    teams,
    runs,
    queue,
    accounts,
    users,
):
    router.include_router(module.router)
