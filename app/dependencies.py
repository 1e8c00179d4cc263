"""FastAPI dependencies that provide the site, the user and the benchmark to routes."""

from collections.abc import MutableMapping
from contextlib import suppress
from typing import Annotated

from fastapi import Depends, Form, Path, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from motionboard.evaluator.benchmark import PRIVATE_SUFFIX, Benchmark, open_benchmark
from motionboard.evaluator.errors import NotFound
from motionboard.store.accounts import rate_limits, tokens
from motionboard.store.boards.service import load_benchmark
from motionboard.store.challenges.visibility import get_partition
from motionboard.store.errors import Forbidden, Unauthenticated
from motionboard.store.evaluations.baselines import ensure_baseline_entries
from motionboard.store.site import Site
from motionboard.store.tables import MAX_ID, User

LOGIN_COOKIE = "motionboard_login"

BEARER_SCHEME = HTTPBearer(auto_error=False)

_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(BEARER_SCHEME)]

# These are coroutines because FastAPI runs each synchronous dependency in a thread.


async def _get_site(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


def build_absolute_url(request: Request, path: str) -> str:
    """Return a URL for the response to `request`. Never e-mail it: the client sets the host."""
    site: Site = request.app.state.site
    return site.settings.build_url(path, default_origin=str(request.base_url))


async def identify_viewer(request: Request, bearer: _Bearer) -> User | None:
    site, user = await _get_site(request), None
    if bearer:
        user = await run_in_threadpool(tokens.authenticate_api_token, site, bearer.credentials)
    elif secret := request.cookies.get(LOGIN_COOKIE):
        user = await run_in_threadpool(tokens.find_token_user, site, secret, "login")
    request.state.viewer = user
    return user


async def _require_user(viewer: Viewer) -> User:
    if viewer is None:
        raise Unauthenticated("Log in, or send an API token as `Authorization: Bearer TOKEN`.")
    return viewer


async def _get_bearer_secret(bearer: _Bearer) -> str | None:
    return bearer.credentials if bearer else None


async def _require_admin(user: CurrentUser) -> User:
    if not user.is_admin:
        raise Forbidden("Only admins can do this.")
    return user


async def _get_benchmark(request: Request, name: str) -> Benchmark:
    site = await _get_site(request)
    initialized: MutableMapping[str, Benchmark] = request.app.state.initialized_benchmarks
    with suppress(NotFound):
        # The same data, imported again after a deletion, is a new object and needs a new board.
        if (benchmark := open_benchmark(site.home, name)) is initialized.get(name):
            return benchmark
    benchmark = await run_in_threadpool(load_benchmark, site, name)
    await run_in_threadpool(ensure_baseline_entries, site, benchmark)
    initialized[name] = benchmark
    return benchmark


async def _get_visible_benchmark(request: Request, name: str, bearer: _Bearer) -> Benchmark:
    benchmark = await _get_benchmark(request, name.removesuffix(PRIVATE_SUFFIX))
    if not name.endswith(PRIVATE_SUFFIX):
        return benchmark
    site, viewer = await _get_site(request), await identify_viewer(request, bearer)
    return await run_in_threadpool(get_partition, site, viewer, benchmark, private=True)


async def _get_client_network(request: Request) -> str:
    return rate_limits.get_client_network(request.client.host if request.client else "")


async def _read_form_fields(request: Request) -> dict[str, str]:
    form = await request.form(max_files=0)
    return {name: str(value).strip() for name, value in form.items()}


CurrentSite = Annotated[Site, Depends(_get_site)]
Viewer = Annotated[User | None, Depends(identify_viewer)]
CurrentUser = Annotated[User, Depends(_require_user)]
BearerSecret = Annotated[str | None, Depends(_get_bearer_secret)]
"""The API token of the request, or None if it uses a session cookie."""
Admin = Annotated[User, Depends(_require_admin)]
ClientNetwork = Annotated[str, Depends(_get_client_network)]
NamedBenchmark = Annotated[Benchmark, Depends(_get_benchmark)]
VisibleBenchmark = Annotated[Benchmark, Depends(_get_visible_benchmark)]
"""Also accepts `NAME.private`, if the viewer can see the private scores."""
Private = Annotated[bool, Query(description="Return the scores on the private recordings")]
PageNumber = Annotated[int, Query(ge=1, le=10**6)]
TokenId = Annotated[int, Path(ge=1, le=MAX_ID)]
FormText = Annotated[str, Form()]
FormCheckbox = Annotated[bool, Form()]
FormFields = Annotated[dict[str, str], Depends(_read_form_fields)]
