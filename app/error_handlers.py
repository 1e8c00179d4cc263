"""Converts exceptions to error responses: JSON under /api, and an HTML page elsewhere."""

import errno
import logging
from http import HTTPStatus
from pathlib import PurePosixPath
from urllib.parse import quote, urlencode

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.routing import iter_route_contexts
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from motionboard.app.dependencies import identify_viewer
from motionboard.app.forms import posts
from motionboard.app.templating import render_page
from motionboard.evaluator.errors import DamagedBenchmark, MotionboardError, NotFound
from motionboard.store import errors
from motionboard.store.database import DATABASE_OUTAGE_ERRORS
from motionboard.store.storage.base import StorageUnavailable
from motionboard.store.validation import format_validation_errors, replace_unprintable

_STATUSES: dict[type[Exception], int] = {
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    NotFound: 404,
    errors.Conflict: 409,
    errors.TooLarge: 413,
    errors.QuotaExceeded: 429,
    StorageUnavailable: 503,
    DamagedBenchmark: 503,
    errors.InsufficientStorage: 507,
}
_PASSWORD_FIELDS = "password", "current", "confirmation"
_log = logging.getLogger(__name__)


def get_status_code(error: MotionboardError) -> int:
    return next((_STATUSES[base] for base in type(error).__mro__ if base in _STATUSES), 422)


def install_error_handlers(app: FastAPI) -> None:
    expected = MotionboardError, RequestValidationError, HTTPException, ClientDisconnect
    for error_type in (*expected, *DATABASE_OUTAGE_ERRORS, OSError, Exception):
        app.add_exception_handler(error_type, _handle_error)
    app.add_exception_handler(posts.ConfirmationRequired, _ask_for_confirmation)


def _describe_error(error: Exception) -> tuple[int, str]:
    match error:
        case MotionboardError():
            return get_status_code(error), replace_unprintable(str(error))
        case RequestValidationError(body=bytes()):
            return 422, "Send JSON, with the header `Content-Type: application/json`."
        case RequestValidationError():
            return 422, replace_unprintable(format_validation_errors(error.errors()))
        case HTTPException(status_code=404):
            return 404, "No page or route exists at this URL."
        case HTTPException():
            return error.status_code, f"{error.detail}."
        case ClientDisconnect():
            return 400, "The upload was interrupted."
        case _ if isinstance(error, DATABASE_OUTAGE_ERRORS):
            _log.error("The database failed: %s", getattr(error, "orig", error))
            return 503, "The database is unavailable. Try again shortly."
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            _log.error("The disk is full")
            return 507, "The server's disk is full, so nothing was stored. Please tell its admins."
        case OSError():
            _log.error("A file operation failed", exc_info=error)
    return 500, "An internal server error occurred. The details are in the server's log."


async def _handle_error(request: Request, error: Exception) -> Response:
    status, message = _describe_error(error)
    if request.url.path.startswith(("/api/", "/healthz", "/metrics")):
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
        return JSONResponse({"detail": message}, status, getattr(error, "headers", headers))
    post = posts.get_form_post(request) if request.method == "POST" else None
    if status == 401 and post:
        return _ask_to_log_in(request, post)
    if status == 401:
        destination = {"next": posts.get_local_url(request)}
        query = f"?{urlencode(destination)}" if request.method == "GET" else ""
        return RedirectResponse(f"/login{query}", 303)
    if status == 405 and request.method == "GET":
        return RedirectResponse(_find_parent_page(request), 303)
    if post:
        post.error = posts.FormError(message, getattr(error, "field_name", None))
    if status < 500 and not hasattr(request.state, "viewer"):
        await identify_viewer(request, None)
    title = "Invalid request" if status == 422 else HTTPStatus(status).phrase
    return render_page(request, "error.html", status, title=title, message=message)


async def _ask_for_confirmation(request: Request, error: Exception) -> Response:
    post = posts.get_form_post(request)
    assert post and isinstance(error, posts.ConfirmationRequired)
    questions = [*post.confirmed_questions, error.question]
    fields = post.fields + [(posts.CONFIRMED_FIELD, question) for question in questions]
    return _render_resend_page(
        request, post, fields, title=error.question, message=error.consequence, button=error.button
    )


def _ask_to_log_in(request: Request, post: posts.FormPost) -> Response:
    request.state.viewer = None
    return _render_resend_page(
        request,
        post,
        [(name, value) for name, value in post.fields if name not in _PASSWORD_FIELDS],
        title="Your session has ended",
        message="Nothing was changed, and this page keeps what you entered. "
        "Log in, then return here and send it again.",
        button="Send again",
    )


def _render_resend_page(
    request: Request, post: posts.FormPost, fields: list[tuple[str, str]], **texts: str
) -> Response:
    post.is_interrupted = True
    response = render_page(request, "resend.html", post=post, fields=fields, **texts)
    response.headers["Cache-Control"] = "no-store"
    return response


def _find_parent_page(request: Request) -> str:
    """Return the nearest ancestor of the request's path that has a GET route."""
    routes = [r for r in iter_route_contexts(request.app.routes) if "GET" in (r.methods or ())]
    parents = map(str, PurePosixPath(request.scope["path"]).parents)
    pages = (path for path in parents if any(r.path_regex.match(path) for r in routes))
    return quote(next(pages, "/"))
