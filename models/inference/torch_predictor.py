"""Runs a built-in network without gradients, in float32."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.protocol import Floats, Protocol
from motionboard.models.capture import CapturedFunction
from motionboard.models.checkpoints.architecture_detection import load_network
from motionboard.models.devices import describe_device, select_device
from motionboard.models.inference.mac_counter import MacCounter
from motionboard.models.inference.predictor import Seeds, generate_random_windows
from motionboard.models.network import Network, SamplingNetwork, SteerableNetwork

_GPU_BATCH_BODIES = 1536
# More threads would mostly wait for the GIL, and each holds its own tensors.
_MAX_THREADS = 8


type CapturedForward = CapturedFunction[tuple[Tensor, ...], Tensor]


def capture_forward(network: Network, device: torch.device) -> CapturedForward:
    """Return the `captured` argument of `run_network`, which keeps its graphs between calls."""
    return CapturedFunction(partial(_call_network, network), "the forward pass", device)


def _call_network(network: Network, inputs: tuple[Tensor, ...]) -> Tensor:
    if isinstance(network, SamplingNetwork):
        return network.sample(*inputs)
    return _add_body_axis(network.forward(*inputs))


def _add_body_axis(futures: Tensor) -> Tensor:
    """Return `futures` as (windows, persons or samples, frames, joints, 3)."""
    return futures if futures.dim() == 5 else futures[:, None]


def _pad_batch(values: Tensor, batch_size: int) -> Tensor:
    """Repeat the last row up to a power of two or `batch_size`, so that few graphs are needed."""
    padding = min(1 << (len(values) - 1).bit_length(), batch_size) - len(values)
    return torch.cat([values, values[-1:].expand(padding, *values.shape[1:])])


def run_network(
    network: Network,
    observed: Tensor,
    seeds: Seeds | None = None,
    report_progress: Callable[[int], None] = lambda _: None,
    captured: CapturedForward | None = None,
) -> Tensor:
    """Predict in batches. Without `seeds`, each window's seed is its index in `observed`.

    `report_progress` is called with the number of windows in each finished batch.
    """
    window_seeds = seeds or [[position] for position in range(len(observed))]
    bodies = network.protocol.count_predicted_bodies(observed.shape[1])
    batch_bodies = network.cpu_batch_bodies if observed.is_cpu else _GPU_BATCH_BODIES
    batch_size = max(1, batch_bodies // bodies)
    network.eval()

    def forward(batch: slice) -> Tensor:
        inputs = [observed[batch]]
        if isinstance(network, SamplingNetwork):
            noise = np.empty((len(window_seeds[batch]), *network.noise_shape), np.float32)
            for seed, values in zip(window_seeds[batch], noise, strict=True):
                np.random.default_rng(seed).standard_normal(dtype=np.float32, out=values)
            inputs.append(torch.from_numpy(noise).to(observed.device))
        if captured and captured.is_enabled:
            # In inference mode, capture would create generator state that training cannot update.
            with torch.no_grad():
                padded = tuple(_pad_batch(tensor, batch_size) for tensor in inputs)
                return captured(padded)[: len(inputs[0])]
        with torch.inference_mode():
            return _call_network(network, tuple(inputs))

    def forward_or_split(first: int, window_count: int = batch_size) -> Tensor:
        """Halve the batch until it fits in GPU memory."""
        window_count = min(window_count, len(observed) - first)
        try:
            return forward(slice(first, first + window_count))
        except torch.OutOfMemoryError:
            if window_count == 1:
                raise
        # Outside the handler, because the exception's traceback keeps the batch's tensors alive.
        half = window_count // 2
        halves = forward_or_split(first, half), forward_or_split(first + half, window_count - half)
        return torch.cat(halves)

    map_batches = _get_thread_pool().map if observed.is_cpu else map
    outputs = []
    for futures in map_batches(forward_or_split, range(0, len(observed), batch_size)):
        outputs.append(futures)
        report_progress(len(futures))
    return torch.cat(outputs)


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    """Return a pool that runs one batch per core. Intra-op threads wait for the busiest core."""
    return ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS), initializer=_use_one_core)


def _use_one_core() -> None:
    # The first call applies the process's setting to this thread, and would undo the second.
    torch.get_num_threads()
    torch.set_num_threads(1)


class NetworkPredictor:
    def __init__(
        self, architecture: str, network: Network, protocol: Protocol, device: torch.device
    ) -> None:
        self.directions = int(network.hyperparameters.get("directions", 0))
        self._protocol = protocol
        self.architecture = architecture
        self.parameters = sum(parameter.numel() for parameter in network.parameters())
        self.device = describe_device(device)
        self._network, self._device = network.to(device).eval(), device
        self._captured_forward = capture_forward(self._network, device)
        self._mac_counts: dict[int, int] = {}

    def supports_persons(self, persons: int) -> bool:
        return True

    def run_probe(self, persons: int) -> Floats:
        """Predict one random window and count its MACs in that pass, which can take 30 seconds."""
        observed = generate_random_windows(self._protocol, 1, persons)
        window = torch.tensor(observed, device=self._device)
        with MacCounter() as counter, torch.inference_mode():
            futures = _add_body_axis(self._network(window))
        self._mac_counts[persons] = counter.total
        return futures.cpu().numpy()

    def count_macs(self, persons: int) -> int:
        if persons not in self._mac_counts:
            self.run_probe(persons)
        return self._mac_counts[persons]

    def predict(self, observed: Floats, seeds: Seeds) -> Floats:
        windows = torch.tensor(observed, device=self._device)
        return (
            run_network(self._network, windows, seeds, captured=self._captured_forward)
            .cpu()
            .numpy()
        )

    def steer(self, observed: Floats, sample: int, offsets: Sequence[float]) -> Floats:
        """Return one steered sample. `offsets` is padded with zeros to `directions` values."""
        if not isinstance(self._network, SteerableNetwork):
            raise MotionboardError(f"{self.architecture} has no directions to steer along.")
        if not 0 <= sample < self._protocol.samples or len(offsets) > self.directions:
            raise MotionboardError(
                f"{self.architecture} has samples 0 to {self._protocol.samples - 1}, "
                f"and {self.directions} directions."
            )
        padded = [*offsets, *[0] * (self.directions - len(offsets))]
        window, offset_tensor = (
            torch.tensor(values, dtype=torch.float32, device=self._device)
            for values in (observed, padded)
        )
        with torch.inference_mode():
            return self._network.steer(window[None], sample, offset_tensor)[0].cpu().numpy()


def load_predictor(file: NamedFile, device: str, protocol: Protocol) -> NetworkPredictor:
    model, network = load_network(file, protocol)
    return NetworkPredictor(model.name, network, protocol, select_device(device))
