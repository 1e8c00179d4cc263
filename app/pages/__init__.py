"""The HTML pages. They call the same store functions as the REST API."""

from fastapi import APIRouter

from motionboard.app.pages import (
    account,
    comparison,
    email_links,
    leaderboard,
    login,
    overview,
    participant,
    reproductions,
    results,
    setup,
    single_sign_on,
    submissions,
    training,
)
from motionboard.app.pages.admin import benchmark_removal, benchmarks, imports, users
from motionboard.app.pages.admin import submissions as admin_submissions

router = APIRouter(include_in_schema=False)
for module in (
    leaderboard,
    overview,
    results,
    comparison,
    submissions,
    login,
    setup,
    email_links,
    single_sign_on,
    account,
    benchmarks,
    imports,
    benchmark_removal,
    admin_submissions,
    users,
    participant,
    training,
    reproductions,
):
    router.include_router(module.router)
