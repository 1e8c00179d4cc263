"""Rewrites each request's scheme and host to those of the configured public URL."""

from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class PublicOrigin:
    def __init__(self, app: ASGIApp, public_url: str) -> None:
        self._app = app
        parts = urlsplit(public_url)
        self._scheme = parts.scheme
        # Normalize the host as browsers do in the `Origin` header.
        host = parts.netloc.lower().removesuffix(_DEFAULT_PORTS[parts.scheme])
        self._host = host.encode("idna").decode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope["scheme"], MutableHeaders(scope=scope)["host"] = self._scheme, self._host
        await self._app(scope, receive, send)
