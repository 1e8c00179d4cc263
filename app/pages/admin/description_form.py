"""The form fields for the most often corrected keys of a custom dataset's TOML description."""

import tomllib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from motionboard.evaluator.custom.config import format_description
from motionboard.store.errors import InvalidInput


class DescriptionField(NamedTuple):
    key: str
    """The dotted key, which is also the field's name."""
    title: str
    kind: Literal["text", "number", "numbers", "lines"]
    """Text that is a number is stored as one, except in lines."""
    choices: tuple[str, ...] = ()
    placeholder: str = ""


FIELDS = (
    DescriptionField("recordings.units", "Units: m, cm, mm, in or metres per unit", "text"),
    DescriptionField("recordings.up", "Up axis", "text", ("x", "y", "z", "-x", "-y", "-z")),
    DescriptionField(
        "recordings.frame_rate",
        "Frames per second of the files",
        "number",
        placeholder="As they state",
    ),
    DescriptionField(
        "protocol", "Protocol", "text", ("single-person", "multi-person", "stochastic")
    ),
    DescriptionField("frame_rate", "Frames per second of the benchmark", "number"),
    DescriptionField("windows.observed", "Observed frames", "number"),
    DescriptionField("windows.future", "Predicted frames", "number"),
    DescriptionField("windows.horizons_ms", "Horizons in ms", "numbers"),
    DescriptionField("skeleton.root", "Root joint", "text"),
    DescriptionField("skeleton.head", "Head joint", "text"),
    DescriptionField("split.train", "Training recordings", "lines"),
    DescriptionField("split.test", "Test recordings", "lines"),
    DescriptionField("split.private", "Private test recordings", "lines"),
)


def format_fields(description: str | None) -> dict[str, str] | None:
    """Return the text of each field, or None if `description` is missing or is not TOML."""
    with suppress(InvalidInput):
        if description:
            document = _parse_toml(description)
            return {field.key: _format_value(document, field) for field in FIELDS}
    return None


def apply_changes(form: Mapping[str, str]) -> str | None:
    """Return the posted TOML text with each field that differs from its value on page load.

    If no field was changed, the text is unchanged, including its comments.
    """
    if not (description := form.get("description")):
        return None
    document = _parse_toml(description)
    changed = [
        f
        for f in FIELDS
        if form.get(f.key, "").split() != form.get(f"original.{f.key}", "").split()
    ]
    for field in changed:
        table, key = _find_table(document, field.key)
        if text := form.get(field.key):
            table[key] = _parse_value(field, text)
        else:
            table.pop(key, None)
    if document.get("protocol") == "stochastic" and any(f.key == "protocol" for f in changed):
        # That protocol has no horizons.
        _find_table(document, "windows.horizons_ms")[0].pop("horizons_ms", None)
    return format_description(document) if changed else f"{description}\n"


def _parse_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"description: It is not valid TOML: {error}.") from None


def _find_table(document: dict[str, Any], dotted_key: str) -> tuple[dict[str, Any], str]:
    name, _, key = dotted_key.rpartition(".")
    if not isinstance(table := document.setdefault(name, {}) if name else document, dict):
        raise InvalidInput(f"description: {name} is {table!r}. Expected a table, [{name}].")
    return table, key


def _format_value(document: dict[str, Any], field: DescriptionField) -> str:
    table, key = _find_table(document, field.key)
    if isinstance(value := table.get(key, ""), list):
        return ("\n" if field.kind == "lines" else ", ").join(map(str, value))
    return str(value)


def _parse_value(field: DescriptionField, text: str) -> object:
    if field.kind == "lines":
        return [line.strip() for line in text.splitlines() if line.strip()]
    try:
        if field.kind == "numbers":
            return [_parse_number(item) for item in text.replace(",", " ").split()]
        return _parse_number(text)
    except ValueError:
        if field.kind == "text":
            return text
        expected = "a number" if field.kind == "number" else "numbers, separated by commas"
        raise InvalidInput(f"{field.key}: Expected {expected}, not {text!r}.") from None


def _parse_number(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)
