"""Creates the FastAPI application."""

from pathlib import Path
from weakref import WeakValueDictionary

from fastapi import APIRouter, FastAPI, Response
from fastapi.staticfiles import StaticFiles
from starlette.routing import BaseRoute, Mount, Route
from starlette.types import ASGIApp, Scope

from motionboard.app import api, error_handlers, metrics, pages
from motionboard.app.dependencies import CurrentSite
from motionboard.app.lifespan import manage_lifespan
from motionboard.app.middleware.csrf import CrossSiteGuard
from motionboard.app.middleware.form_posts import FormPosts
from motionboard.app.middleware.public_origin import PublicOrigin
from motionboard.app.middleware.request_log import RequestLog
from motionboard.app.middleware.response_cache import ResponseCache
from motionboard.app.middleware.security_headers import SecurityHeaders
from motionboard.store.leaderboard.cache import StandingsCache
from motionboard.store.site import Site
from motionboard.version import __version__

_MAX_FORM_BYTES = 128 * 1024

health_router = APIRouter()


@health_router.get("/healthz", name="healthz", tags=["health"])
def check_health(site: CurrentSite) -> dict[str, str]:
    """Return 200 if the server is ready and can reach its database."""
    site.check_database()
    return {"status": "ok"}


_ROUTERS = health_router, metrics.router, api.router, pages.router


class _RevalidatedStaticFiles(StaticFiles):
    """Makes browsers revalidate each file, so that an upgrade never mixes old and new scripts."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["Cache-Control"] = "no-cache"
        return response


class _Application(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """Wrap the built-in stack, so that its 500 and 413 responses get headers and are logged."""
        settings = self.state.site.settings
        # Iterating over `self.routes` would build every route's validators a second time.
        routes: list[BaseRoute] = [r for r in self.routes if isinstance(r, Route | Mount)]
        routes += [route for router in _ROUTERS for route in router.routes]
        stack = RequestLog(SecurityHeaders(super().build_middleware_stack(), settings), routes)
        return PublicOrigin(stack, settings.public_url) if settings.public_url else stack


def create_app(site: Site) -> FastAPI:
    app = _Application(
        title="Motionboard",
        version=__version__,
        description="Send `Authorization: Bearer TOKEN`, with a token from your account page. "
        "Reading public results needs no token.",
        openapi_url="/api/v1/openapi.json",
        # The built-in documentation pages load their scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        lifespan=manage_lifespan,
        max_body_size=_MAX_FORM_BYTES,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    site.storage.ensure_root()
    app.state.site = site
    app.state.initialized_benchmarks = WeakValueDictionary()
    app.state.pollers = {}
    app.state.upload_semaphores = WeakValueDictionary()
    app.state.standings = StandingsCache(site)
    app.add_middleware(FormPosts, site=site)
    app.add_middleware(CrossSiteGuard)
    app.add_middleware(ResponseCache, site=site)
    error_handlers.install_error_handlers(app)
    for router in _ROUTERS:
        app.include_router(router)
    app.mount("/static", _RevalidatedStaticFiles(directory=Path(__file__).with_name("static")))
    return app
