"""The site's Jinja environment, and the function that renders a page."""

import shlex
from typing import NamedTuple

from fastapi import Request
from fastapi.responses import HTMLResponse

from motionboard.app.forms.posts import add_hidden_fields, get_form_post
from motionboard.app.markdown import render_markdown
from motionboard.app.template_environment import create_environment
from motionboard.evaluator.formats import checkpoint_detection
from motionboard.models.registry import list_compatible_models
from motionboard.store.accounts.signup import get_signup_mode
from motionboard.store.tables import User

_HEADERS = {"Cache-Control": "private, no-cache"}


class Role(NamedTuple):
    """All that a cached page can read of a logged-in user."""

    is_admin: bool


def get_role(viewer: User | None) -> Role | None:
    return Role(viewer.is_admin) if viewer else None


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


templates = create_environment()
templates.filters |= {
    "duration": _format_duration,
    "markdown": render_markdown,
    "shell_quote": shlex.quote,
}
templates.globals |= {
    "checkpoint_limit": checkpoint_detection.SIZE_LIMIT,
    "get_signup_mode": get_signup_mode,
    "list_compatible_models": list_compatible_models,
}


def render_page(
    request: Request, template: str, status: int = 200, /, **context: object
) -> HTMLResponse:
    viewer = getattr(request.state, "viewer", None)
    if hasattr(request.state, "board_page"):
        # The page is cached for other clients, so it must not use this request's account or host.
        viewer, request_origin = get_role(viewer), ""
    else:
        request_origin = str(request.base_url)
    origin = request.app.state.site.settings.build_url("", request_origin)
    page = templates.get_template(template).render(
        context, viewer=viewer, request=request, origin=origin, form_post=get_form_post(request)
    )
    return HTMLResponse(add_hidden_fields(request, page), status, _HEADERS)
