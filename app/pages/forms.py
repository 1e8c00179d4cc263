"""Helpers for the routes of forms: errors, confirmation and the redirect target."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Request, Response

from motionboard.app.error_handlers import get_status_code
from motionboard.app.forms import posts
from motionboard.app.templating import render_page
from motionboard.evaluator.errors import MotionboardError
from motionboard.store.mail import MailDelayed


def sanitize_redirect_path(path: str) -> str:
    """Return `path` if it is a local path and "/" otherwise, to prevent open redirects."""
    return path if posts.is_local_url(path) else "/"


def require_confirmation(request: Request, question: str, consequence: str, *, button: str) -> None:
    """Interrupt the route with a page that asks `question`, unless the user has confirmed it."""
    post = posts.get_form_post(request)
    if post and question not in post.confirmed_questions:
        raise posts.ConfirmationRequired(question, consequence, button)


@contextmanager
def attach_errors_to(field_name: str) -> Iterator[None]:
    """Show an error that the body raises beside the form's field `field_name`."""
    try:
        yield
    except MotionboardError as error:
        error.field_name = error.field_name or field_name
        raise


def render_form_page(
    request: Request, template: str, error: MotionboardError | None = None, /, **context: object
) -> Response:
    """Render `template`. If `error` is given, show it and respond with its status code."""
    response = render_page(request, template, error=str(error or ""), **context)
    if error:
        response.status_code = 503 if isinstance(error, MailDelayed) else get_status_code(error)
        response.headers.update(getattr(error, "headers", {}))
        if request.method == "POST" and (post := posts.get_form_post(request)):
            post.error, post.is_page_rendered = posts.FormError(str(error), error.field_name), True
    return response
