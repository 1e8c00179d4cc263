"""The wire format between a worker and its child: a line of JSON and an optional float32 array."""

import json
from typing import IO, Never

import numpy as np

from motionboard.evaluator.protocol import Floats

_MAX_LINE_BYTES = 2**22


def send_message(pipe: IO[bytes], message: object, array: Floats | None = None) -> None:
    """Write `message`, a dataclass instance with JSON fields, and then `array`."""
    pipe.write(json.dumps([type(message).__name__, vars(message)]).encode() + b"\n")
    if array is not None:
        pipe.write(np.ascontiguousarray(array, np.float32).data)
    pipe.flush()


def receive_message[A, B = Never](
    pipe: IO[bytes], message_type: type[A], other_type: type[B] | None = None
) -> A | B:
    """Read a message of `message_type` or `other_type`. Raise EOFError for anything else."""
    types = {cls.__name__: cls for cls in (message_type, other_type) if cls}
    try:
        type_name, fields = json.loads(pipe.readline(_MAX_LINE_BYTES))
        return types[type_name](**fields)
    except ValueError, TypeError, KeyError, RecursionError:
        raise EOFError from None


def receive_array(pipe: IO[bytes], shape: tuple[int, ...]) -> Floats:
    """Read an array of `shape`. The receiver chooses it, which bounds a model's output."""
    size = 4 * int(np.prod(shape))
    if len(content := pipe.read(size)) < size:
        raise EOFError
    return np.frombuffer(content, np.float32).reshape(shape)
