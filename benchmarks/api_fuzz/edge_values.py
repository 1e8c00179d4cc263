"""Values that often break databases, encoders and parsers, and their positions in a request."""

from collections.abc import Iterator
from typing import Any

KeyPath = tuple[Any, ...]
"""The keys that lead to a value."""

LONE_SURROGATE = "a\ud800"
WORST_VALUES: tuple[Any, ...] = "a\0", LONE_SURROGATE, 2**63
ALL_VALUES: tuple[Any, ...] = (
    *WORST_VALUES,
    *("", " ", "\r\nA: b", "%_\\", "a/../b", "\u202e", "İß", "²", "😀", "a" * 300, "a" * 9000),
    *("9" * 5000, "nan", "inf", "1e999", "http://[", "0001-01-01T00:00+14:00"),
    *("9999-12-31T23:59-12:00", "2030-02-30 12:00 UTC", "2030-01-01T00:00+23:59:59.9"),
    *(-1, 0, 2**31 - 1, 2**31, -(2**31) - 1, 10**400, 1e308, 5e-324),
)


def list_key_paths(value: object) -> Iterator[KeyPath]:
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value))[:1]:
            yield (key,)
            yield from ((key, *rest) for rest in list_key_paths(value[key]))


def replace_at_path(container: Any, key_path: KeyPath, value: object) -> Any:
    if not key_path:
        return value
    copy = container.copy()
    copy[key_path[0]] = replace_at_path(container[key_path[0]], key_path[1:], value)
    return copy
