"""Makes the server's paths relative in the output and tracebacks of submitted code."""

import os
import sys
from collections.abc import Iterable, Sequence


def list_path_prefixes(directories: Iterable[str]) -> list[bytes]:
    """Return `directories` and the import path, each with a final slash, longest first."""
    paths = filter(os.path.isabs, [*directories, *sys.path])
    return sorted((os.fsencode(f"{path}/") for path in paths), key=len, reverse=True)


def remove_prefixes(output: bytes, prefixes: Sequence[bytes]) -> bytes:
    for prefix in prefixes:
        output = output.replace(prefix, b"")
    return output


def split_partial_prefix(output: bytes, prefixes: Sequence[bytes]) -> tuple[bytes, bytes]:
    """Split off the end of `output` if further output could extend it to one of `prefixes`."""
    start = max(0, len(output) - max(map(len, prefixes), default=0))
    while (start := output.find(b"/", start)) >= 0:
        if any(prefix.startswith(output[start:]) for prefix in prefixes):
            return output[:start], output[start:]
        start += 1
    return output, b""
