"""Explains why a module does not run or export: the cause, the user's line and the fix."""

import linecache
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from traceback import walk_tb
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.protocol import Protocol

_LIBRARIES = sys.stdlib_module_names | {
    "motionboard",
    "numpy",
    "onnx",
    "onnx_ir",
    "onnxruntime",
    "onnxscript",
    "scipy",
    "sympy",
    "torch",
}
_MAX_MESSAGE_LENGTH = 300
_MAX_PROBED_FRAMES = 150
_MAX_PROBED_JOINTS = 64
_PROBED_BATCH_SIZES = (2, 8, 16, 32, 64, 128)
PROBED_PERSON_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 16)

# Each row has a pattern for `TYPE: message` of the root cause, then the problem and the fix.
_KNOWN_CAUSES = (
    (
        r"NVIDIA|CUDA|\bcuda\b|support for \w+ devices|same device|expected device|hard-coded",
        "The module uses a hard-coded device, and it is exported on the CPU",
        "Replace `.cuda()` and fixed device names by `.to(observed.device)`, and store constant "
        "tensors with `register_buffer`, so that they move with the module",
    ),
    (
        r"\.numpy\(\)|to numpy",
        "The module passes a tensor to NumPy or SciPy, which a graph cannot call",
        "Use torch operations. For a linear transform such as a DCT, compute its matrix in "
        "`__init__`, store it with `register_buffer` and multiply by it",
    ),
    (
        r"data-dependent",
        "The module's Python code depends on a tensor's values, which a graph cannot follow",
        "Replace an `if` by `torch.where(condition, a, b)`, give loops a fixed length, and keep "
        "values as tensors, without `.item()`, `.tolist()`, `int()` or `float()`",
    ),
    (
        r"NOT_IMPLEMENTED",
        "ONNX Runtime lacks one of the module's operators for its data type",
        "Call `.float()` on the module and its tensors, or use other torch operations",
    ),
    (
        r"No ONNX function found",
        "The module uses an operator that ONNX lacks",
        "Express it with other torch operations, or compute it in `__init__` if it is constant",
    ),
    (
        r"TypeError: .*forward\(\) (missing|takes)",
        "The module's `forward` takes other arguments than the observed frames and any `noise`",
        "Give the others default values, or wrap it in a module that supplies them",
    ),
    (
        r"same dtype|expected scalar type|type \(.*\) should be the same",
        "The module mixes floating-point types",
        "Call `.float()` on the module, and on tensors that come from NumPy",
    ),
)


def explain_run_failure(
    error: Exception, module: nn.Module, inputs: tuple[Tensor, ...], protocol: Protocol
) -> MotionboardError:
    """Explain the `error` that `module` raised for `inputs`, by running it on other shapes."""
    error = _find_device_error(module, inputs) or error
    shape = tuple(inputs[0].shape)
    problem, fix = (
        _match_known_cause(error)
        or _find_shape_mismatch(module, inputs, protocol)
        or (
            f"The module fails on an input of shape {shape}",
            f"The axes are ({', '.join(_list_axes(protocol))}, 3). If it needs another layout, "
            "wrap it in a module that does the conversion",
        )
    )
    return _build_error(error, problem, fix)


def explain_export_failure(error: Exception) -> MotionboardError:
    """Explain an `error` of torch's exporter, or of ONNX Runtime on the exported graph."""
    problem, fix = _match_known_cause(error) or (
        "The module cannot be made an ONNX graph",
        "Rewrite that part with plain tensor operations, or submit the module's predictions",
    )
    return _build_error(error, problem, fix)


class _CpuOnlyMode(TorchFunctionMode):
    """Raises where a tensor first leaves the CPU. With a GPU, torch fails only on a later line."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and not result.is_cpu:
            raise DeviceError(f"A tensor is on the hard-coded device {result.device}.")
        return result


class DeviceError(Exception):
    """A tensor is on a device other than the CPU."""


def _find_device_error(module: nn.Module, inputs: tuple[Tensor, ...]) -> Exception | None:
    with suppress(Exception), _CpuOnlyMode():
        try:
            module(*(tensor.clone() for tensor in inputs))
        except DeviceError as error:
            return error
    return None


def _match_known_cause(error: BaseException) -> tuple[str, str] | None:
    summary = _summarise(error)
    causes = (cause for cause in _KNOWN_CAUSES if re.search(cause[0], summary))
    return next(((problem, fix) for _, problem, fix in causes), None)


def _list_axes(protocol: Protocol) -> list[str]:
    return ["windows", *["persons"] * protocol.family.has_persons_axis, "frames", "joints"]


def _find_shape_mismatch(
    module: nn.Module, inputs: tuple[Tensor, ...], protocol: Protocol
) -> tuple[str, str] | None:
    """Return the problem and the fix if `module` runs once one axis has another length."""
    axes, shape = _list_axes(protocol), tuple(inputs[0].shape)

    def find_length(name: str, lengths: Sequence[int]) -> int | None:
        return next((n for n in lengths if _is_runnable(module, inputs, axes.index(name), n)), None)

    failure = f"The module fails on an input of shape {shape}, but runs on"
    # An axis of length 1 broadcasts against any other, so that length is tried last or not at all.
    if "persons" in axes and (count := find_length("persons", (*PROBED_PERSON_COUNTS[1:], 1))):
        return f"{failure} {count} persons", f"Export it with `persons=[{count}]`"
    if count := find_length("frames", range(2, _MAX_PROBED_FRAMES + 1)):
        fix = f"wrap it in a module that passes it `observed[..., -{count}:, :, :]`"
        if count > protocol.observed:
            fix = f"prepend {count - protocol.observed} copies of the first frame in `forward`"
        problem = f"{failure} {count} observed frames"
        return problem, f"Train it on the benchmark's {protocol.observed} frames, or {fix}"
    if count := find_length("joints", range(2, _MAX_PROBED_JOINTS + 1)):
        fix = f"Train it on the benchmark's {protocol.joints} joints"
        return f"{failure} {count} joints", f'{fix}, or name its benchmark with inputs="inputs.npz"'
    if count := find_length("windows", _PROBED_BATCH_SIZES):
        fix = "Take the batch size from `observed.shape[0]`, and give `squeeze` an axis"
        return f"{failure} a batch of {count} windows", fix
    return None


def _is_runnable(module: nn.Module, inputs: tuple[Tensor, ...], axis: int, length: int) -> bool:
    """Return whether `module` predicts motion after `axis` is resized to `length`."""
    indices = torch.arange(length) % inputs[0].shape[axis]
    observed = inputs[0].index_select(axis, indices)
    noise = [tensor[indices] if axis == 0 else tensor.clone() for tensor in inputs[1:]]
    # The module is the user's code, and any exception means that it rejects this length.
    with suppress(Exception):
        future = module(observed, *noise)
        # A reshape can succeed by moving values between windows or persons.
        leading = observed.shape[:-3]
        return bool(future.shape[: len(leading)] == leading)
    return False


def _build_error(error: BaseException, problem: str, fix: str) -> MotionboardError:
    lines = [f"{problem}."]
    if location := _find_user_line(error):
        path, number = location
        lines.append(f'  File "{path}", line {number}')
        if source := linecache.getline(path, number).strip():
            lines.append(f"    {source}")
    return MotionboardError("\n".join([*lines, f"  {_summarise(error)}", f"{fix}."]))


def _list_causes(error: BaseException) -> list[BaseException]:
    """Return `error` and its explicit causes, the root cause last."""
    return [error, *_list_causes(error.__cause__)] if error.__cause__ else [error]


def _summarise(error: BaseException) -> str:
    cause = _list_causes(error)[-1]
    # torch's advice to install an NVIDIA driver would mislead.
    message = re.split(r"\n| Please check", str(cause).strip())[0][:_MAX_MESSAGE_LENGTH]
    return f"{type(cause).__name__}: {message}".removesuffix(": ")


def _find_user_line(error: BaseException) -> tuple[str, int] | None:
    """Return the innermost line of the user's code, preferably outside installed packages."""
    lines = list(_list_user_lines(error))
    own_lines = [line for line in lines if "-packages" not in line[0]]
    return next(reversed(own_lines or lines), None)


def _list_user_lines(error: BaseException) -> Iterator[tuple[str, int]]:
    for cause in _list_causes(error):
        for frame, number in walk_tb(cause.__traceback__):
            if frame.f_globals.get("__name__", "torch").partition(".")[0] not in _LIBRARIES:
                yield frame.f_code.co_filename, number
            elif isinstance(node := frame.f_locals.get("node"), torch.fx.Node):
                # The exporter translates operators after `forward` has returned. Each node
                # records the stack that created it.
                stack = re.findall(r'File "(.+)", line (\d+)', node.stack_trace or "")
                yield from ((path, int(line)) for path, line in stack)
