"""Reads the values of a custom dataset's TOML file. Every error names its key."""

import re
import reprlib
import textwrap
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import tomli_w

from motionboard.evaluator.errors import MotionboardError, format_alternatives, format_list

TABLES = {
    "": ("protocol", "frame_rate", "metrics", "ranking_metric", "sealed", "scenes"),
    "recordings": (
        "units",
        "up",
        "folder",
        "format",
        "array",
        "axes",
        "max_gap_ms",
        "first_axis",
        "frame_rate",
        "keep_joints",
        "rigid_bones",
        "ready_cut",
    ),
    "skeleton": (
        "joints",
        "parents",
        "root",
        "head",
        "feet",
        "trunk",
        "joint_weights",
        "total_weight",
    ),
    "windows": (
        "observed",
        "future",
        "shortest_future",
        "horizons_ms",
        "horizon_frames",
        "test_stride",
        "training_stride",
    ),
    "split": ("train", "validation", "test", "private", "ignore"),
}

_MAX_CONFIG_BYTES = 10**6
_KEY_SYNONYMS = {"fps": "frame_rate", "val": "validation", "up_axis": "up", "names": "joints"}
_format_value = reprlib.repr


class ConfigError(MotionboardError):
    """An invalid configuration. The message begins with the key to change."""


class Config:
    """The values by dotted key. A key is required unless its getter is given a default."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        self._values = dict(_flatten_document(document))

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def set_default(self, key: str, value: object) -> None:
        self._values.setdefault(key, value)

    def discard(self, key: str) -> None:
        self._values.pop(key, None)

    def build_error(self, key: str, expected: str) -> ConfigError:
        problem = f"is {_format_value(self._values[key])}" if key in self else "is missing"
        value = self._values.get(key)
        is_quoted = isinstance(value, str) and re.fullmatch(r"[\d.]+|true|false", value)
        quotes = ", in quotes" if is_quoted else ""
        return ConfigError(f"{key} {problem}{quotes}. Expected {expected}.")

    def get_value(self, key: str, kind: type, expected: str, default: object = None) -> Any:
        if type(value := self._values.get(key, default)) is not kind:
            raise self.build_error(key, expected)
        return value

    def get_raw_value(self, key: str) -> object:
        return self._values.get(key)

    def get_choice(self, key: str, choices: Collection[str], alternative: str = "") -> str:
        expected = format_alternatives(f'"{choice}"' for choice in choices) + alternative
        if (choice := str(self.get_value(key, str, expected)).strip().lower()) not in choices:
            raise self.build_error(key, expected)
        return choice

    def get_number(
        self, key: str, minimum: float, maximum: float, default: float | None = None
    ) -> float:
        value: Any = self._values.get(key, default)
        if type(value) not in (int, float) or not minimum <= value <= maximum:
            raise self.build_error(key, f"a number from {minimum:g} to {maximum:g}")
        return float(value)

    def get_frame_count(
        self, key: str, minimum: int, maximum: int, default: int | None = None
    ) -> int:
        expected = f"a whole number of frames from {minimum} to {maximum}"
        if not minimum <= (count := int(self.get_value(key, int, expected, default))) <= maximum:
            raise self.build_error(key, expected)
        return count

    def get_list(self, key: str, kinds: Collection[type], expected: str) -> list[Any]:
        """Return the non-empty list at `key`, whose items must have one of the types in `kinds`."""
        items: list[Any] = self.get_value(key, list, expected)
        if not items or any(type(item) not in kinds for item in items):
            raise self.build_error(key, expected)
        return items


def read_config(file: Path) -> Config:
    with file.open("rb") as stream:
        content = stream.read(_MAX_CONFIG_BYTES + 1)
    if len(content) > _MAX_CONFIG_BYTES:
        raise ConfigError("it is over 1 MB. Give the TOML file, and name recordings by patterns.")
    try:
        return Config(tomllib.loads(text := content.decode("utf-8-sig")))
    except UnicodeDecodeError:
        raise ConfigError("it is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        # The line names its key, and shows what an editor may not, such as a no-break space.
        match = re.search(r"\(at line (\d+),", str(error))
        line = text.split("\n")[int(match[1]) - 1].removesuffix("\r") if match else ""
        location = f", in {line[:100]!r}" if line else ""
        raise ConfigError(f"it is not valid TOML: {error}{location}.") from None


def format_description(description: Mapping[str, Any], notes: Iterable[str] = ()) -> str:
    """Return `description` as the text of a TOML file that begins with `notes` as comments."""
    printable = ("".join(c if c.isprintable() else " " for c in note) for note in notes)
    comments = "".join(f"# {line}\n" for note in printable for line in textwrap.wrap(note, 98))
    return comments + tomli_w.dumps(description)


def suggest_name(word: str, known: Collection[str]) -> str:
    """Return a sentence that suggests the `known` name closest to `word`, or lists them."""
    by_spelling = {name.lower(): name for name in known}
    matches = get_close_matches(word.lower()[:100], by_spelling, n=1)
    if matches:
        return f"Did you mean {by_spelling[matches[0]]}?"
    return f"There are {format_list(known, 20)}."


def _flatten_document(document: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    for name, value in document.items():
        if name in TABLES[""]:
            yield name, value
        elif name and name in TABLES:
            if not isinstance(value, dict):
                raise ConfigError(f"{name} is {_format_value(value)}. Expected a table, [{name}].")
            for inner in value:
                if inner not in TABLES[name]:
                    raise _build_unknown_key_error(name, inner)
                yield f"{name}.{inner}", value[inner]
        else:
            raise _build_unknown_key_error("", name)


def _build_unknown_key_error(table: str, name: str) -> ConfigError:
    key = _KEY_SYNONYMS.get(name.lower(), name.lower()[:100])
    siblings = [*TABLES[table], *(() if table else filter(None, TABLES))]
    parent = next((other for other, names in TABLES.items() if key in names), None)
    if parent is None or key in siblings:
        advice = "".join(f"Did you mean {match}? " for match in get_close_matches(key, siblings, 1))
        advice += f"The keys here are {format_list(siblings, 20)}."
    else:
        advice = f"{key} belongs {f'under [{parent}]' if parent else 'above the first table'}."
    prefix = f"{table}." if table else ""
    return ConfigError(f"{prefix}{_format_value(name)[1:-1]} is not a valid key. {advice}")
