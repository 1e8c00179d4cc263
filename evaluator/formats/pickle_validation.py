"""Validates a pickle's opcodes before it is unpickled.

An allowlist of globals is not enough. A few bytes can make an unpickler allocate gigabytes, hash a
tuple with 2^40 leaves, or overflow its stack.
"""

import io
import mmap
import pickle
import pickletools
from dataclasses import dataclass

_MAX_DEPTH = 100
_BASE_EXPANSION_BYTES = 2**24
_MAX_EXPANSION_FACTOR = 16
_MUTATING_OPCODES = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}
_MEMO_PUT_OPCODES = {"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"}
_MEMO_GET_OPCODES = {"GET", "BINGET", "LONG_BINGET", "DUP"}


class PickleLimitError(pickle.UnpicklingError):
    """Loading the pickle would take far more memory or time than its size suggests."""


@dataclass(slots=True)
class _Value:
    size: int
    """The size in bytes, with every shared reference expanded."""
    depth: int = 0
    is_shared: bool = False


def check_pickle(stream: io.BytesIO | mmap.mmap, max_opcodes: int) -> int:
    """Advance `stream` to the end of the pickle, and return its opcode count.

    `stream` must be one of these types, whose `read` allocates nothing for a false length.
    """
    stack: list[_Value] = []
    outer_stacks: list[list[_Value]] = []
    memo: dict[object, _Value] = {}
    repeated_bytes, start = 0, stream.tell()
    for opcode_index, (opcode, argument, _) in enumerate(pickletools.genops(stream)):  # type: ignore[arg-type]
        name, end = opcode.name, stream.tell()
        if opcode_index >= max_opcodes:
            raise PickleLimitError(f"holds over {max_opcodes:,} values")
        if name in _MEMO_PUT_OPCODES:
            # Python's unpickler allocates a memo slot for every lower index.
            if argument is not None and not 0 <= argument <= opcode_index + 256:
                raise pickle.UnpicklingError(f"its memo index {argument} is out of range")
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in _MEMO_GET_OPCODES:
            stack.append(value := stack[-1] if argument is None else memo[argument])
            value.is_shared = True
            repeated_bytes += value.size
            if repeated_bytes > _BASE_EXPANSION_BYTES + _MAX_EXPANSION_FACTOR * end:
                raise PickleLimitError("repeats its values too often")
        elif name == "MARK":
            outer_stacks.append(stack)
            stack = []
        elif name == "FRAME":
            if len(stream.read(argument)) != argument:
                raise pickle.UnpicklingError("it ends in the middle of a frame")
            stream.seek(end)
        else:
            children, operands = [], opcode.stack_before
            if pickletools.markobject in operands:
                children, stack = stack, outer_stacks.pop()
                operands = operands[: operands.index(pickletools.markobject)]
            children += [stack.pop() for _ in operands]
            if opcode.stack_after:
                parent = children.pop() if name in _MUTATING_OPCODES else _Value(end - start)
                stack.append(_add_children(parent, children))
        start = end
    return opcode_index + 1


def _add_children(value: _Value, children: list[_Value]) -> _Value:
    # A pickler completes a value before referring to it again, unless the value is recursive.
    if value.is_shared:
        raise PickleLimitError("holds a value that contains itself")
    for child in children:
        value.size += child.size
        value.depth = max(value.depth, child.depth + 1)
    if value.depth > _MAX_DEPTH:
        raise PickleLimitError(f"nests its values over {_MAX_DEPTH} deep")
    return value
