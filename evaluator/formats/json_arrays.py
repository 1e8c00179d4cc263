"""Reads an untrusted array of nested JSON lists, as the SoMoF challenge's predictions are saved."""

import json

import numpy as np

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.byte_sources import Source
from motionboard.evaluator.formats.npy import (
    SAVE_PLAIN_ADVICE,
    StoredArray,
    format_size,
    wrap_array,
)

# The parser creates a Python object for each list and number.
_MAX_ITEMS = 1_000_000
_MAX_BYTES = 32_000_000


class JsonReader:
    """Parses the JSON files of one submission, which share the limits on bytes and items."""

    def __init__(self) -> None:
        self._byte_count = self._item_count = 0

    def read_array(self, source: Source) -> StoredArray:
        """Return the float64 array in `source`."""
        self._byte_count += source.size
        content = bytes(source.read_all()) if self._byte_count <= _MAX_BYTES else b""
        self._item_count += content.count(b",") + content.count(b"[")
        if self._byte_count > _MAX_BYTES or self._item_count > _MAX_ITEMS:
            raise Refusal.from_mismatch(
                f"{source.name} is too large for JSON",
                expected=f"at most {format_size(_MAX_BYTES)} and {_MAX_ITEMS:,} lists and numbers",
                fix=SAVE_PLAIN_ADVICE,
            )
        try:
            if b'"' in content or b"{" in content:
                raise ValueError("it contains a string or an object")
            return wrap_array(source.name, np.array(json.loads(content, parse_int=float), float))
        except (ValueError, RecursionError) as error:
            raise Refusal.from_mismatch(
                f"{source.name} cannot be read as an array ({error!s:.100})",
                expected="nested JSON lists of numbers, of equal length on each axis",
                fix=SAVE_PLAIN_ADVICE,
            ) from None
