"""Writes the posted values and the error of a rejected form into the HTML of its page."""

import re
from html import unescape

from markupsafe import escape

from motionboard.app.forms.posts import FormError, FormPost

_FORM = re.compile(r"(<form\b[^>]*>)(.*?)</form>", re.DOTALL)
_CONTROL = re.compile(r"<(input)\b[^>]*>|<(textarea|select)\b.*?</\2>", re.DOTALL)
_OPTION = re.compile(r"(<option\b[^>]*>)([^<]*)")
_ATTRIBUTE = re.compile(r"""\s([\w-]+)(?:=(?:"([^"]*)"|'([^']*)'))?""")
_MAIN_TAG = re.compile(r"<main\b[^>]*>")
_SUCCESS_NOTICE = re.compile(r'<p class="notice(?: break-words)?" role="status">.*?</p>', re.DOTALL)
_ALERT = '<p class="notice danger break-words" role="alert"{attributes}>{message}</p>'

_Attributes = dict[str, str | None]


def refill_page(html: str, post: FormPost, error: FormError) -> str:
    """Return `html` with the form of `post` filled in, and `error` beside its field.

    An error without a field precedes the form's fields. If the form has no fields, or is no longer
    on the page, the error precedes the page's content.
    """
    html = html.replace(_ALERT.format(attributes="", message=escape(error.message)), "")
    # The page's URL may still ask for the success notice of an earlier action.
    html = _SUCCESS_NOTICE.sub("", html)
    html = re.sub(r"<input\b[^>]*>", lambda tag: _update_tag(tag[0], {"autofocus": None}), html)
    alert = _ALERT.format(attributes=' tabindex="-1" autofocus', message=escape(error.message))
    for form in _FORM.finditer(html):
        attributes, content = _parse_attributes(form[1]), form[2]
        names = [name for tag in _CONTROL.finditer(content) if (name := _get_field_name(tag[0]))]
        if names and attributes.get("method") == "post" and attributes["action"] == post.action:
            messages = _assign_messages(error, names)
            content = _refill_controls(content, post, dict(messages))
            if not messages:
                heading = re.search(r"</h[12]>", content)
                index = heading.end() if heading else 0
                content = content[:index] + alert + content[index:]
            return html[: form.start(2)] + content + html[form.end(2) :]
    return _MAIN_TAG.sub(lambda tag: tag[0] + alert, html, count=1)


def _assign_messages(error: FormError, names: list[str]) -> dict[str, str]:
    """Return the messages of `error` by field name, or nothing if it concerns the whole form."""
    prefix = rf"(?:^|(?<=\.) )({'|'.join(map(re.escape, names))}): "
    unassigned, *parts = re.split(prefix, error.message)
    if not unassigned:
        return dict(zip(parts[::2], map(_capitalize, parts[1::2]), strict=True))
    name = names[0] if len(names) == 1 else error.field_name
    if name is None or name not in names:
        return {}
    message, prefix_count = re.subn(rf"^([a-z_]+:|{re.escape(name)}) ", "", error.message)
    return {name: _capitalize(message) if prefix_count else message}


def _refill_controls(content: str, post: FormPost, messages: dict[str, str]) -> str:
    posted, first_invalid_name = dict(post.fields), next(iter(messages), None)

    def refill_control(match: re.Match[str]) -> str:
        if not (name := _get_field_name(control := match[0])):
            return control
        # A field that the user did not edit shows the stored value, which may have changed.
        if posted.get(f"original.{name}") != posted.get(name, ""):
            control = _set_values(control, [value for key, value in post.fields if key == name])
        if not (message := messages.pop(name, None)):
            return control
        error_id = f"field-error-{len(messages)}"
        changes: _Attributes = {"aria-invalid": "true", "aria-describedby": error_id}
        changes["autofocus"] = "" if name == first_invalid_name else None
        error = f'<span class="field-error" id="{error_id}" role="alert">{escape(message)}</span>'
        return _update_tag(control, changes) + error

    return _CONTROL.sub(refill_control, content)


def _set_values(control: str, values: list[str]) -> str:
    """Return the HTML `control` with the posted `values`. A password is never sent back."""
    attributes = _parse_attributes(control)
    if attributes.get("type") in ("checkbox", "radio"):
        is_checked = attributes.get("value", "on") in values
        return _update_tag(control, {"checked": "" if is_checked else None})
    if not values or attributes.get("type") == "password":
        return control
    if control.startswith("<textarea"):
        return f"{control.partition('>')[0]}>{escape(values[0])}</textarea>"
    if control.startswith("<input"):
        return _update_tag(control, {"value": values[0]})

    def select_option(option: re.Match[str]) -> str:
        value = _parse_attributes(option[1]).get("value", unescape(option[2]).strip())
        return _update_tag(option[1], {"selected": "" if value in values else None}) + option[2]

    return _OPTION.sub(select_option, control)


def _get_field_name(control: str) -> str | None:
    attributes = _parse_attributes(control)
    return None if attributes.get("type") == "hidden" else attributes.get("name")


def _parse_attributes(element: str) -> _Attributes:
    """Return the attributes of the start tag of the HTML `element`."""
    matches = _ATTRIBUTE.findall(element.partition(">")[0])
    return {name: unescape(double or single) for name, double, single in matches}


def _update_tag(element: str, changes: _Attributes) -> str:
    """Return `element` with `changes` applied to its attributes. None removes an attribute."""
    tag, _, content = element.partition(">")
    kept = _ATTRIBUTE.sub(lambda match: "" if match[1] in changes else match[0], tag)
    added = (f' {name}="{escape(value)}"' for name, value in changes.items() if value is not None)
    return f"{kept}{''.join(added)}>{content}"


def _capitalize(message: str) -> str:
    return message[:1].upper() + message[1:]
