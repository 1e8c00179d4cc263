"""Offset-based pagination."""

from collections.abc import Callable
from dataclasses import dataclass

REST_PAGE_SIZE = 100


@dataclass(frozen=True)
class Page[Row]:
    rows: list[Row]
    number: int
    has_older: bool


def fetch_page[Row](query: Callable[..., list[Row]], number: int, size: int = 50) -> Page[Row]:
    """Call `query(offset=, limit=)` for one extra row, which shows whether a next page exists."""
    rows = query(offset=(number - 1) * size, limit=size + 1)
    return Page(rows[:size], number, len(rows) > size)
