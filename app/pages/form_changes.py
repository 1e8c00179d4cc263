"""Detects a settings form that was loaded before the stored values last changed.

Beside each field NAME, such a form posts a hidden `original.NAME` with the value that it was
loaded with (`original_value_field` in macros/forms.html).
"""

from collections.abc import Mapping
from datetime import datetime
from textwrap import shorten

from motionboard.store.boards.phases import format_utc_time
from motionboard.store.errors import Conflict

_ORIGINAL_PREFIX = "original."


def format_field(value: object) -> str:
    """Return a stored or posted value as the text of a form field. None and False are empty."""
    if isinstance(value, datetime):
        return format_utc_time(value)
    if value is None or isinstance(value, bool):
        return "true" if value else ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "\n".join(str(value).splitlines()).strip()


class FormChanges:
    """Compares the `posted` fields with their original values and with the `stored` values."""

    def __init__(self, posted: Mapping[str, str], stored: Mapping[str, object]) -> None:
        self.edited: dict[str, str] = {}
        """The fields that the user changed. Only these may be saved."""
        self._outdated: dict[str, object] = {}
        for name, stored_value in stored.items():
            original = posted.get(_ORIGINAL_PREFIX + name)
            if original is None and name not in posted:
                continue
            # A browser posts nothing for a cleared checkbox.
            value = format_field(posted.get(name))
            original = original and format_field(original)
            if value != original:
                self.edited[name] = value
            if format_field(stored_value) not in (original, value):
                self._outdated[name] = stored_value

    def require_current(self) -> None:
        """Raise `Conflict` if a stored value has changed since the form was loaded."""
        if self._outdated:
            changes = "; ".join(
                f"“{name.replace('_', ' ')}” is now {_describe_value(value)}"
                for name, value in self._outdated.items()
            )
            raise Conflict(
                f"Nothing was saved, because this page was out of date: {changes}. The form now "
                "shows the current values with your edits. Check it and save again."
            )


def _describe_value(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    text = format_field(value)
    return f"“{shorten(text, 200, placeholder='…')}”" if text else "empty"
