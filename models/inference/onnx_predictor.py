"""Runs ONNX graphs one window at a time: in a batch, one window can reveal another's future."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from motionboard.evaluator.errors import SEEDS_ADVICE, Refusal, format_list
from motionboard.evaluator.formats.checkpoint_detection import detect_model_container
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.protocol import Floats, Protocol
from motionboard.models.inference.onnx_cost import count_macs, count_parameters
from motionboard.models.inference.onnx_files import read_graph
from motionboard.models.inference.onnx_sessions import (
    DEFAULT_GPU_MEMORY_BYTES,
    get_session_device,
    open_session,
)
from motionboard.models.inference.predictor import Seeds, generate_random_windows

NOISE_INPUT = "noise"
PERSONS_KEY = "motionboard.persons"
"""Metadata that limits a dynamic persons axis to some counts, such as "3,6"."""

_TYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64}
_EXPORT_ADVICE = (
    "Wrap the model in a module that does the conversion, and use motionboard.export_onnx"
)


class _Graph:
    def __init__(
        self,
        file: NamedFile,
        data_files: Sequence[NamedFile],
        device: str,
        protocol: Protocol,
        gpu_memory_bytes: int,
    ) -> None:
        self.name, self._protocol = file.name, protocol
        self.read = partial(read_graph, file, data_files)
        model = self.read()
        self.parameters = count_parameters(model)
        self.session = open_session(model, device, gpu_memory_bytes)
        inputs, outputs = self.session.get_inputs(), self.session.get_outputs()
        family = protocol.family
        noise_inputs = (arg for arg in inputs if arg.name == NOISE_INPUT and family.takes_noise)
        self._noise = next(noise_inputs, None)
        if len(inputs) - bool(self._noise) != 1 or len(outputs) != 1:
            hint = f", and perhaps a second input named {NOISE_INPUT}" if family.takes_noise else ""
            raise Refusal.from_mismatch(
                f"{self.name} has the inputs [{format_list(arg.name for arg in inputs)}] and the "
                f"outputs [{format_list(arg.name for arg in outputs)}]",
                expected=f"one of each: the observed frames, and the future frames{hint}",
                fix=_EXPORT_ADVICE,
            )
        self._input = next(arg for arg in inputs if arg is not self._noise)
        expected = (0, *protocol.get_input_shape(0))
        fixed = _get_fixed_lengths(self._input.shape or [0] * len(expected))
        is_valid = len(fixed) == len(expected) and all(
            n in (None, length) for n, length in zip(fixed[-3:], expected[-3:], strict=True)
        )
        if not is_valid or self._input.type not in _TYPES:
            shape = ", ".join(["windows", *(str(length or "persons") for length in expected[1:])])
            raise Refusal.from_mismatch(
                f"{self.name} takes {self._input.type} of shape {self._input.shape}",
                expected=f"float32 of shape ({shape})",
                fix=_EXPORT_ADVICE,
            )
        self.batch_size = fixed[0] or 1
        self.person_counts: Sequence[int | None] = [fixed[1] if family.has_persons_axis else None]
        """None stands for any count."""
        declared = self.session.get_modelmeta().custom_metadata_map.get(PERSONS_KEY, "")
        if self.person_counts == [None] and family.has_persons_axis:
            self.person_counts = [*map(int, re.findall(r"[0-9]{1,6}", declared))] or [None]
        self._noise_shape = self._read_noise_shape() if self._noise else ()

    def build_feed(self, window: Floats, generator: np.random.Generator) -> dict[str, Floats]:
        """Return the graph's inputs, repeating `window` to fill a fixed batch size."""
        batch = np.repeat(window[None], self.batch_size, axis=0)
        feed: dict[str, Floats] = {
            self._input.name: batch.astype(_TYPES[self._input.type], copy=False)
        }
        if self._noise:
            noise = generator.standard_normal(self._noise_shape, np.float32)
            feed[NOISE_INPUT] = noise.astype(_TYPES[self._noise.type], copy=False)
        return feed

    def predict(self, window: Floats, seed: Sequence[int]) -> Floats:
        generator = np.random.default_rng(seed)
        futures = [self._run(window, generator)]
        if self._noise and len(futures[0]) == 1:
            # Run a single-sample graph once for each remaining sample.
            futures += [self._run(window, generator) for _ in range(self._protocol.samples - 1)]
        return np.concatenate(futures, dtype=np.float32)

    def _run(self, window: Floats, generator: np.random.Generator) -> Floats:
        try:
            (output,) = self.session.run(None, self.build_feed(window, generator))
        except Exception as error:
            is_dynamic = self.person_counts == [None] and self._protocol.family.has_persons_axis
            if not is_dynamic or "requested shape" not in str(error):
                raise
            raise Refusal.from_mismatch(
                f"{self.name} declares any number of persons, but fails on {len(window)}",
                expected="a fixed persons axis in a graph that takes only one number of persons",
                fix="Export it with motionboard.export_onnx(module, path, persons=[...])",
            ) from error
        shapes = [(self.batch_size, *s) for s in self._protocol.list_output_shapes(len(window))]
        if not isinstance(output, np.ndarray) or output.shape not in shapes:
            raise Refusal.from_mismatch(
                f"{self.name} gives an output of shape {getattr(output, 'shape', 'unknown')}",
                expected=f"{' or '.join(map(str, shapes))}: the future frames alone",
                fix=_EXPORT_ADVICE,
            )
        future: Floats = output[0].reshape(-1, *output.shape[-3:]).astype(np.float32, copy=False)
        return future

    def _read_noise_shape(self) -> tuple[int, ...]:
        assert self._noise
        first, *rest = _get_fixed_lengths(self._noise.shape) or [0, None]
        if None in rest or self._noise.type not in _TYPES:
            raise Refusal.from_mismatch(
                f"{self.name} takes noise of {self._noise.type} and shape {self._noise.shape}",
                expected="float32, with windows first and every other length fixed",
                fix="Export it with motionboard.export_onnx(module, path, inputs=..., noise=...)",
            )
        return (first or self.batch_size, *filter(None, rest))


def _get_fixed_lengths(shape: Sequence[object]) -> list[int | None]:
    return [length if isinstance(length, int) and length > 0 else None for length in shape]


class OnnxPredictor:
    architecture = "onnx"
    directions = 0

    def __init__(
        self,
        files: Sequence[NamedFile],
        device: str,
        protocol: Protocol,
        gpu_memory_bytes: int = DEFAULT_GPU_MEMORY_BYTES,
    ) -> None:
        """Each graph has its own allocator, and so an equal share of `gpu_memory_bytes`."""
        self._protocol = protocol
        data_files = [file for file in files if not detect_model_container(file)]
        self._graphs: dict[int | None, _Graph] = {}
        graph_files = [file for file in files if file not in data_files]
        for file in graph_files:
            graph = _Graph(file, data_files, device, protocol, gpu_memory_bytes // len(graph_files))
            for persons in graph.person_counts:
                if (existing := self._graphs.setdefault(persons, graph)) is not graph:
                    raise Refusal.from_mismatch(
                        f"{existing.name} and {graph.name} both take {persons or 'any number of'} "
                        "persons",
                        expected="one graph for each number of persons",
                        fix=f"Submit each model on its own. {SEEDS_ADVICE}",
                    )
        self.parameters = max(graph.parameters for graph in self._graphs.values())
        self.device = get_session_device(graph.session)

    def supports_persons(self, persons: int) -> bool:
        return persons in self._graphs or None in self._graphs

    def run_probe(self, persons: int) -> Floats:
        return self.predict(generate_random_windows(self._protocol, 1, persons), [[0]])

    def count_macs(self, persons: int) -> int | None:
        graph = self._get_graph(persons)
        [window] = generate_random_windows(self._protocol, 1, persons)
        total = count_macs(graph.read(), graph.build_feed(window, np.random.default_rng(0)))
        return total and total // graph.batch_size

    def predict(self, observed: Floats, seeds: Seeds) -> Floats:
        graph = self._get_graph(observed.shape[1])
        return np.stack([graph.predict(*pair) for pair in zip(observed, seeds, strict=True)])

    def steer(self, observed: Floats, sample: int, offsets: Sequence[float]) -> Floats:
        raise Refusal("An ONNX graph has no directions to steer along.")

    def _get_graph(self, persons: int) -> _Graph:
        return self._graphs.get(persons) or self._graphs[None]
