"""Replays a function as CUDA graphs, each of which is first verified against an eager call."""

import gc
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

type State = Mapping[tuple[str, Hashable], Tensor]
"""The tensors that a function updates in place, by category (such as "parameters") and name."""

_OUTPUT_TOLERANCE = 1e-5
# A fraction of the update's norm. Some backward kernels add in a different order on every call.
_UPDATE_TOLERANCE = 0.02
# The gradient of a bias before batch norm is only rounding error, which Adam scales to a full step.
# That alone changes the update of the weights by several percent, but not the optimizer's moments.
_WEIGHT_TOLERANCES = dict.fromkeys(["parameters", "averages"], 0.25)

_log = logging.getLogger(__name__)


class CaptureError(Exception):
    """A graph is not equivalent to the function from which it was captured."""


class CudaGraphBackend:
    """Captures graphs that share one memory pool, so a replay may overwrite others' outputs."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up[Outputs](self, function: Callable[[], Outputs]) -> Outputs:
        """Call `function` eagerly, so that libraries initialize themselves before capture."""
        with _use_capture_stream():
            return function()

    def capture[Outputs](
        self, function: Callable[[], Outputs]
    ) -> tuple[Callable[[], None], Outputs]:
        """Record `function` without running it. Return its replay function and output buffers."""
        # Earlier stages' graphs are in reference cycles and keep their memory pools. If the garbage
        # collector destroyed one during the capture, those CUDA calls could invalidate the capture.
        gc.collect()
        graph = torch.cuda.CUDAGraph()
        try:
            with (
                _use_capture_stream() as stream,
                torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"),
                _reject_synchronization(),
            ):
                outputs = function()
        except Exception:
            with suppress(RuntimeError):
                _leave_capture_mode()
            raise
        return graph.replay, outputs


@cache
def _get_capture_stream() -> torch.cuda.Stream:
    """Return one stream for all captures, since cuBLAS keeps a workspace for every stream."""
    return torch.cuda.Stream()


@contextmanager
def _use_capture_stream() -> Iterator[torch.cuda.Stream]:
    stream, previous_stream = _get_capture_stream(), torch.cuda.current_stream()
    stream.wait_stream(previous_stream)
    try:
        with torch.cuda.stream(stream):
            yield stream
    finally:
        previous_stream.wait_stream(stream)


@contextmanager
def _reject_synchronization() -> Iterator[None]:
    """Make torch raise before a synchronizing call reaches CUDA and invalidates the capture."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def _leave_capture_mode() -> None:
    """Complete a trivial capture. After an aborted one, torch rejects eager random operations."""
    graph, value = torch.cuda.CUDAGraph(), torch.zeros((), device="cuda")
    with _use_capture_stream():
        graph.capture_begin(capture_error_mode="thread_local")
        value.zero_()
        graph.capture_end()


def create_backend(device: torch.device) -> CudaGraphBackend | None:
    return CudaGraphBackend() if device.type == "cuda" else None


@dataclass
class _Graph[Outputs]:
    replay: Callable[[], None]
    input_buffers: list[Any]
    output_buffers: Outputs
    is_verified: bool = False

    def run(self, input_leaves: list[Any]) -> Outputs:
        for buffer, value in zip(self.input_buffers, input_leaves, strict=True):
            if isinstance(buffer, Tensor):
                buffer.copy_(value)
        self.replay()
        return _clone_tensors(self.output_buffers)


class CapturedFunction[Inputs, Outputs]:
    """Calls `function` through one graph for each signature: the inputs' shapes and constants.

    Inputs and outputs are nested tuples of tensors and constants. A signature's first call is
    eager, and captures the graph. Its second call runs both ways from the same state and compares
    them, so it detects values that were frozen at capture. Later calls only replay. After any
    failure, and on a device without graphs, all calls are eager.

    `get_state` returns all that `function` updates. Tensors that it adds must start at zero.
    """

    def __init__(
        self,
        function: Callable[[Inputs], Outputs],
        description: str,
        device: torch.device,
        get_state: Callable[[], State] = dict,
    ) -> None:
        self._function, self._description, self._get_state = function, description, get_state
        self._device, self._backend = device, create_backend(device)
        self._graphs: dict[Hashable, _Graph[Outputs]] = {}
        self.failure: str | None = None

    @property
    def is_enabled(self) -> bool:
        return self._backend is not None

    def __call__(self, inputs: Inputs) -> Outputs:
        if self._backend is None:
            return self._function(inputs)
        leaves, structure = tree_flatten(inputs)
        shapes = ((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        signature = str(structure), *shapes
        graph = self._graphs.get(signature)
        if graph and graph.is_verified:
            return graph.run(leaves)
        initial_state, restore_state = self._save_state()
        try:
            if graph is None:
                return self._capture(self._backend, signature, inputs)
            expected = self._function(inputs)
            expected_state = _copy_state(self._get_state())
            restore_state()
            outputs = graph.run(leaves)
            _check_outputs(outputs, expected)
            _check_update(initial_state, self._get_state(), expected_state)
        except Exception as error:
            # If capture was not the cause, the eager call below raises the error again.
            first_line = str(error).strip().partition("\n")[0]
            self.failure = f"{type(error).__name__}: {first_line}"
        else:
            graph.is_verified = True
            return outputs
        _log.warning("Running %s without CUDA graphs. %s", self._description, self.failure)
        self._backend = graph = None
        self._graphs.clear()
        restore_state()
        return self._function(inputs)

    def _capture(self, backend: CudaGraphBackend, signature: Hashable, inputs: Inputs) -> Outputs:
        outputs = backend.warm_up(lambda: self._function(inputs))
        input_buffers, state = _clone_tensors(inputs), self._get_state()
        replay, output_buffers = backend.capture(lambda: self._function(input_buffers))
        for key, tensor in self._get_state().items():
            if key not in state or tensor.data_ptr() != state[key].data_ptr():
                raise CaptureError(f"The tensor {key} was replaced. Expected an update in place.")
        self._graphs[signature] = _Graph(replay, tree_leaves(input_buffers), output_buffers)
        return outputs

    def _save_state(self) -> tuple[State, Callable[[], None]]:
        """Return a copy of the state, and a function that restores it and the random generator."""
        saved = _copy_state(self._get_state())
        random = torch.cuda if self._device.type == "cuda" else torch.random
        generator_state = random.get_rng_state()

        def restore_state() -> None:
            random.set_rng_state(generator_state)
            for key, tensor in self._get_state().items():
                if key in saved:
                    tensor.detach().copy_(saved[key])
                else:
                    tensor.detach().zero_()

        return saved, restore_state


def _clone_tensors[Tree](tree: Tree) -> Tree:
    cloned: Tree = tree_map_only(Tensor, Tensor.clone, tree)
    return cloned


def _copy_state(state: State) -> State:
    return {key: tensor.detach().clone() for key, tensor in state.items()}


def _check_outputs(outputs: object, expected: object) -> None:
    for found, value in zip(tree_leaves(outputs), tree_leaves(expected), strict=True):
        if isinstance(found, Tensor) and not found.allclose(
            value, _OUTPUT_TOLERANCE, _OUTPUT_TOLERANCE, equal_nan=True
        ):
            raise CaptureError(
                f"A replayed output differs from the eager one by {(found - value).abs().max():.2g}"
                f". Expected at most {_OUTPUT_TOLERANCE:g}."
            )


@torch.no_grad()
def _check_update(initial: State, found: State, expected: State) -> None:
    """Compare whole categories, since Adam amplifies the rounding of a gradient that is zero."""
    norms = defaultdict(list)
    for key, tensor in expected.items():
        # Constant buffers may hold infinite bounds, whose differences are NaN.
        pair = torch.stack([found[key], initial[key]]).double()
        differences = (pair - tensor).masked_fill(pair == tensor, 0)
        norms[key[0]].append(differences.reshape(2, tensor.numel()).norm(dim=1))
    for category, values in norms.items():
        difference, update = torch.stack(values).norm(dim=0).tolist()
        limit = _WEIGHT_TOLERANCES.get(category, _UPDATE_TOLERANCE) * update
        if not difference <= limit:
            raise CaptureError(
                f"The replayed {category} differ from the eager ones by {difference:.2g}. "
                f"Expected at most {limit:.2g}."
            )
