"""Identifies the container format of a file from its first bytes."""

import re
from typing import Literal

from numpy.lib.format import MAGIC_PREFIX

from motionboard.evaluator.formats.compression import find_stream_decompressor
from motionboard.evaluator.formats.npy import PICKLE_MAGIC

Container = Literal["npy", "safetensors", "tar", "zip", "compressed", "pickle", "json"]

# Protocols 0 and 1 have no signature. These opcodes start a dict, a list, a tuple or an array.
_OLD_PICKLE_STARTS = (b"(dp", b"(lp", b"}q", b"]q", b"(cnumpy", b"cnumpy", b"ccollections")


def detect_container(head: bytes) -> Container:
    """Return the format that starts with `head`, or "npy", whose parser reports unknown data."""
    if head.startswith(MAGIC_PREFIX):
        return "npy"
    # These two start with a length and a file name, which can equal another format's signature.
    if head[257:262] == b"ustar":
        return "tar"
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if re.match(rb"\s*\[\s*\[", head):
        return "json"
    if head.startswith(b"PK"):
        return "zip"
    if find_stream_decompressor(head):
        return "compressed"
    return "pickle" if head.startswith(PICKLE_MAGIC + _OLD_PICKLE_STARTS) else "npy"
