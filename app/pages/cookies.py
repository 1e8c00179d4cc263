"""The session cookie, and the cookie that identifies a previously used browser."""

from datetime import timedelta

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from motionboard.app.dependencies import LOGIN_COOKIE, build_absolute_url
from motionboard.store.accounts import tokens
from motionboard.store.site import Site
from motionboard.store.tables import User

BROWSER_COOKIE = "motionboard_browser"


def create_login_response(request: Request, site: Site, user: User, destination: str) -> Response:
    response = RedirectResponse(destination, 303)
    login_token = tokens.create_login_token(site, user)
    set_cookie(request, response, LOGIN_COOKIE, login_token, tokens.LOGIN_LIFETIME)
    browser = tokens.rotate_browser_token(site, user, request.cookies.get(BROWSER_COOKIE, ""))
    set_cookie(request, response, BROWSER_COOKIE, browser, tokens.BROWSER_LIFETIME)
    return response


def create_logout_response() -> Response:
    response = RedirectResponse("/", 303)
    response.delete_cookie(LOGIN_COOKIE)
    return response


def set_cookie(
    request: Request, response: Response, name: str, value: str, lifetime: timedelta
) -> None:
    # Origin or the public URL reveals HTTPS even behind a proxy whose headers are not trusted.
    origin = request.headers.get("origin") or build_absolute_url(request, "")
    response.set_cookie(
        name,
        value,
        max_age=int(lifetime.total_seconds()),
        httponly=True,
        samesite="lax",
        secure=origin.startswith("https") or request.url.scheme == "https",
    )
