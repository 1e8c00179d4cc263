"""Runs the model that a code package's `load_model` returns. Only the sandbox's child uses it."""

import random
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.inference_cost import NOISE_SEED
from motionboard.evaluator.protocol import Floats, Protocol
from motionboard.models.inference.callable_predictor import CallablePredictor
from motionboard.models.inference.predictor import Seeds


def seed_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # `torch.manual_seed` formats a stack trace for each kind of device that is not initialized.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


class CodePredictor:
    """Calls the model as `motionboard.evaluate` does, without gradients and after seeding."""

    def __init__(
        self,
        load_model: Callable[[Path, str], Any],
        checkpoint_directory: Path,
        device: str,
        protocol: Protocol,
    ) -> None:
        seed_generators(NOISE_SEED)
        if not callable(model := load_model(checkpoint_directory, device)):
            raise Refusal.from_mismatch(
                f"load_model returned a {type(model).__name__}",
                expected="a callable from a batch of inputs to its predictions",
                fix="Return a function or a torch module",
            )
        self._predictor = CallablePredictor(model, protocol)
        self._array_predictor: CallablePredictor | None = None
        if isinstance(model, torch.nn.Module):
            model.eval()
            # A module receives tensors, unless its first call shows that it takes NumPy arrays.
            self._array_predictor = CallablePredictor(model.__call__, protocol)
        self._seeds: Seeds = ()
        self._generator = np.random.default_rng(NOISE_SEED)

    def predict(self, observed: Floats, seeds: Seeds) -> Floats:
        # The steps of one rollout pass the same object, and each gets another seed.
        if seeds is not self._seeds:
            self._seeds = seeds
            self._generator = np.random.default_rng([value for row in seeds for value in row])
        seed = int(self._generator.integers(2**32))
        array_predictor, self._array_predictor = self._array_predictor, None
        try:
            return _predict_seeded(self._predictor, observed, seed)
        except TypeError, AttributeError:
            if array_predictor:
                with suppress(TypeError, AttributeError):
                    future = _predict_seeded(array_predictor, observed, seed)
                    self._predictor = array_predictor
                    return future
            raise


def _predict_seeded(predictor: CallablePredictor, observed: Floats, seed: int) -> Floats:
    seed_generators(seed)
    with torch.no_grad():
        return predictor.predict(observed, ())
