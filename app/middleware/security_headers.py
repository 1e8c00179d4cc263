"""Adds security headers to every response, including errors, files and cached responses."""

from urllib.parse import urlsplit

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from motionboard.store.settings import Settings

_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' data:; object-src 'none'; "
    "base-uri 'none'; frame-ancestors 'none'; form-action 'self'"
)


class SecurityHeaders:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        policy = _CONTENT_SECURITY_POLICY + _format_form_targets(settings)
        self._http_headers = [
            (b"content-security-policy", policy.encode()),
            (b"x-content-type-options", b"nosniff"),
            (b"x-frame-options", b"DENY"),
            # With no-referrer, browsers send `Origin: null`, which `CrossSiteGuard` rejects.
            (b"referrer-policy", b"same-origin"),
        ]
        self._https_headers = [
            *self._http_headers,
            (b"strict-transport-security", b"max-age=31536000"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        security_headers = (
            self._https_headers if scope.get("scheme") == "https" else self._http_headers
        )

        async def add_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                # Copy the list, because `ResponseCache` sends the same message again.
                headers = [*message.get("headers", ()), *security_headers]
                if scope.get("state", {}).get("viewer"):
                    # With `no-cache`, the Back button still shows the response after Log out.
                    headers = [header for header in headers if header[0] != b"cache-control"]
                    headers.append((b"cache-control", b"no-store"))
                message = {**message, "headers": headers}
            await send(message)

        await self._app(scope, receive, add_headers)


def _format_form_targets(settings: Settings) -> str:
    """Allow the issuer's scheme: `form-action` covers redirects, which may go to any host."""
    return f" {urlsplit(settings.oidc_issuer).scheme}:" if settings.oidc_issuer else ""
