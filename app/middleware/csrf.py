"""CSRF protection based on the Sec-Fetch-Site and Origin headers, which pages cannot forge."""

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

SAFE_METHODS = ("GET", "HEAD", "OPTIONS")


class CrossSiteGuard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_unsafe = scope["type"] == "http" and scope["method"] not in SAFE_METHODS
        if is_unsafe and _is_cross_site(Headers(scope=scope), scope["scheme"]):
            body = {"detail": "This request came from another site, so it was rejected."}
            await JSONResponse(body, status_code=403)(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def _is_cross_site(headers: Headers, scheme: str) -> bool:
    if fetch_site := headers.get("sec-fetch-site"):
        return fetch_site not in ("same-origin", "none")
    # Over plain HTTP, browsers send only Origin. A client that sends neither is not a browser.
    host = headers.get("host")
    # A proxy may have terminated TLS without setting X-Forwarded-Proto.
    return headers.get("origin") not in (None, f"{scheme}://{host}", f"https://{host}")
