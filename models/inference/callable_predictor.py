"""Runs a user's torch module or plain callable in this process, without importing torch."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np

from motionboard.evaluator.errors import MotionboardError, format_alternatives
from motionboard.evaluator.inference_cost import NOISE_SEED
from motionboard.evaluator.protocol import Floats, Indices, Protocol
from motionboard.models.inference.predictor import Seeds, roll_out

_ROUNDING_ERROR_M = 1e-5

Model = Callable[..., Any]
"""Maps a batch of inputs to an array or a tensor. A module takes tensors, and others arrays."""


class CallablePredictor:
    """`noise_shape` is the shape, for one window, of a second argument of normal numbers."""

    def __init__(
        self, model: Model, protocol: Protocol, noise_shape: Sequence[int] | None = None
    ) -> None:
        if not callable(model):
            raise MotionboardError(
                f"The model is a {type(model).__name__}. Expected a torch module or a callable. "
                "Use motionboard.score for predictions."
            )
        if noise_shape and not protocol.family.takes_noise:
            raise MotionboardError(f"Models of the {protocol.name} protocol take no noise.")
        self._model, self._protocol, self._noise_shape = model, protocol, noise_shape
        # Whether two calls differ, or None until the first prediction has shown it.
        self._is_random = True if noise_shape else None

    def predict(self, observed: Floats, seeds: Seeds) -> Floats:
        """Call the model as the site calls an ONNX graph, with the same noise.

        A random model that returns one sample is called once for each sample.
        """
        generators = list(map(np.random.default_rng, seeds)) if self._noise_shape else []
        futures = [self._run(observed, generators)]
        if self._protocol.samples > futures[0].shape[1] == 1:
            if self._is_random is None:
                repeated = self._run(observed, generators)
                self._is_random = bool(np.abs(repeated - futures[0]).max() > _ROUNDING_ERROR_M)
            repeat_count = self._protocol.samples - 1 if self._is_random else 0
            futures += [self._run(observed, generators) for _ in range(repeat_count)]
        return futures[0] if len(futures) == 1 else np.concatenate(futures, axis=1)

    def predict_windows(self, observed: Floats, indices: Indices) -> Floats:
        """Centre the windows at `indices`, roll the model out, and translate its output back."""
        windows = observed[indices]
        centre = self._protocol.compute_centre(windows)
        seeds = [[NOISE_SEED, index] for index in indices.tolist()]
        future = roll_out(self, translate_motion(windows, -centre), seeds, self._protocol.future)
        return translate_motion(future, centre)

    def _run(self, observed: Floats, generators: list[np.random.Generator]) -> Floats:
        # The model may modify its input, which the rollout reads again.
        inputs = [observed.copy()]
        if shape := self._noise_shape:
            inputs.append(np.stack([rng.standard_normal(shape, np.float32) for rng in generators]))
        output = _to_numpy(self._model(*_to_model_inputs(self._model, inputs)))
        persons = self._protocol.count_persons(observed)
        shapes = [(len(observed), *shape) for shape in self._protocol.list_output_shapes(persons)]
        # `roll_out` completes a shorter future, unless it has a sample axis.
        step_counts = range(1, 0 if self._protocol.family.has_sample_axis else shapes[0][-3])
        shorter_shapes = [(*shapes[0][:-3], count, *shapes[0][-2:]) for count in step_counts]
        if not isinstance(output, np.ndarray) or output.shape not in shapes + shorter_shapes:
            found = output.shape if isinstance(output, np.ndarray) else f"a {type(output).__name__}"
            raise MotionboardError(
                f"The model returned {found} for an input of shape {observed.shape}. Expected the "
                f"future frames alone, with shape {format_alternatives(shapes)}."
            )
        # This copies the output, since the model may reuse its buffer.
        with np.errstate(over="ignore"):
            future = output.astype(np.float32).reshape(len(output), -1, *output.shape[-3:])
        if not np.isfinite([future.min(), future.max()]).all():
            raise MotionboardError(
                "The model's output holds NaN or infinity. Expected finite positions in metres."
            )
        return future


def translate_motion(motion: Floats, offsets: Floats) -> Floats:
    """Add `offsets`, (..., 3), to every joint. Whole poses broadcast faster than single points."""
    return motion + np.tile(offsets, (motion.shape[-2], 1)) if offsets.any() else motion


def _is_torch_instance(value: object, class_name: str) -> bool:
    """Return whether `value` is a torch `Tensor` or `Module`. Neither exists without an import."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(
        value, torch.Tensor if class_name == "Tensor" else torch.nn.Module
    )


def _to_model_inputs(model: Any, arrays: list[Floats]) -> list[Any]:
    """Convert `arrays` to the device and dtype of a module's first floating-point tensor."""
    if not _is_torch_instance(model, "Module"):
        return arrays
    tensors = [sys.modules["torch"].from_numpy(array) for array in arrays]
    state = (
        item for item in chain(model.parameters(), model.buffers()) if item.is_floating_point()
    )
    reference = next(state, tensors[0])
    return [tensor.to(reference.device, reference.dtype) for tensor in tensors]


def _to_numpy(output: Any) -> object:
    return output.detach().float().cpu().numpy() if _is_torch_instance(output, "Tensor") else output


@contextmanager
def use_eval_mode(model: Any) -> Iterator[None]:
    """Run a module in eval mode without gradients, and then restore the mode of each submodule."""
    if not _is_torch_instance(model, "Module"):
        yield
        return
    modes = {submodule: submodule.training for submodule in model.modules()}
    try:
        model.eval()
        with sys.modules["torch"].no_grad():
            yield
    finally:
        # A module's own `train` may do more than set the flag.
        for submodule, is_training in modes.items():
            if submodule.training != is_training:
                submodule.train(is_training)
