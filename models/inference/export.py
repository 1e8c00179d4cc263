"""Exports a user's torch module to ONNX files, and verifies them against the module."""

import io
import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from motionboard.evaluator.errors import MotionboardError, format_alternatives, format_list
from motionboard.evaluator.formats.checkpoint_detection import check_checkpoint
from motionboard.evaluator.formats.inputs import read_inputs
from motionboard.evaluator.formats.mistakes import check_motion_format
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.inference_cost import Limits
from motionboard.evaluator.multi_person import MULTI_PERSON
from motionboard.evaluator.protocol import Floats, Protocol
from motionboard.evaluator.registry import PROTOCOLS
from motionboard.models.inference.export_diagnosis import (
    PROBED_PERSON_COUNTS,
    explain_export_failure,
    explain_run_failure,
)
from motionboard.models.inference.onnx_predictor import NOISE_INPUT, PERSONS_KEY, OnnxPredictor
from motionboard.models.inference.predictor import generate_random_windows, roll_out

_TOLERANCE = 1e-4
_CHECKED_WINDOWS = 4
_SEEDS = [[window] for window in range(_CHECKED_WINDOWS)]


class _Sample(NamedTuple):
    """Input windows, their noise if any, and the module's output for them."""

    inputs: tuple[Tensor, ...]
    future: Tensor


class _Export(NamedTuple):
    """A verified graph, and the time that it took on this machine's CPU."""

    path: Path
    loading_seconds: float
    seconds_per_window: float
    """The time to predict the whole future, for the slowest number of persons."""


def export_onnx(
    module: nn.Module,
    path: str | os.PathLike[str],
    *,
    persons: Sequence[int] | None = None,
    dataset: str | None = None,
    noise: Sequence[int] | None = None,
    inputs: str | os.PathLike[str] | None = None,
) -> list[Path]:
    """Write the files to submit, once they give the module's output to within 0.1 mm.

    The module maps float32 metres of shape (windows, persons, 25, 18, 3) to the next 25 or 50
    frames. That makes one file at `path` or, if the module's code depends on the number of
    persons, one for each number in `persons`, such as `model.p3.onnx`. With a single number
    in `persons`, the file takes only that number. The default is the dataset's, here (3, 6).

    With `dataset`, the name of another preset, it has that preset's shapes. For "h36m" or
    "humaneva" it maps (windows, observed frames, joints, 3) to 50 futures, or to one, and `noise`
    is the shape, for one window, of a second argument of standard normal numbers.

    `inputs` is a benchmark's file of inputs, which then gives the shapes in place of `dataset` and
    `persons`. A benchmark with a skeleton or windows of its own needs it.

    A `MotionboardError` gives the cause of a failure and its fix. A warning reports a graph that
    exceeds a site's default time limit on this machine's CPU.
    """
    if not isinstance(module, nn.Module):
        raise MotionboardError(
            f"module is a {type(module).__name__}. Expected a torch.nn.Module: create the model "
            "and load its weights, or call a function from the `forward` of a module."
        )
    module, path = _unwrap_module(module), Path(path)
    if not path.parent.is_dir():
        raise MotionboardError(f"Cannot write {path.name}: there is no directory {path.parent}.")
    windows: dict[int, Floats] = {}
    if inputs:
        inputs_file = read_inputs(NamedFile(Path(inputs).name, Path(inputs)))
        protocol = inputs_file.protocol
        persons = sorted(set(map(inputs_file.count_persons, inputs_file.scenes)))
        for scene, observed in inputs_file.scenes.items():
            selected = observed[np.linspace(0, len(observed) - 1, _CHECKED_WINDOWS).astype(int)]
            windows[inputs_file.count_persons(scene)] = selected - protocol.compute_centre(selected)
    else:
        protocol = _get_protocol_by_dataset(dataset, noise)
        if persons is None or not protocol.family.has_persons_axis:
            persons = protocol.person_counts
    if min(persons, default=0) < 1:
        raise MotionboardError(f"persons lists numbers of persons, such as (3, 6), not {persons}.")
    if noise and not protocol.family.takes_noise:
        raise MotionboardError(
            f"These inputs are {protocol.name} ones, whose models take no noise."
        )
    with _use_cpu_eval_mode(module), TemporaryDirectory(dir=path.parent) as directory:
        for count in set(persons) - set(windows):
            windows[count] = generate_random_windows(protocol, _CHECKED_WINDOWS, count)
        samples = {n: _run_sample(module, protocol, n, windows[n], noise) for n in persons}
        export = partial(_export_graph, module, protocol)
        exports = []
        with suppress(MotionboardError):
            exports = [export(Path(directory, path.name), samples, dynamic=True)]
        exports = exports or [
            export(Path(directory, f"{path.stem}.p{n}.onnx"), {n: sample}, dynamic=False)
            for n, sample in samples.items()
        ]
        graphs = [item.path for item in exports]
        check_checkpoint([NamedFile(graph.name, graph) for graph in graphs])
        names = [path.name] if len(graphs) == 1 else [graph.name for graph in graphs]
        paths = [g.replace(path.with_name(name)) for g, name in zip(graphs, names, strict=True)]
    _warn_about_time_limit(exports)
    return paths


def _unwrap_module(module: nn.Module) -> nn.Module:
    """Remove the parallel wrappers, which require their GPUs, and that of `torch.compile`."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap_module(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else _unwrap_module(compiled)


def _warn_about_time_limit(exports: Sequence[_Export]) -> None:
    limits = Limits()
    window_seconds = max(item.seconds_per_window for item in exports)
    loading_seconds = sum(item.loading_seconds for item in exports)
    if window_seconds > limits.seconds_per_window or loading_seconds > limits.loading_seconds:
        warnings.warn(
            f"On this CPU the model takes up to {window_seconds:.3g} s a window, and "
            f"{loading_seconds:.3g} s to load. By default a site refuses a model that averages "
            f"more than {limits.seconds_per_window:g} s a window, or takes more than "
            f"{limits.loading_seconds:g} s to load. Make it faster, submit its predictions, or ask "
            "the host whether the site has a GPU or a higher MOTIONBOARD_MODEL_SECONDS_PER_WINDOW.",
            stacklevel=3,
        )


def _measure_seconds[Value](function: Callable[[], Value]) -> tuple[Value, float]:
    """Time `function` as the sandbox does, without the time spent waiting for a CPU."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    value = function()
    return value, min(time.perf_counter() - wall_start, time.process_time() - cpu_start)


def _get_protocol_by_dataset(dataset: str | None, noise: Sequence[int] | None) -> Protocol:
    stochastic = [key for key, protocol in PROTOCOLS.items() if protocol.family.takes_noise]
    if dataset not in (keys := stochastic if noise else list(PROTOCOLS)) and (dataset or noise):
        raise MotionboardError(
            f"A {'stochastic ' * bool(noise)}model's dataset is one of {format_list(keys, 20)}. "
            'For any other benchmark, give its file of inputs instead: inputs="inputs.npz".'
        )
    return PROTOCOLS[dataset] if dataset else MULTI_PERSON


@contextmanager
def _use_cpu_eval_mode(module: nn.Module) -> Iterator[None]:
    """Temporarily put `module` on the CPU in eval mode. Not every module can be copied."""
    modes = {submodule: submodule.training for submodule in module.modules()}
    device = next(chain(module.parameters(), module.buffers()), torch.empty(0)).device
    try:
        module.cpu().eval()
        yield
    finally:
        module.to(device)
        for submodule, training in modes.items():
            submodule.training = training


def _run_sample(
    module: nn.Module,
    protocol: Protocol,
    persons: int,
    observed: Floats,
    noise: Sequence[int] | None,
) -> _Sample:
    arrays = [observed]
    if noise:
        # Draw the noise as `OnnxPredictor` does, so that the outputs are comparable.
        generators = map(np.random.default_rng, _SEEDS)
        arrays.append(np.stack([rng.standard_normal(noise, np.float32) for rng in generators]))
    is_double = any(parameter.dtype == torch.float64 for parameter in module.parameters())
    inputs = tuple(torch.from_numpy(a.astype(np.float64) if is_double else a) for a in arrays)
    run = partial(_run_module, module, protocol, persons, inputs)
    with torch.no_grad():
        future = run(_CHECKED_WINDOWS)
        if not future.isfinite().all():
            raise MotionboardError("The module's output holds NaN or infinity.")
        if not _are_close(run(_CHECKED_WINDOWS), future):
            fix = "Take its random numbers as a second argument, and give their shape as `noise`."
            if not protocol.family.takes_noise:
                fix = "Replace its random numbers by constants."
            raise MotionboardError(
                f"The module gives another output each time, even in eval mode. {fix} Pass "
                "`training=self.training` to `F.dropout`, and keep no state between calls."
            )
        if not _are_close(run(1), future[:1]):
            raise MotionboardError(
                "The module's output for a window depends on the other windows in its batch. "
                "Windows are run alone, so let nothing pass along the first axis."
            )
    predicted = future.double().numpy().reshape(len(future), -1, *future.shape[-3:])
    predicted = protocol.average_samples(predicted)
    check_motion_format("the checked windows", protocol, observed, predicted)
    return _Sample(inputs, future)


def _run_module(
    module: nn.Module, protocol: Protocol, persons: int, inputs: tuple[Tensor, ...], windows: int
) -> Tensor:
    """Return the output for the first `windows` windows, once its shape is valid."""
    try:
        future = module(*_copy_first_windows(inputs, windows))
    except Exception as error:
        arguments = _copy_first_windows(inputs, windows)
        raise explain_run_failure(error, module, arguments, protocol) from None
    shapes = [(windows, *shape) for shape in protocol.list_output_shapes(persons)]
    if isinstance(future, Tensor) and future.shape in shapes:
        return future
    actual, fix = type(future).__name__, "Wrap it in a module that returns the prediction alone"
    if isinstance(future, Tensor):
        actual, fix = str(tuple(future.shape)), "Wrap it in a module that does the conversion"
        if (*future.shape[:-3], *future.shape[-2:]) in [(*s[:-3], *s[-2:]) for s in shapes]:
            fix = (
                f"Return {format_alternatives(protocol.frame_counts)} future frames: run it again "
                "on its own output for more, and cut off observed or extra frames"
            )
    raise MotionboardError(
        f"The module turns {(windows, *inputs[0].shape[1:])} into {actual}. Expected one tensor "
        f"of shape {format_alternatives(shapes)}. {fix}."
    )


def _copy_first_windows(inputs: tuple[Tensor, ...], windows: int) -> tuple[Tensor, ...]:
    """Copy the first `windows` windows, since a module may modify its arguments."""
    return tuple(tensor[:windows].clone() for tensor in inputs)


def _export_graph(
    module: nn.Module, protocol: Protocol, path: Path, samples: dict[int, _Sample], *, dynamic: bool
) -> _Export:
    # torch fixes an axis whose example has length one.
    example = _copy_first_windows(samples[max(samples)].inputs, 2 if dynamic else 1)
    dynamic_axes = dict.fromkeys((0, 1) if len(samples) > 1 else (0,), torch.export.Dim.AUTO)
    try:
        with _suppress_exporter_output():
            torch.onnx.export(
                module,
                example,
                path,
                input_names=["observed", NOISE_INPUT][: len(example)],
                output_names=["future"],
                dynamic_shapes=(dynamic_axes,) * len(example) if dynamic else None,
                external_data=False,
                # Its optimizer takes longer than the export, and the runtime has its own.
                optimize=False,
                verbose=False,
            )
        # Make the same calls as the server does.
        graph, loading_seconds = _measure_seconds(
            partial(_load_graph, path, protocol, min(samples))
        )
        runs = [
            _measure_seconds(partial(roll_out, graph, inputs[0].numpy(), _SEEDS, protocol.future))
            for inputs, _ in samples.values()
        ]
    except MotionboardError:
        raise
    except Exception as error:
        # The exporter's own traceback fills several screens.
        raise explain_export_failure(error) from None
    for (output, _), (_, future) in zip(runs, samples.values(), strict=True):
        if not np.isfinite(output).all():
            raise MotionboardError(f"The graph's {protocol.future} frames hold NaN or infinity.")
        # If the module returns one sample, the graph's first sample has the same noise.
        expected = future.reshape(len(future), -1, *future.shape[-3:])
        actual = torch.from_numpy(output[:, : expected.shape[1], : expected.shape[2]])
        if not _are_close(actual, expected):
            raise MotionboardError(
                f"The graph is up to {1000 * (actual - expected).abs().max():.3g} mm from "
                "the module. Look for values that leave torch, or that are kept between calls."
            )
    if len(samples) > 1:
        _limit_person_counts(module, protocol, path, graph, samples)
    return _Export(path, loading_seconds, max(seconds for _, seconds in runs) / _CHECKED_WINDOWS)


def _load_graph(path: Path, protocol: Protocol, persons: int) -> OnnxPredictor:
    graph = OnnxPredictor([NamedFile(path.name, path)], "cpu", protocol)
    graph.count_macs(persons)
    return graph


def _limit_person_counts(
    module: nn.Module,
    protocol: Protocol,
    path: Path,
    graph: OnnxPredictor,
    samples: dict[int, _Sample],
) -> None:
    """Record in the file the person counts that work, unless every probed count does.

    The exporter leaves an axis dynamic even where the module's code allows only some lengths.
    """
    working_counts, dtype = set(samples), samples[max(samples)].inputs[0].dtype
    for count in set(PROBED_PERSON_COUNTS) - working_counts:
        observed = generate_random_windows(protocol, 1, count)
        # The module is the user's code, and any exception means that it rejects this count.
        with suppress(Exception), torch.no_grad():
            expected = module(torch.tensor(observed, dtype=dtype))
            if _are_close(torch.from_numpy(graph.predict(observed, _SEEDS[:1])), expected):
                working_counts.add(count)
    if not working_counts.issuperset(PROBED_PERSON_COUNTS):
        model = onnx.ModelProto.FromString(path.read_bytes())
        model.metadata_props.add(key=PERSONS_KEY, value=",".join(map(str, sorted(working_counts))))
        path.write_bytes(model.SerializeToString())


def _are_close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first.float(), second.float(), rtol=1e-5, atol=_TOLERANCE)


@contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """Silence the exporter's many warnings, and the partial graphs that it prints."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
