"""The state of a posted form, and the hidden fields from which it is read."""

import re
import secrets
from dataclasses import dataclass, field
from urllib.parse import quote

from fastapi import Request
from markupsafe import Markup

KEY_FIELD = "form.key"
"""A random value for each rendering of a page, which identifies a repeated post."""
PAGE_FIELD = "form.page"
"""The path and query of the page that contains the form."""
CONFIRMED_FIELD = "form.confirmed"
"""A question that the user has confirmed."""
CANCELLED_FIELD = "form.cancelled"
"""Present if the user has declined a confirmation, and returns to the form with its values."""

# Autoescaping ensures that only templates write these tags.
_POST_FORM_TAG = re.compile(r'<form\b(?=[^>]*\smethod="post")(?![^>]*\senctype=)[^>]*>')
_HIDDEN_FIELD = Markup('<input type="hidden" name="{}" value="{}">')


@dataclass(frozen=True)
class FormError:
    message: str
    field_name: str | None = None


@dataclass
class FormPost:
    """A form that was posted to `action` from `page`. Both are a path with its query."""

    action: str
    page: str
    fields: list[tuple[str, str]] = field(repr=False)
    confirmed_questions: list[str]
    is_cancelled: bool = False
    error: FormError | None = None
    is_page_rendered: bool = False
    """Whether the route has rendered the form again itself, after `error`."""
    is_interrupted: bool = False
    """Whether the response is a page that posts the form again."""

    @property
    def edits_stored_values(self) -> bool:
        """Whether the form has fields that are compared with their values on page load."""
        return any(name.startswith("original.") for name, _ in self.fields)


class ConfirmationRequired(Exception):
    """Interrupts a route, so that the user is asked `question` before it runs."""

    def __init__(self, question: str, consequence: str, button: str) -> None:
        super().__init__(question)
        self.question, self.consequence, self.button = question, consequence, button


def get_form_post(request: Request) -> FormPost | None:
    """Return the posted form, or None if `request` was not sent by a form of this site."""
    return getattr(request.state, "form_post", None)


def get_local_url(request: Request) -> str:
    """Return the percent-encoded path and the query of `request`."""
    query = request.scope["query_string"].decode("latin-1")
    return quote(request.scope["path"]) + (f"?{query}" if query else "")


def is_local_url(url: str) -> bool:
    """Return whether `url` is a path with an optional query, and so cannot name another host."""
    return bool(re.fullmatch(r"/|(/[\w%~-][\w%~.-]*)+(\?[!-~]*)?", url, re.ASCII))


def add_hidden_fields(request: Request, html: str) -> str:
    """Add the key and page fields, and an explicit action, to each URL-encoded POST form."""

    def extend_tag(match: re.Match[str]) -> str:
        tag, url, post = match[0], get_local_url(request), get_form_post(request)
        if ' action="/logout"' in tag:
            return tag
        if " action=" not in tag:
            tag = tag[:-1] + str(Markup(' action="{}">').format(url))
        key_field = _HIDDEN_FIELD.format(KEY_FIELD, secrets.token_hex(16))
        return tag + str(key_field + _HIDDEN_FIELD.format(PAGE_FIELD, post.page if post else url))

    return _POST_FORM_TAG.sub(extend_tag, html)
