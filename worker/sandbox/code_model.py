"""A code package as a model that predicts windows in the sandbox."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from motionboard.evaluator.formats.code_package import CodePackage
from motionboard.evaluator.inference_cost import Cost
from motionboard.evaluator.protocol import Floats, Protocol
from motionboard.worker.sandbox.code_process import CodeFailure, CodeProcess, start_code_process
from motionboard.worker.sandbox.messages import (
    CodeInferenceResponse,
    LoadCodeRequest,
    LoadCodeResponse,
    PredictRequest,
)
from motionboard.worker.sandbox.process import ModelProxy, Sandbox

_MAX_BATCH_WINDOWS = 64
_MAX_BATCH_BODIES = 256


class SandboxedCode(ModelProxy):
    def __init__(self, process: CodeProcess, protocol: Protocol) -> None:
        super().__init__(protocol)
        self._process = process
        self.confinement_error = process.confinement_error
        # The code could report any size, so the cost has only what this process observes.
        self.cost = Cost(
            architecture="code",
            parameters=None,
            multiply_accumulates=None,
            device=process.device,
            ms_per_window=0,
        )

    def get_batch_size(self, persons: int) -> int:
        """Return the largest number of windows in one call, which bounds the model's memory."""
        bodies = self._protocol.count_predicted_bodies(persons)
        return max(1, min(_MAX_BATCH_WINDOWS, _MAX_BATCH_BODIES // bodies))

    def _predict_batch(
        self, request: PredictRequest, observed: Floats, shape: tuple[int, ...]
    ) -> Floats:
        self._process.watchdog.allow_batch(len(observed))
        response = self._process.send_request(request, CodeInferenceResponse, observed)
        if self._protocol.family.has_sample_axis:
            # The first batch decides between one sample and the protocol's number.
            if self._samples is None:
                self._samples = 1 if response.body_count == 1 else self._protocol.samples
            shape = (shape[0], self._samples, *shape[2:])
        if response.body_count != shape[1]:
            raise CodeFailure(f"The model's number of samples or persons changed from {shape[1]}.")
        if not np.isfinite(future := self._process.receive_array(shape)).all():
            raise CodeFailure("The model's output holds NaN or infinity.")
        return future


@contextmanager
def load_code(
    sandbox: Sandbox,
    package: CodePackage,
    protocol: Protocol,
    on_output: Callable[[bytes], object] | None = None,
) -> Iterator[SandboxedCode]:
    """Yield the model that the package's `load_model` returns."""
    with start_code_process(sandbox, package, protocol=protocol, on_output=on_output) as process:
        process.watchdog.allow_loading()
        process.send_request(LoadCodeRequest(), LoadCodeResponse)
        yield SandboxedCode(process, protocol)
